// Starts from the smallest caches and searches for the extra HBM to give them. More cache cuts
// prefetch delay, but larger shards pack worse, so cost against budget has several valleys.

#include <cmath>

#include "cache_steps.hpp"
#include "proposers.hpp"
#include "selection.hpp"

namespace rowstow::internal {
namespace {

/// The selection with every table that a cache would shrink moved behind its smallest one, as
/// far as host memory lasts.
Assignment offloaded(const Search& search, Assignment assignment) {
  const SearchSpace& space = search.space;
  shrink_caches(space, assignment);
  constexpr double kHostFill = 0.9;  // leaves the packer some room
  double free_ddr = kHostFill * space.capacity().ddr - total_footprint(space, assignment).ddr;
  for (int table = 0; table < space.table_count(); ++table) {
    const Candidate& chosen = space.candidate(table, assignment[table]);
    if (chosen.option.split.compute_kernel != ComputeKernel::kFused) continue;
    const int cached =
        sibling(space, table, assignment[table].candidate, ComputeKernel::kFusedUvmCaching);
    if (cached < 0) continue;
    const Footprint& floor = space.candidates(table)[cached].footprints.front();
    if (floor.hbm >= chosen.footprints.front().hbm || floor.ddr > free_ddr) continue;
    free_ddr -= floor.ddr;
    assignment[table] = {cached, floor.cache_load_factor};
  }
  return assignment;
}

/// Options at their smallest caches, placed within memory if that can be done.
Assignment packed_selection(const Search& search) {
  const SearchSpace& space = search.space;
  Assignment start;
  double least = std::numeric_limits<double>::infinity();
  for (double fill : {1.0, 0.8}) {
    for (double grain : kGrains) {
      search.report("scale-up", 0.05);
      Assignment selected = select_by_price(search, prices_to_fit(search, grain, fill), grain);
      shrink_caches(space, selected);
      const double cost = partition(space, selected) ? space.cost(selected) : least;
      if (!start.empty() && cost >= least) continue;
      least = cost;
      start = std::move(selected);
    }
    if (std::isfinite(least)) return start;
  }
  BestAssignment best(space);
  for (const Assignment& other : repacked(search, start)) best.offer(other);
  if (const auto demoted = best.get() ? std::nullopt : propose_greedy(search).assignment)
    best.offer(*demoted);
  return best.get().value_or(start);
}

}  // namespace

Proposal propose_scaleup(const Search& search) {
  const SearchSpace& space = search.space;
  const SearchOptions& options = search.options;
  const Assignment packed = packed_selection(search);
  Assignment start = offloaded(search, packed);
  if (!partition(space, start) && std::isfinite(space.cost(packed))) start = packed;
  const std::vector<CacheStep> steps = cache_steps(search, start);
  double useful = 0;
  for (const CacheStep& step : steps) useful += step.hbm;
  const double free = space.capacity().hbm - total_footprint(space, start).hbm;

  // Tables that take most of a rank's HBM can keep any larger budget from packing.
  Assignment slightly_larger = spend_budget(space, start, steps, 0.3 * std::min(useful, free));
  const bool keeps_ranks =
      std::isfinite(space.cost(start)) &&
      (space.spec().cost_model == CostModelKind::kNative || !partition(space, slightly_larger));

  BestAssignment best(space);
  Proposal proposal;
  const auto cost_at = [&](double budget) {
    search.report("scale-up",
                  0.05 + 0.1 * static_cast<double>(proposal.probes.size()) / options.probes);
    Assignment assignment = spend_budget(space, start, steps, budget);
    BudgetProbe& probe = proposal.probes.emplace_back(BudgetProbe{static_cast<Bytes>(budget)});
    if (partition(space, assignment, options.partitioner)) probe.cost_ms = best.offer(assignment);
    if (!probe.cost_ms && keeps_ranks) {
      // The shards stay where they packed, and their caches grow as far as each rank has room.
      assignment = start;
      fill_caches(search, assignment, budget);
      probe.cost_ms = best.offer(assignment);
    }
    return probe.cost_ms.value_or(std::numeric_limits<double>::infinity());
  };
  // The margin lets the whole budget pay for every step in spite of rounding.
  search_line(cost_at, 0, std::min(useful * (1 + 1e-9), free * (1 - 1e-6)),
              {options.budget_search, options.probes, options.seed});
  if (best.get()) {
    // A budget is spent before packing, so it leaves some room on most ranks.
    Assignment filled = *best.get();
    fill_caches(search, filled);
    best.offer(filled);
  }
  proposal.assignment = best.get();
  return proposal;
}

}  // namespace rowstow::internal
