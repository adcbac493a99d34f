#pragma once

#include <nlohmann/json_fwd.hpp>

#include "rowstow/planner/planner.hpp"

// The planner's answers as the JSON that the commands print.

namespace rowstow::internal {

/// `valid`, `faults`, and if the plan could be rated its cost and the figures of ranks and hosts.
nlohmann::ordered_json evaluation_document(const Evaluation& evaluation);
/// The plan with its `status`; or `status`, `reason` and `fixes`.
nlohmann::ordered_json result_document(const PlanResult& result);

}  // namespace rowstow::internal
