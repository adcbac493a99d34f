#include "rowstow/planner/internal/enumerator.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <set>

#include "rowstow/spec/internal/sharding_rules.hpp"

namespace rowstow {
namespace {

using enum ShardingType;

/// How a table's rows are dealt to ranks.
struct RowSplit {
  std::vector<RowRun> runs;
  int parts = 1;
  int stride = 1;
  std::vector<int> fixed_ranks;
};

/// A table's rows, which may be cut at multiples of `unit`.
struct Rows {
  std::int64_t count;
  std::int64_t unit;
};

/// Blocks of ceil(rows / parts), rounded up to whole units; the last ones are short or empty.
RowSplit even_split(Rows table, int parts, int stride) {
  const auto [rows, unit] = table;
  const std::int64_t block = std::min(rows, (rows + parts * unit - 1) / (parts * unit) * unit);
  const auto full = static_cast<int>(rows / block);
  RowSplit split{{{0, block, full}}, parts, stride};
  const int short_blocks = rows % block == 0 ? 0 : 1;
  if (short_blocks > 0) split.runs.push_back({full * block, rows % block, 1});
  if (full + short_blocks < parts) split.runs.push_back({rows, 0, parts - full - short_blocks});
  return split;
}

/// Blocks in proportion to the weights, the rows that are left over going to the last.
std::vector<RowRun> weighted_runs(Rows table, const std::vector<double>& weights) {
  const auto [rows, unit] = table;
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  std::vector<RowRun> runs;
  std::int64_t first = 0;
  for (const double& weight : weights) {
    const auto share = static_cast<std::int64_t>(static_cast<double>(rows) * (weight / total));
    const std::int64_t block =
        &weight == &weights.back() ? rows - first : std::min(share - share % unit, rows - first);
    if (!runs.empty() && runs.back().rows == block) {
      ++runs.back().count;
    } else {
      runs.push_back({first, block, 1});
    }
    first += block;
  }
  return runs;
}

/// Gives the block that holds `row` a run of its own.
void isolate(std::vector<RowRun>& runs, std::int64_t row) {
  const auto run = std::ranges::find_if(
      runs, [&](const RowRun& r) { return row < r.first_row + r.rows * r.count; });
  const RowRun whole = *run;
  const auto before = static_cast<int>((row - whole.first_row) / whole.rows);
  const std::int64_t first = whole.first_row + before * whole.rows;
  *run = {first, whole.rows, 1};
  runs.insert(runs.insert(run + 1, {first + whole.rows, whole.rows, whole.count - before - 1}) - 1,
              {whole.first_row, whole.rows, before});
  std::erase_if(runs, [](const RowRun& r) { return r.count == 0; });
}

class Enumerator {
 public:
  Enumerator(const Spec& spec, const CostModel& model, std::size_t table)
      : spec_(spec),
        table_(spec.tables[table]),
        topology_(spec.topology),
        native_(spec.cost_model == CostModelKind::kNative),
        rows_{physical_rows(table_), row_unit(table_)},
        row_order_(native_ && !maps_ids(table_) ? RowOrder::kScrambled : RowOrder::kIdentity),
        hot_rows_(model.hot_rows(table, row_order_)),
        allowed_(table_.constraints.ranks.begin(), table_.constraints.ranks.end()) {}

  std::vector<ShardingOption> run() const {
    std::vector<ShardingOption> options;
    for (Exchange exchange : all_values<Exchange>()) {
      for (ShardingType type : internal::requested_types(spec_, table_)) {
        if (internal::rule_against(spec_, table_, type) || !is_offered(exchange, type)) continue;
        for (RowSplit& rows : row_splits(type)) add(exchange, type, std::move(rows), options);
      }
    }
    return options;
  }

 private:
  bool is_offered(Exchange exchange, ShardingType type) const {
    return std::ranges::count(internal::distinct_exchanges(spec_, table_, type), exchange) > 0;
  }

  void add(Exchange exchange, ShardingType type, RowSplit rows,
           std::vector<ShardingOption>& options) const {
    const bool divided = type != kDataParallel && rows.parts > 1;
    // Under the other exchanges a hot row is asked for once, like any other.
    for (std::int64_t row : hot_rows_) {
      if (divided && exchange == Exchange::kPooled) isolate(rows.runs, row);
    }
    const bool on_whole_domains = divided && fills_whole_domains(rows);
    const double per_sum = divided ? real_blocks_per_sum(rows) : 0;
    for (std::int64_t width : widths(type)) {
      for (ComputeKernel kernel : internal::allowed_kernels(spec_, table_, type)) {
        const Split split{.sharding_type = type,
                          .compute_kernel = kernel,
                          .row_parts = divided ? rows.parts : 1,
                          .column_parts = static_cast<int>(table_.embedding_dim / width),
                          .row_order = divided ? row_order_ : RowOrder::kIdentity,
                          .fills_hosts = on_whole_domains,
                          .exchange = exchange,
                          .blocks_per_sum = per_sum};
        options.push_back({.split = split,
                           .width = width,
                           .runs = rows.runs,
                           .span = rows.parts,
                           .stride = rows.stride,
                           .fixed_ranks = rows.fixed_ranks});
      }
    }
  }

  double real_blocks_per_sum(const RowSplit& rows) const {
    if (rows.fixed_ranks.empty() && std::ranges::count(rows.runs, 0, &RowRun::rows) == 0) return 0;
    const ShardingOption unit{
        .runs = rows.runs, .span = rows.parts, .fixed_ranks = rows.fixed_ranks};
    return blocks_per_sum(unit.shards({0}), rows.parts, topology_);
  }

  /// A split into a multiple of a host's ranks has a stride that starts it on a host.
  bool fills_whole_domains(const RowSplit& rows) const {
    if (std::ranges::count(rows.runs, 0, &RowRun::rows) > 0) return false;
    if (!rows.fixed_ranks.empty()) return fills_hosts(rows.fixed_ranks, topology_);
    const int domain = topology_.domain_size();
    return domain > 1 && topology_.domain_count() > 1 && rows.parts % domain == 0;
  }

  /// Widest first.
  std::vector<std::int64_t> widths(ShardingType type) const {
    const std::int64_t whole = table_.embedding_dim;
    std::vector<std::int64_t> found{whole};
    if (type != kColumnWise && type != kTableColumnWise && type != kGridShard) return found;
    const std::int64_t step = native_ ? 1 : internal::kTorchRecWidthStep;
    // In our runtime every shard has a price, so several of a table on each rank never pay.
    const int places = type == kGridShard ? topology_.domain_count() : topology_.world_size;
    const std::int64_t max_parts = native_ ? std::max(2 * places - 1, 1) : whole;
    const std::int64_t narrowest = internal::narrowest_width(spec_, table_);
    const std::int64_t widest = internal::widest_width(spec_, table_);
    if (whole > widest) found.clear();
    for (std::int64_t parts = 2;
         (parts <= max_parts || found.empty()) && whole / parts >= narrowest; ++parts) {
      const std::int64_t width = whole / parts;
      if (whole % parts == 0 && width % step == 0 && width <= widest) found.push_back(width);
    }
    return found;
  }

  std::vector<RowSplit> row_splits(ShardingType type) const {
    const int world = topology_.world_size;
    const int domain = topology_.domain_size();
    switch (type) {
      case kDataParallel: return {{{{0, rows_.count, world}}, world, world}};
      case kRowWise:
        return native_ ? native_row_splits() : std::vector{even_split(rows_, world, world)};
      case kTableRowWise:
      case kGridShard: return {even_split(rows_, domain, domain)};
      default: return {even_split(rows_, 1, 1)};
    }
  }

  std::vector<RowSplit> native_row_splits() const {
    const int domain = topology_.domain_size();
    std::vector<int> ranks(allowed_.begin(), allowed_.end());
    const bool everywhere = ranks.empty() || std::ssize(ranks) == topology_.world_size;
    const int count = everywhere ? topology_.world_size : static_cast<int>(ranks.size());
    RowSplit widest = even_split(rows_, count, count);
    if (!everywhere) widest.fixed_ranks = ranks;

    std::vector<RowSplit> splits{widest};
    for (const std::vector<double>& weights : device_weights()) {
      splits.push_back(widest);
      splits.back().runs = weighted_runs(rows_, weights);
    }
    // Part of a host, and then numbers of hosts: each up to 16, and beyond that 24, 32, 48...
    const auto add = [&](int parts, int stride) {
      if (parts < count && has_site(parts, stride))
        splits.push_back(even_split(rows_, parts, stride));
    };
    for (int parts = 2; parts <= domain; ++parts) {
      // The stride keeps a unit from straddling two hosts, which the cost model would not see.
      int stride = topology_.domain_count() == 1 ? 1 : parts;
      while (domain % stride != 0) ++stride;
      add(parts, stride);
    }
    for (int hosts = 2; hosts < topology_.domain_count();) {
      add(hosts * domain, domain);
      hosts += hosts < 16 ? 1 : static_cast<int>(std::bit_floor(static_cast<unsigned>(hosts))) / 2;
    }
    return splits;
  }

  bool has_site(int span, int stride) const {
    if (allowed_.empty()) return true;
    return std::ranges::any_of(allowed_, [&](int first) {
      return first % stride == 0 &&
             std::distance(allowed_.find(first), allowed_.lower_bound(first + span)) == span;
    });
  }

  /// For each figure in which the allowed ranks differ, its value on each of them.
  std::vector<std::vector<double>> device_weights() const {
    if (topology_.devices.empty()) return {};
    std::vector<std::vector<double>> figures(4);
    for (int rank = 0; rank < topology_.world_size; ++rank) {
      if (!allowed_.empty() && !allowed_.contains(rank)) continue;
      const DeviceFigures device = device_figures(topology_, rank);
      figures[0].push_back(static_cast<double>(usable_hbm(spec_, rank)));
      figures[1].push_back(static_cast<double>(device.ddr.value_or(0)));
      figures[2].push_back(device.bandwidth.hbm);
      figures[3].push_back(device.bandwidth.host_link);
    }
    std::erase_if(figures, [](const auto& values) {
      return std::ranges::min(values) == std::ranges::max(values);
    });
    return figures;
  }

  const Spec& spec_;
  const Table& table_;
  const Topology& topology_;
  bool native_;
  Rows rows_;
  RowOrder row_order_;
  std::vector<std::int64_t> hot_rows_;
  /// Empty for all ranks.
  std::set<int> allowed_;
};

}  // namespace

std::vector<ShardingOption> enumerate_options(const Spec& spec, const CostModel& model,
                                              std::size_t table) {
  return Enumerator(spec, model, table).run();
}

}  // namespace rowstow
