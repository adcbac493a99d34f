#pragma once

// The planner's answers for programs: the JSON of `--json`, and CSV.

#include <string>

#include "rowstow/planner/explain.hpp"
#include "rowstow/planner/replan.hpp"
#include "rowstow/planner/whatif.hpp"

namespace rowstow {

std::string to_json(const PlanResult& result);
std::string to_json(const ReplanResult& result);
std::string to_json(const Evaluation& evaluation);
std::string to_json(const Explanation& explanation);
std::string to_json(const PlanDiff& diff);
std::string to_json(const Study& study);

// RFC 4180, with a heading row. Text that a spreadsheet would take for a formula starts with an
// apostrophe.

/// One row for each table; none if the plan could not be rated.
std::string to_csv(const Spec& spec, const Plan& plan, const Evaluation& evaluation);
/// One row for each scenario.
std::string to_csv(const Study& study);

}  // namespace rowstow
