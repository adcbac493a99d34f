#include "rowstow/proposers/internal/cache_ladder.hpp"

#include <algorithm>
#include <cmath>

#include "rank_loads.hpp"

namespace rowstow::internal {

CacheLadder::CacheLadder(const SearchSpace& space, const CostModel& timing,
                         std::vector<TablePlan> tables, double fill)
    : space_(space),
      timing_(timing),
      tables_(std::move(tables)),
      splits_(tables_.size()),
      caches_(tables_.size()) {
  std::vector<double> smallest(tables_.size());
  std::vector<double> planned = smallest;
  std::vector<double> largest = smallest;
  for (std::size_t table = 0; table < tables_.size(); ++table) {
    const auto size = tables_[table].cache_load_factor;
    if (!size) continue;
    const std::vector<double>& sizes = space.cache_sizes(static_cast<int>(table)).load_factors;
    Cache& cache = caches_[table];
    planned[table] = *size;
    cache.smallest = smallest[table] = sizes.empty() ? *size : std::min(*size, sizes.front());
    largest[table] = sizes.empty() ? *size : std::max(*size, sizes.back());
    splits_[table] = split_of(tables_[table], space.spec().topology);
    for (const Shard& shard : tables_[table].shards) {
      const auto hbm_at = [&](double factor) {
        const CostModel& model = space.model();
        return model
            .load_of(model.shard_cost(
                {table, splits_[table], shard.offset.rows, shard.size, factor, shard.rank}))
            .hbm;
      };
      cache.by_shard.push_back(static_cast<double>(hbm_at(1) - hbm_at(0)));
      cache.bytes += cache.by_shard.back();
    }
  }
  std::vector<double> free = free_hbm(fill);
  std::vector<double> reached = smallest;
  double budget = 0;
  const auto take = [&](const Step& step) {
    steps_.push_back(step);
    budget += (step.to - step.from) * caches_[step.table].bytes;
    reached[step.table] = step.to;
  };
  std::ranges::for_each(steps_between(smallest, planned), take);
  ends_[0] = budget;
  for (Step step : steps_between(planned, largest)) {
    const std::vector<Shard>& shards = tables_[step.table].shards;
    const std::vector<double>& by_shard = caches_[step.table].by_shard;
    if (reached[step.table] < step.from) continue;
    // Shards of one table may share a rank, so first take all, and then give back what is too much.
    const double wanted = step.to - step.from;
    std::vector<double> before;
    before.reserve(shards.size());
    for (const Shard& shard : shards) before.push_back(free[shard.rank]);
    for (std::size_t i = 0; i < shards.size(); ++i) free[shards[i].rank] -= wanted * by_shard[i];
    double share = 1;
    for (std::size_t i = 0; i < shards.size(); ++i) {
      const double taken = before[i] - free[shards[i].rank];
      if (taken > 0) share = std::clamp(before[i] / taken, 0.0, share);
    }
    for (std::size_t i = 0; i < shards.size(); ++i)
      free[shards[i].rank] += (1 - share) * wanted * by_shard[i];
    if (share < 1) step.to = step.from + share * wanted;
    if (share > 0) take(step);
  }
  ends_[1] = budget;
  std::ranges::for_each(steps_between(reached, largest), take);
  ends_[2] = budget;
}

std::vector<double> CacheLadder::free_hbm(double fill) const {
  const RankLoads loads(space_, space_.model(), tables_);
  std::vector<double> free(space_.rank_count());
  for (int rank = 0; rank < space_.rank_count(); ++rank)
    free[rank] = fill * static_cast<double>(loads.free_hbm(rank));
  // A cache grows by whole sets, and not along the straight line.
  for (int table = 0; table < space_.table_count(); ++table) {
    if (!tables_[table].cache_load_factor) continue;
    for (const Shard& shard : tables_[table].shards)
      free[shard.rank] -= 3 * static_cast<double>(space_.cache_sizes(table).hbm_slack);
  }
  return free;
}

void CacheLadder::add_steps(int table, double from, double to, std::vector<Step>& steps) const {
  const Shard shard =
      std::ranges::max(tables_[table].shards, {}, [](const Shard& own) { return own.size.rows; });
  const auto index = static_cast<std::size_t>(table);
  const double bytes = caches_[table].by_shard[std::ranges::find(tables_[table].shards, shard) -
                                               tables_[table].shards.begin()];
  std::vector<std::pair<double, double>> hull;
  const auto saving = [&](const auto& low, const auto& high) {
    return (low.second - high.second) / ((high.first - low.first) * std::max(bytes, 1.0));
  };
  const auto visit = [&](double size) {
    const std::pair point(
        size,
        timing_.shard_cost({index, splits_[table], shard.offset.rows, shard.size, size, shard.rank})
            .total_ms());
    while (hull.size() > 1 &&
           saving(hull[hull.size() - 2], hull.back()) <= saving(hull.back(), point))
      hull.pop_back();
    hull.push_back(point);
  };
  visit(from);
  for (double size : space_.cache_sizes(table).load_factors) {
    if (size > from && size < to) visit(size);
  }
  visit(to);
  for (std::size_t i = 1; i < hull.size(); ++i) {
    steps.push_back({table, hull[i - 1].first, hull[i].first, saving(hull[i - 1], hull[i])});
  }
}

std::vector<CacheLadder::Step> CacheLadder::steps_between(const std::vector<double>& from,
                                                          const std::vector<double>& to) const {
  std::vector<Step> steps;
  for (int table = 0; table < space_.table_count(); ++table) {
    if (from[table] < to[table]) add_steps(table, from[table], to[table], steps);
  }
  std::ranges::stable_sort(steps, std::greater{}, &Step::saved_per_byte);
  return steps;
}

std::vector<TablePlan> CacheLadder::at(double budget) const {
  std::vector<TablePlan> tables = tables_;
  for (std::size_t table = 0; table < tables.size(); ++table) {
    if (tables[table].cache_load_factor) tables[table].cache_load_factor = caches_[table].smallest;
  }
  // The same sum as that of the ends, so that an end gives exactly its sizes.
  double spent = 0;
  for (const Step& step : steps_) {
    const double bytes = caches_[step.table].bytes;
    const double after = spent + (step.to - step.from) * bytes;
    tables[step.table].cache_load_factor =
        after <= budget ? step.to : step.from + (budget - spent) / bytes;
    if (after > budget) break;
    spent = after;
  }
  return tables;
}

std::vector<BudgetProbe> probe_budgets(const Search& search, const CacheLadder& ladder) {
  const SearchOptions& options = search.options;
  std::vector<BudgetProbe> probes;
  const auto cost_at = [&](double budget) {
    search.report("scale-up", 0.98);
    const RankLoads loads(search.space, search.space.model(), ladder.at(budget));
    probes.push_back(
        {static_cast<Bytes>(budget), loads.fits() ? std::optional(loads.cost()) : std::nullopt});
    return probes.back().cost_ms.value_or(HUGE_VAL);
  };
  search_line(cost_at, 0, ladder.fitting_budget(),
              {options.budget_search, options.probes, options.seed});
  return probes;
}

}  // namespace rowstow::internal
