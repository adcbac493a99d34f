// A family has a range of row blocks and a range of column blocks. Its totals are the least for the
// fewest blocks, and its slowest rank bears at least an even share of them among the most. So
// "17 or 18 row blocks" costs what 17 do, spread over 18 ranks. The last range has no end.

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "corners.hpp"
#include "rowstow/spec/internal/sharding_rules.hpp"

namespace rowstow::internal {
namespace {

/// Shards are cut no finer once they take less than this share of a step and of a rank's memory.
constexpr double kFineEnough = 0.2;

class Families {
 public:
  Families(CornerList& list, double scale_ms)
      : list_(list),
        space_(list.space),
        lines_(list.lines),
        spec_(space_.spec()),
        table_(spec_.tables[list.table]),
        scale_ms_(scale_ms),
        ranks_(space_.colocated(list.table).empty()
                   ? std::reduce(list.usable.begin(), list.usable.end())
                   : 1),
        // Many tables leave less time for each, and each matters less.
        step_(space_.table_count() > 200  ? 4
              : space_.table_count() > 30 ? 8
                                          : 16) {}

  void add(Split split) {
    using enum ShardingType;
    const std::vector<ShardingType> types = requested_types(spec_, table_);
    const auto has = [&](ShardingType type) { return std::ranges::count(types, type) > 0; };
    const int domain = std::min(ranks_, spec_.topology.domain_size());
    const auto add_type = [&](ShardingType type, bool by_row, bool by_column, int ranks) {
      split.sharding_type = type;
      add_ranges(split, by_row, by_column, ranks);
    };
    kept_.clear();
    if (has(kGridShard)) {
      add_type(kGridShard, true, true, ranks_);
    } else {
      if (has(kRowWise) || has(kTableRowWise))
        add_type(kRowWise, true, false, has(kRowWise) ? ranks_ : domain);
      if (has(kColumnWise)) add_type(kColumnWise, false, true, ranks_);
    }
    if (has(kTableColumnWise)) add_type(kTableColumnWise, false, true, domain);
  }

 private:
  int next_count(int count) const { return count + std::max(1, count / step_); }

  void add_ranges(Split split, bool by_row, bool by_column, int ranks) {
    const std::int64_t width = table_.embedding_dim;
    const std::int64_t unit = row_unit(table_);
    const std::int64_t most_rows = by_row ? (physical_rows(table_) + unit - 1) / unit : 1;
    const std::int64_t most_columns = by_column ? width / narrowest_width(spec_, table_) : 1;
    const std::int64_t widest = widest_width(spec_, table_);
    bool last_columns = false;
    for (auto columns = static_cast<int>((width + widest - 1) / widest);
         columns <= most_columns && !last_columns; columns = next_count(columns)) {
      split.column_parts = columns;
      bool last_rows = false;
      const int first = columns == 1 ? 2 : 1;
      for (int rows = first; rows <= most_rows && !last_rows; rows = next_count(rows)) {
        split.row_parts = rows;
        Limits limits{std::min<std::int64_t>(next_count(rows) - 1, most_rows),
                      std::min<std::int64_t>(next_count(columns) - 1, most_columns), ranks};
        Sample sample = sample_at(split, limits, list_.smallest_size(split));
        last_rows = sample.shape.holders == ranks || is_fine_enough(sample);
        // All that have more columns also have at least these rows.
        if (last_rows) {
          last_columns = rows == 1;
          limits = {most_rows, last_columns ? most_columns : limits.columns, ranks};
          sample = sample_at(split, limits, list_.smallest_size(split));
        }
        if (is_covered(sample)) continue;
        kept_.push_back(sample);
        list_.add(std::move(sample), [&](double size) { return sample_at(split, limits, size); });
      }
    }
  }

  /// The most row blocks, column blocks and ranks.
  struct Limits {
    std::int64_t rows;
    std::int64_t columns;
    int ranks;
  };

  bool is_fine_enough(const Sample& sample) const {
    const auto [split, hbm, ddr, holders] = sample.shape;
    const Sides& excess = sample.even_ms;
    const double mean_ms = sample.amounts[lines_.time(0, 0)] + sample.amounts[lines_.time(0, 1)];
    const double slowest_ms =
        std::max(excess[0] + excess[1], excess[2] - space_.model().rating().cover_ms);
    return mean_ms > 3 * scale_ms_ ||
           (slowest_ms < kFineEnough * scale_ms_ && hbm.needed <= kFineEnough * hbm.available &&
            ddr.needed <= ddr.available);
  }

  /// Whether an earlier family is as good in every way. Its column blocks are no more, so that also
  /// holds for every larger cache.
  bool is_covered(const Sample& sample) const {
    return sample.corner.shares.empty() && std::ranges::any_of(kept_, [&](const Sample& other) {
             return other.shape.holders >= sample.shape.holders && other.shape.fits() &&
                    other.corner.excess_ms[0] <= sample.corner.excess_ms[0] &&
                    other.shape.split.column_parts <= sample.shape.split.column_parts &&
                    std::ranges::equal(other.amounts, sample.amounts, std::less_equal{});
           });
  }

  /// The sum of `value(group)` over the holders, if they are the best that the table may use.
  template <class Value>
  double best_sum(int holders, Value value) const {
    if (lines_.group_count() == 1) return holders * value(0);
    std::vector<std::pair<double, int>> groups;
    groups.reserve(lines_.group_count());
    for (int group = 0; group < lines_.group_count(); ++group)
      groups.emplace_back(value(group), list_.usable[group]);
    std::ranges::sort(groups, std::greater{});
    double sum = 0;
    for (const auto& [each, ranks] : groups) {
      if (holders > 0 && ranks > 0) sum += each * std::min(holders, ranks);
      holders -= ranks;
    }
    return sum;
  }
  double best_hbm(int holders) const {
    return best_sum(holders,
                    [&](int group) { return static_cast<double>(lines_.groups()[group].max_hbm); });
  }
  double best_ddr(int pools) const {
    return best_sum(pools,
                    [&](int group) { return static_cast<double>(lines_.groups()[group].max_ddr); });
  }
  int pools_within(int ranks) const {
    const Topology& topology = spec_.topology;
    if (!topology.ddr_per_host) return ranks;
    const int hosts = ranks <= topology.domain_size() && ranks < ranks_
                          ? topology.domain_size() / topology.local_world_size
                          : topology.host_count();
    return std::min(ranks, hosts);
  }

  /// Weights that need several domains cannot all have their sums added in one.
  double most_blocks_per_sum(const Split& split, const Limits& limits) const {
    const Topology& topology = spec_.topology;
    const int domain = topology.domain_size();
    const bool on_host =
        is_offloaded(split.compute_kernel) || topology.compute_device == ComputeDevice::kCpu;
    const double room =
        on_host ? best_ddr(topology.ddr_per_host ? domain / topology.local_world_size : domain)
                : best_hbm(domain);
    const double weights = static_cast<double>(physical_rows(table_)) *
                           static_cast<double>(table_.embedding_dim * size_of(table_.data_type));
    const double groups =
        std::max(std::ceil(static_cast<double>(split.row_parts) / domain),
                 std::ceil(weights / std::max(room, 1.0)) / static_cast<double>(limits.columns));
    return std::max(1.0, split.row_parts / groups);
  }

  Sample sample_at(Split split, const Limits& limits, double size) const {
    const CostModel& model = space_.model();
    split.blocks_per_sum = most_blocks_per_sum(split, limits);
    const auto least_on = [&](int rank) {
      return model.least_cost({static_cast<std::size_t>(list_.table),
                               split,
                               0,
                               {physical_rows(table_), table_.embedding_dim},
                               size,
                               rank});
    };
    // By group and part. Memory is the same on every rank.
    std::vector<std::vector<Sides>> times(lines_.group_count());
    std::vector<Load> every_rank(space_.class_count());
    Load memory;
    double hottest_ms = HUGE_VAL;
    for (int group = 0; group < lines_.group_count(); ++group) {
      for (int rank : lines_.groups()[group].samples) {
        const LeastCost least = least_on(rank);
        every_rank[space_.rank(rank).device_class] = model.load_of(least.every_rank);
        hottest_ms = std::min(hottest_ms, least.hottest_ms);
        memory = model.load_of(least.parts.front());
        times[group].resize(least.parts.size(), {HUGE_VAL, HUGE_VAL, HUGE_VAL});
        for (std::size_t part = 0; part < least.parts.size(); ++part) {
          std::ranges::transform(times[group][part], sides_of(model.load_of(least.parts[part])),
                                 times[group][part].begin(), std::ranges::min);
        }
      }
    }
    Sample sample =
        list_.start(split, [&](int rank) { return every_rank[space_.rank(rank).device_class]; });
    const auto holders =
        static_cast<int>(std::min<std::int64_t>(limits.rows * limits.columns, limits.ranks));
    add_times(times, holders, sample);
    sample.even_ms = sample.corner.excess_ms;
    sample.corner.excess_ms[0] = std::max(
        sample.even_ms[0], hottest_ms * split.column_parts / static_cast<double>(limits.columns));
    add_memory(memory, holders, std::min(holders, pools_within(limits.ranks)), sample);
    return sample;
  }

  /// A hand-made plan can send a shard's ids one way and its rows another, by cutting off the hot
  /// rows. So with several groups, each amount falls on its own.
  template <class Amount>
  void add_share(int kind, Amount amount, Sample& sample) const {
    if (lines_.group_count() == 1) {
      sample.amounts[kind <= kSides ? lines_.time(0, kind) : lines_.ddr(0)] += amount(0);
      return;
    }
    Share& share = sample.corner.shares.emplace_back(Share{kind});
    for (int group = 0; group < lines_.group_count(); ++group) {
      share.by_group.push_back(list_.usable[group] > 0 ? amount(group) : HUGE_VAL);
    }
  }

  void add_times(const std::vector<std::vector<Sides>>& times, int holders, Sample& sample) const {
    for (int side = 0; side < kSides; ++side) {
      double on_fastest = 0;
      double slowest_part = 0;
      for (std::size_t part = 0; part < times.front().size(); ++part) {
        const auto speed = [&](int group) { return 1 / times[group][part][side]; };
        add_share(
            side,
            [&](int group) { return times[group][part][side] / lines_.groups()[group].ranks; },
            sample);
        on_fastest += 1 / best_sum(1, speed);
        slowest_part = std::max(slowest_part, 1 / best_sum(holders, speed));
      }
      sample.corner.excess_ms[side] = std::max(on_fastest / holders, slowest_part);
    }
  }

  void add_memory(const Load& memory, int holders, int pools, Sample& sample) const {
    const auto hbm = static_cast<double>(memory.hbm);
    const auto ddr = static_cast<double>(memory.ddr);
    add_share(
        kSides, [&](int) { return hbm; }, sample);
    add_share(
        kSides + 1, [&](int) { return ddr; }, sample);
    Shape& shape = sample.shape;
    shape.holders = holders;
    const auto spread = [](Need& need, double bytes, int places, double room) {
      need = {need.total + bytes, need.every_rank, bytes + places * need.every_rank, room};
    };
    spread(shape.hbm, hbm, holders, best_hbm(holders));
    spread(shape.ddr, ddr, pools, best_ddr(pools));
  }

  CornerList& list_;
  const SearchSpace& space_;
  const Lines& lines_;
  const Spec& spec_;
  const Table& table_;
  double scale_ms_;
  /// The most that can hold a shard.
  int ranks_;
  /// A range's end is above its start by one part in this many.
  int step_;
  /// Of the present kernel and exchange, at the smallest cache.
  std::vector<Sample> kept_;
};

}  // namespace

void add_families(CornerList& list, double scale_ms) {
  const Spec& spec = list.space.spec();
  const Table& table = spec.tables[list.table];
  Families families(list, scale_ms);
  for (Exchange exchange : distinct_exchanges(spec, table, ShardingType::kTableWise)) {
    for (ComputeKernel kernel : allowed_kernels(spec, table, ShardingType::kTableWise)) {
      families.add(
          {.compute_kernel = kernel, .row_order = RowOrder::kScrambled, .exchange = exchange});
    }
  }
}

}  // namespace rowstow::internal
