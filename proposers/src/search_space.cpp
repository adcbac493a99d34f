#include "rowstow/proposers/search_space.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <span>

#include "rank_loads.hpp"
#include "rowstow/proposers/internal/parallel.hpp"

namespace rowstow {
namespace {

void add(Footprint& total, const Load& load, double copies, double time_weight) {
  total.exposed_ms += exposed_ms(load.ms) * copies * time_weight;
  total.exchange_ms += load.ms[kExchangePhase] * copies * time_weight;
  total.overlapped_ms += load.ms[kOverlappedPhase] * copies * time_weight;
  total.hbm += static_cast<double>(load.hbm) * copies;
  total.ddr += static_cast<double>(load.ddr) * copies;
}

SideTimes side_times(const Load& load) {
  return {load.ms[0] + load.ms[2], load.ms[kExchangePhase]};
}

/// Each side's least over loads that differ by class of device.
SideTimes least_sides(std::span<const Load> loads) {
  SideTimes least = loads.empty() ? SideTimes{} : side_times(loads.front());
  for (const Load& load : loads) {
    const SideTimes own = side_times(load);
    least = {std::min(least[0], own[0]), std::min(least[1], own[1])};
  }
  return least;
}

/// Whether `later` offers nothing that `earlier` does not.
bool is_twin(const Candidate& earlier, const Candidate& later) {
  const ShardingOption& a = earlier.option;
  const ShardingOption& b = later.option;
  return a.split.compute_kernel == b.split.compute_kernel && a.width == b.width &&
         a.runs == b.runs && a.fixed_ranks == b.fixed_ranks && b.stride % a.stride == 0 &&
         (!a.one_domain() || a.units() == 1) && earlier.loads == later.loads &&
         earlier.every_rank == later.every_rank;
}

}  // namespace

SearchSpace::SearchSpace(const Spec& spec, const CostModel& model,
                         std::vector<std::vector<ShardingOption>> options, int threads)
    : spec_(spec), model_(model), tables_(spec.tables.size()) {
  describe_ranks();
  weigh_classes(options);
  for (const RankLimits& limits : ranks_) {
    add(fixed_, limits.fixed, 1, classes_[limits.device_class].weight);
    capacity_.hbm += static_cast<double>(limits.hbm);
  }
  for (Bytes pool : pools_) capacity_.ddr += static_cast<double>(pool);
  group_tables();
  internal::parallel_for(table_count(), threads,
                         [&](int table) { add_candidates(table, std::move(options[table])); });
}

void SearchSpace::describe_ranks() {
  const Topology& topology = spec_.topology;
  std::vector<Bandwidths> class_rates;
  if (topology.ddr_per_host) pools_.assign(topology.host_count(), usable_ddr(topology, 0));
  for (int rank = 0; rank < topology.world_size; ++rank) {
    const DeviceFigures device = device_figures(topology, rank);
    const auto device_class =
        std::ranges::find(class_rates, device.bandwidth) - class_rates.begin();
    if (device_class == std::ssize(class_rates)) {
      class_rates.push_back(device.bandwidth);
      classes_.push_back({.first_rank = rank});
    }
    ++classes_[device_class].ranks;
    if (device.ddr) pools_.push_back(usable_ddr(topology, rank));
    ranks_.push_back({usable_hbm(spec_, rank), static_cast<int>(device_class),
                      device.ddr ? rank : topology.host_of(rank),
                      model_.load_of(model_.fixed_cost(rank))});
  }
  equal_ranks_ = topology.devices.empty();
}

void SearchSpace::weigh_classes(const std::vector<std::vector<ShardingOption>>& options) {
  if (classes_.size() == 1) return;
  // Any weights give a valid bound; those in proportion to speed give a tight one.
  std::vector<double> time(classes_.size(), std::numeric_limits<double>::min());
  std::vector<Load> loads;
  for (int table = 0; table < table_count(); ++table) {
    const auto whole = std::ranges::min_element(options[table], {}, &ShardingOption::shard_count);
    if (whole == options[table].end()) continue;
    compute_loads(table, *whole, 0.5, loads);
    for (std::size_t i = 0; i < time.size(); ++i) time[i] += exposed_ms(loads[i].ms);
  }
  double total = 0;
  for (std::size_t i = 0; i < time.size(); ++i) total += classes_[i].ranks * time[0] / time[i];
  for (std::size_t i = 0; i < time.size(); ++i) {
    classes_[i].weight = time[0] / time[i] * rank_count() / total;
  }
}

void SearchSpace::group_tables() {
  groups_.emplace_back();
  std::map<std::string_view, std::size_t> group_of;
  for (int table = 0; table < table_count(); ++table) {
    const Constraints& constraints = spec_.tables[table].constraints;
    std::vector<int>& allowed = tables_[table].allowed = constraints.ranks;
    std::ranges::sort(allowed);
    allowed.erase(std::unique(allowed.begin(), allowed.end()), allowed.end());
    if (constraints.colocate.empty() || rank_count() == 1) continue;
    const auto [entry, is_new] = group_of.try_emplace(constraints.colocate, groups_.size());
    if (is_new) groups_.emplace_back();
    tables_[table].group = entry->second;
    groups_[entry->second].push_back(table);
  }
  for (const std::vector<int>& group : groups_) {
    std::vector<int> shared;
    for (int table : group) {
      const std::vector<int>& own = tables_[table].allowed;
      if (shared.empty()) shared = own;
      if (own.empty()) continue;
      std::erase_if(shared, [&](int rank) { return !std::ranges::binary_search(own, rank); });
    }
    for (int table : group) tables_[table].allowed = shared;
  }
}

void SearchSpace::add_candidates(int table, std::vector<ShardingOption> options) {
  TableSpace& space = tables_[table];
  space.cache_sizes = model_.cache_sizes(table);
  for (int rank = 0; rank < (equal_ranks_ ? 1 : rank_count()); ++rank) {
    if (!equal_ranks_ && !allows(table, {}, rank)) continue;
    const RankLimits& limits = ranks_[rank];
    space.max_hbm = std::max(space.max_hbm, limits.hbm - limits.fixed.hbm);
    space.max_ddr = std::max(space.max_ddr, pools_[limits.pool] - limits.fixed.ddr);
  }

  std::ranges::stable_sort(options, {}, &ShardingOption::shard_count);
  const std::vector<double> no_cache{0};
  for (ShardingOption& option : options) {
    const auto& sizes = option.cached() ? space.cache_sizes.load_factors : no_cache;
    if (sizes.empty()) continue;
    Candidate candidate{.option = std::move(option)};
    compute_loads(table, candidate.option, sizes.front(), candidate.loads);
    for (const DeviceClass& device : classes_) {
      candidate.every_rank.push_back(
          model_.load_of(model_.every_rank_cost(table, candidate.option.split, device.first_rank)));
    }
    if (std::ranges::count(candidate.every_rank, Load{}) == class_count())
      candidate.every_rank = {};
    const auto repeats = [&](const Candidate& earlier) { return is_twin(earlier, candidate); };
    if (std::ranges::any_of(space.candidates, repeats)) continue;

    add_footprints(table, candidate, sizes);
    measure_sides(table, candidate);
    space.candidates.push_back(std::move(candidate));
  }
}

void SearchSpace::add_footprints(int table, Candidate& candidate,
                                 const std::vector<double>& sizes) const {
  std::vector<Load> loads;
  const auto footprint_at = [&](double size) {
    if (size != sizes.front()) compute_loads(table, candidate.option, size, loads);
    Footprint at = footprint(table, candidate, size == sizes.front() ? candidate.loads : loads);
    at.cache_load_factor = size;
    return at;
  };
  std::vector<Footprint>& footprints = candidate.footprints;
  footprints.reserve(sizes.size());
  for (double size : sizes) {
    footprints.push_back(footprint_at(size));
    if (!footprints.back().fits) break;
  }
  if (footprints.size() == 1 || footprints.back().fits) return;

  // The limit lies between the last two sizes; close in on it from both sides.
  Footprint over = footprints.back();
  footprints.pop_back();
  Footprint within = footprints.back();
  while (over.cache_load_factor > within.cache_load_factor * 1.002) {
    const Footprint middle =
        footprint_at(std::sqrt(within.cache_load_factor * over.cache_load_factor));
    (middle.fits ? within : over) = middle;
  }
  if (within.cache_load_factor > footprints.back().cache_load_factor) footprints.push_back(within);
  footprints.push_back(over);
}

void SearchSpace::measure_sides(int table, Candidate& candidate) const {
  const ShardingOption& option = candidate.option;
  std::vector<Load> loads;
  unit_loads(table, candidate, candidate.largest_cache(), loads);
  const bool everywhere = option.span == rank_count();
  const double stacked = everywhere ? option.units() : 1;
  const SideTimes lightest = everywhere ? least_sides(loads) : SideTimes{};
  candidate.floor_ms = least_sides(candidate.every_rank);
  for (std::size_t side = 0; side < lightest.size(); ++side) {
    candidate.floor_ms[side] += stacked * lightest[side];
    for (std::size_t i = 0; i < loads.size(); i += classes_.size()) {
      const double shard = least_sides(std::span(loads).subspan(i, classes_.size()))[side];
      candidate.excess_ms[side] =
          std::max(candidate.excess_ms[side], stacked * (shard - lightest[side]));
    }
  }
}

SideTimes SearchSpace::fixed_floor_ms() const {
  std::vector<Load> loads;
  loads.reserve(classes_.size());
  for (const DeviceClass& device : classes_) loads.push_back(ranks_[device.first_rank].fixed);
  return least_sides(loads);
}

void SearchSpace::compute_loads(int table, const ShardingOption& option, double cache_load_factor,
                                std::vector<Load>& loads) const {
  loads.clear();
  for (const RowRun& run : option.runs) {
    for (const DeviceClass& device : classes_) {
      loads.push_back(model_.load_of(model_.shard_cost({static_cast<std::size_t>(table),
                                                        option.split,
                                                        run.first_row,
                                                        {run.rows, option.width_of(run)},
                                                        cache_load_factor,
                                                        device.first_rank})));
    }
  }
}

void SearchSpace::unit_loads(int table, const Candidate& candidate, double cache_load_factor,
                             std::vector<Load>& loads) const {
  if (candidate.option.cached() && cache_load_factor != candidate.smallest_cache()) {
    compute_loads(table, candidate.option, cache_load_factor, loads);
  } else {
    loads = candidate.loads;
  }
}

Footprint SearchSpace::footprint(int table, const Candidate& candidate,
                                 const std::vector<Load>& loads) const {
  const ShardingOption& option = candidate.option;
  const Rating rating = model_.rating();
  const int stacked = colocated(table).empty() && rank_count() > 1 ? 1 : option.units();
  Footprint total{.fits = true};
  const auto alone_on = [&](const RankLimits& limits, const Load& shard) {
    Load load = limits.fixed;
    for (int i = 0; i < stacked; ++i) load += shard;
    if (!candidate.every_rank.empty()) load += candidate.every_rank[limits.device_class];
    return load;
  };

  if (!equal_ranks_ && site_count(option) == 1) {
    for_each_shard(option, loads, 0, [&](int rank, const Load& shard) {
      const RankLimits& limits = ranks_[rank];
      const Load load = alone_on(limits, shard);
      add(total, shard, option.units(), classes_[limits.device_class].weight);
      total.peak_ms = std::max(total.peak_ms, rating(load.ms));
      total.fits = total.fits && load.hbm <= limits.hbm && load.ddr <= pools_[limits.pool];
    });
  } else {
    // The ranks are not known yet, so each figure is that of the class on which it is least.
    for (std::size_t run = 0; run < option.runs.size(); ++run) {
      constexpr double kNone = std::numeric_limits<double>::infinity();
      Footprint least{.overlapped_ms = kNone, .peak_ms = kNone};
      SideTimes sides{kNone, kNone};
      for (std::size_t i = 0; i < classes_.size(); ++i) {
        const Load& shard = loads[run * classes_.size() + i];
        const RankLimits& limits = ranks_[classes_[i].first_rank];
        const Load load = alone_on(limits, shard);
        const double weight = classes_[i].weight;
        for (std::size_t side = 0; side < sides.size(); ++side) {
          sides[side] = std::min(sides[side], side_times(shard)[side] * weight);
        }
        least.overlapped_ms = std::min(least.overlapped_ms, shard.ms[kOverlappedPhase] * weight);
        least.peak_ms = std::min(least.peak_ms, rating(load.ms));
        least.fits = least.fits || (load.hbm - limits.fixed.hbm <= tables_[table].max_hbm &&
                                    load.ddr - limits.fixed.ddr <= tables_[table].max_ddr);
      }
      const double copies = static_cast<double>(option.runs[run].count) * option.units();
      add(total, loads[run * classes_.size()], copies, 0);
      total.exposed_ms += (sides[0] + sides[1]) * copies;
      total.exchange_ms += sides[1] * copies;
      total.overlapped_ms += least.overlapped_ms * copies;
      total.peak_ms = std::max(total.peak_ms, least.peak_ms);
      total.fits = total.fits && least.fits;
    }
  }
  for (std::size_t i = 0; i < candidate.every_rank.size(); ++i) {
    add(total, candidate.every_rank[i], classes_[i].ranks, classes_[i].weight);
  }
  return total;
}

bool SearchSpace::allows_listed(int table, const ShardingOption& option, int first_rank) const {
  for (int position = 0; position < option.span; ++position) {
    const int at = option.rank_of(first_rank, position);
    if (!std::ranges::binary_search(tables_[table].allowed, at)) return false;
  }
  return true;
}

double SearchSpace::cost(const Assignment& assignment) const {
  const internal::RankLoads loads(*this, assignment);
  return loads.fits() ? loads.cost() : std::numeric_limits<double>::infinity();
}

std::vector<TablePlan> SearchSpace::table_plans(const Assignment& assignment) const {
  std::vector<TablePlan> plans;
  for (int table = 0; table < table_count(); ++table) {
    const Choice& choice = assignment.at(table);
    const ShardingOption& option = candidates(table).at(choice.candidate).option;
    std::vector<int> ranks = choice.ranks;
    std::ranges::sort(ranks);  // units are alike, and this order is the easiest to read
    plans.push_back(option.table_plan(spec_.tables[table], ranks, choice.cache_load_factor));
  }
  return plans;
}

}  // namespace rowstow
