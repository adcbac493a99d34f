#pragma once

#include "rowstow/planner/diff.hpp"
#include "rowstow/planner/planner.hpp"

namespace rowstow {

inline constexpr double kDefaultTolerance = 0.05;

struct ReplanResult {
  /// The other fields are filled if it has a plan.
  PlanResult result;
  double tolerance = 0;
  Movement movement;
  /// Of the plan that ignores the old one.
  double fresh_cost_ms = 0;
  Movement fresh_movement;
};

/// A plan that costs at most `1 + tolerance` times a fresh one, and moves as few bytes from
/// `old_plan` as the search can find, never more than the fresh one. The old plan may be for
/// other tables and another cluster. Throws as `plan` does.
ReplanResult replan(const Spec& spec, const Plan& old_plan, double tolerance = kDefaultTolerance,
                    const PlanOptions& options = {});

}  // namespace rowstow
