#pragma once

#include <optional>
#include <string>
#include <vector>

#include "rowstow/planner/planner.hpp"

namespace rowstow {

/// A step's cost as three parts that add up to it.
struct CostParts {
  /// If all ranks bore the same load and no cache had to be filled.
  double even_ms = 0;
  /// What uneven packing adds.
  double imbalance_ms = 0;
  double prefetch_delay_ms = 0;

  double cost_ms() const { return even_ms + imbalance_ms + prefetch_delay_ms; }
};

/// A part of the step that lasts until its slowest rank is done.
struct PhaseBound {
  std::vector<TimeTerm> terms;
  /// Runs beside the others, and counts only where it outlasts them.
  bool overlapped = false;
  int slowest_rank = 0;
  double slowest_ms = 0;
  double mean_ms = 0;
};

/// What bounds a plan's cost.
struct Bottleneck {
  CostParts parts;
  std::vector<PhaseBound> phases;
  /// The largest term on the slowest rank, leaving out prefetch that is hidden.
  TimeTerm term = TimeTerm::kLookup;
  /// In words: the term, and the memory or link that it waits for.
  std::string reason;
};

/// One way to hold a table, with every other table left as planned.
struct Alternative {
  TablePlan table;
  bool fits = true;
  /// Of the whole plan.
  double cost_ms = 0;
  /// The table's own, summed over all ranks.
  Cost cost;
  /// Why it lost; empty for the chosen one.
  std::string reason;
};

struct TableExplanation {
  Alternative chosen;
  /// Each at its best cache size and ranks: the cheapest first, then those that do not fit.
  std::vector<Alternative> runners_up;
  /// The table's constraints, which ruled options out before any was costed.
  std::vector<std::string> constraints;
};

struct CachePoint {
  /// HBM in use above that of the smallest caches, over all ranks.
  Bytes budget = 0;
  CostParts parts;
  /// False if it would take more HBM than some rank has.
  bool fits = true;
  std::optional<double> stressed_ms;
};

/// Cost against the HBM that caches get.
struct CacheTradeoff {
  /// By increasing budget; each is the plan with other cache sizes. Empty if there is no choice.
  std::vector<CachePoint> curve;
  /// The budget search's trials on that curve, in order.
  std::vector<BudgetProbe> probes;
  /// The plan itself, which lies on the curve.
  Bytes chosen_budget = 0;
  CostParts chosen;
  /// What one more usable GiB on every device saves, from searching on with and without it.
  double saving_per_gib_ms = 0;
};

struct Explanation {
  /// If it could not rate the plan, nothing else is filled.
  Evaluation evaluation;
  Bottleneck bottleneck;
  /// If any table exchanges rows: the cost of the same shards with every exchange `pooled`.
  std::optional<double> pooled_cost_ms;
  /// For a valid plan that keeps rows in host memory, unless a table was asked about.
  std::optional<CacheTradeoff> tradeoff;
  std::optional<TableExplanation> table;
};

/// Explains any plan, or its choice for the table with this name or "module.name". Throws
/// InputError for an invalid spec or an unknown table, and Cancelled.
Explanation explain(const Spec& spec, const Plan& plan, const std::string& table = {},
                    const PlanOptions& options = {});

}  // namespace rowstow
