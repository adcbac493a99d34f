#pragma once

#include <string>
#include <vector>

#include "rowstow/spec/plan.hpp"
#include "rowstow/spec/spec.hpp"

namespace rowstow {

/// What is wrong with the plan's rectangles, one line each: a missing or unknown table, a gap or
/// overlap, a pattern that is not its sharding type's, a broken constraint. Empty if nothing is.
/// Memory needs a cost model, so it is left to `check` in the planner.
std::vector<std::string> placement_faults(const Spec& spec, const Plan& plan);

}  // namespace rowstow
