#include "stats/observer.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "rowstow/spec/zipf.hpp"

namespace rowstow::runtime {
namespace {

double in_thousandths(const Zipf& law) { return std::round(law.exponent() * 1e3) / 1e3; }

/// The ids of a table's features are not counted apart, so they keep their proportions.
void scale_pooling(Table& table, double factor) {
  const auto scale = [&](double& mean) {
    mean = std::clamp(mean * factor, 1e-9, table.max_pooling_factor.value_or(INFINITY));
  };
  if (table.features.empty()) scale(table.pooling_factor);
  for (Feature& feature : table.features) scale(feature.pooling_factor);
}

}  // namespace

Observer::Observer(Context& context, const Shards& shards, const RemapTables& remaps, RowIo& rows)
    : context_(context),
      shards_(shards),
      remaps_(remaps),
      rows_(rows),
      earlier_(context.plan.tables.size()) {}

template <class Record>
void Observer::add_over_ranks(std::span<Record> records) {
  if (records.empty()) return;
  std::vector<std::uint64_t> sums(records.size_bytes() / 8), words(sums.size());
  for (const std::string& bytes : context_.exchanger.all_gather(
           {reinterpret_cast<const char*>(records.data()), records.size_bytes()})) {
    std::memcpy(words.data(), bytes.data(), records.size_bytes());
    std::ranges::transform(sums, words, sums.begin(), std::plus());
  }
  std::memcpy(static_cast<void*>(records.data()), sums.data(), records.size_bytes());
}

void Observer::hold_fullest_batches(Spec& spec) {
  // The next batches will not be these very ones.
  constexpr double kSpare = 1.25;
  constexpr double kMaxHeadroom = 1000;
  const RankPlan& plan = context_.plan;
  const std::vector<std::int64_t> given = context_.exchanger.max_over_ranks(context_.max_ids_given);
  const Layout by_means(spec);
  for (std::size_t t = 0; t < given.size(); ++t) {
    const std::size_t index = plan.tables[t].spec_index;
    const TableLayout& sizes = by_means.table(index);
    if (given[t] <= sizes.id_capacity()) continue;
    // Not the headroom, which would let one rare feature's burst grow every table's buffers.
    double most = kSpare * static_cast<double>(given[t]) / static_cast<double>(sizes.bags());
    for (const Feature& feature : features_of(spec.tables[index])) {
      most = std::max(most, feature.pooling_factor);
    }
    spec.tables[index].max_pooling_factor = std::ceil(100 * most) / 100;
  }

  const Layout layout(spec);
  std::int64_t percent = 0;
  for (int s = 0; s < shards_.count(); ++s) {
    const TableGrid& grid = shards_.table_of(s);
    const TableLayout& sizes = layout.table(grid.spec_index);
    const std::int64_t received = context_.max_ids_received[s];
    if (received <= sizes.shard_id_capacity(grid.split, shards_[s].rows)) continue;
    const double expected = sizes.busiest_share(grid.split, shards_[s].rows) * plan.world_size *
                            ids_per_rank(spec, spec.tables[grid.spec_index]);
    const double needed = std::min(kSpare * static_cast<double>(received) / expected, kMaxHeadroom);
    percent = std::max(percent, static_cast<std::int64_t>(std::ceil(100 * needed)));
  }
  double& headroom = spec.training.id_headroom;
  headroom = std::max(headroom,
                      static_cast<double>(context_.exchanger.max_over_ranks({percent})[0]) / 100);
  std::ranges::fill(context_.max_ids_given, 0);
  std::ranges::fill(context_.max_ids_received, 0);
}

std::vector<Observer::Histogram> Observer::local_histograms() {
  std::vector<Histogram> histograms;
  for (int t = 0; t < std::ssize(context_.plan.tables); ++t) {
    if (!context_.plan.tables[t].table->pruning) continue;
    Histogram& histogram = histograms.emplace_back();
    for (const int s : remaps_.pruned()) {
      if (shards_[s].table != t || shards_[s].column_part != 0) continue;
      for (std::int64_t first = 0; first < remaps_[s].positions; first += StagedRemap::kCapacity) {
        const StagedRemap staged = rows_.read_remap(s, first);
        for (const std::uint32_t utility : std::span(staged.utilities, staged.count)) {
          ++histogram.ids[ops::bin_of(utility)];
          histogram.utility[ops::bin_of(utility)] += utility;
        }
      }
    }
  }
  return histograms;
}

/// Of the Zipf law whose most frequent ids have the same share of all occurrences. Rarer ids are
/// left out, since chance decides their order.
std::optional<double> Observer::exponent_of(const Histogram& histogram, std::int64_t ids) {
  const std::uint64_t all = std::reduce(histogram.utility.begin(), histogram.utility.end());
  if (all == 0) return std::nullopt;
  const int trusted = ops::bin_of(8 * ops::kOccurrence);
  double top = 0;
  double share = 0;
  for (int bin = ops::kWorthBins - 1; bin >= trusted || top == 0; --bin) {
    const auto count = static_cast<double>(histogram.ids[bin]);
    if (top > 0 && 10 * (top + count) > static_cast<double>(ids)) break;
    top += count;
    share += static_cast<double>(histogram.utility[bin]) / static_cast<double>(all);
  }
  return in_thousandths(Zipf::fit_top_share(static_cast<double>(ids), top, share));
}

std::vector<DistinctPoint> Observer::distinct_points(const TableGrid& grid, const Sums& sums,
                                                     double batches) const {
  const Topology& topology = context_.plan.spec.topology;
  // The owner of a pruned table sees rows, which ids share.
  if (topology.world_size == 1 || grid.table->pruning) return {};
  std::vector<DistinctPoint> points;
  const auto add = [&](std::uint64_t distinct, int groups) {
    const auto mean = [&](std::uint64_t sum) {
      return static_cast<double>(sum) / batches / groups;
    };
    if (points.empty() || mean(sums.lookups) > points.back().lookups) {
      points.push_back({mean(sums.lookups), mean(distinct)});
    }
  };
  add(sums.in_ranks, topology.world_size);
  if (grid.replicated) return points;
  add(sums.in_domains, topology.domain_count());
  add(sums.distinct, 1);
  return points;
}

Spec Observer::observed_spec() {
  const RankPlan& plan = context_.plan;
  const Counters& counters = context_.counters;
  const auto batches =
      static_cast<double>(counters.batches - std::exchange(earlier_batches_, counters.batches));
  std::vector<Sums> sums;
  for (std::size_t t = 0; t < plan.tables.size(); ++t) {
    const TableCounters& table = counters.tables[plan.tables[t].spec_index];
    const Sums now{static_cast<std::uint64_t>(context_.bags_seen[t]),
                   static_cast<std::uint64_t>(table.lookups),
                   static_cast<std::uint64_t>(table.unique_lookups),
                   static_cast<std::uint64_t>(context_.distinct_in_ranks[t]),
                   static_cast<std::uint64_t>(context_.distinct_in_domains[t])};
    const Sums before = std::exchange(earlier_[t], now);
    sums.push_back({now.bags - before.bags, now.lookups - before.lookups,
                    now.distinct - before.distinct, now.in_ranks - before.in_ranks,
                    now.in_domains - before.in_domains});
  }
  std::vector<Histogram> histograms = local_histograms();
  add_over_ranks<Sums>(sums);
  add_over_ranks<Histogram>(histograms);

  Spec spec = plan.spec;
  auto histogram = histograms.begin();
  for (std::size_t t = 0; t < plan.tables.size(); ++t) {
    const TableGrid& grid = plan.tables[t];
    Table& table = spec.tables[grid.spec_index];
    std::optional<double> exponent;
    if (table.pruning) exponent = exponent_of(*histogram++, table.num_embeddings);
    if (const auto lookups = static_cast<double>(sums[t].lookups); lookups > 0) {
      const double stated = ids_per_rank(spec, table) / static_cast<double>(grid.layout->bags());
      // A curve that names no pooling factor was taken at the table's old one.
      if (table.access && !table.access->zipf && !table.access->pooling_factor) {
        table.access->pooling_factor = total_pooling_factor(table);
      }
      scale_pooling(table, lookups / static_cast<double>(sums[t].bags) / stated);
      // Each replica de-duplicates its own rank's batch.
      const double lists = batches * (grid.replicated ? plan.world_size : 1);
      if (const double distinct = static_cast<double>(sums[t].distinct) / lists;
          table.hashing && distinct > static_cast<double>(id_count(table))) {
        table.hashing->expected_keys = std::llround(std::ceil(distinct));
      }
      if (!table.pruning) {
        exponent =
            in_thousandths(Zipf::fit_distinct(static_cast<double>(id_count(table)), lookups / lists,
                                              static_cast<double>(sums[t].distinct) / lists));
      }
    }
    if (exponent)
      table.access =
          Access{.zipf = exponent, .distinct_ids = distinct_points(grid, sums[t], batches)};
  }
  hold_fullest_batches(spec);
  return spec;
}

}  // namespace rowstow::runtime
