#pragma once

#include <string>
#include <vector>

#include "rowstow/planner/planner.hpp"

namespace rowstow::cli {

/// Four significant digits and the unit.
std::string format_ms(double ms);

/// The verdict, then memory per rank, then the tables that matter most. `verdict` is its first
/// word, and `estimate` adds the bound.
std::string plan_summary(const Spec& spec, const Plan& plan, const Evaluation& evaluation,
                         const std::string& verdict, const std::optional<Estimate>& estimate,
                         const std::vector<std::string>& defaults_used);

/// Why there is no plan, and what would help.
std::string failure_summary(const PlanResult& result);

/// The word in single quotes, if a shell would not take it as it is.
std::string shell_quoted(const std::string& word);

}  // namespace rowstow::cli
