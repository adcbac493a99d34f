#pragma once

#include "variants.hpp"

namespace rowstow::internal {

/// Plans the scenario's spec, and says whether and why it fails.
void plan_scenario(Scenario& scenario, std::optional<double> max_cost_ms,
                   const PlanOptions& options);

/// Tells the options' callback, if there is one. Throws Cancelled.
void report_progress(const PlanOptions& options, std::string_view stage, double done);

/// Throws InputError if the question's goal cannot be searched for from these scenarios.
void require_searchable(const Question& question, const SpecMaker& maker,
                        const std::vector<Scenario>& starts);
/// Adds the goal's answer for one start to the study, with all candidates tried.
void find_answer(const SpecMaker& maker, const Scenario& start, const PlanOptions& options,
                 Study& study);

}  // namespace rowstow::internal
