#pragma once

#include <functional>

#include "variants.hpp"

namespace rowstow::internal {

/// Says whether and why the scenario's result fails the question's limits.
void judge(Scenario& scenario, const Question& question);
/// Plans the scenario's spec, and judges it.
void plan_scenario(Scenario& scenario, const Question& question, const PlanOptions& options);
/// Whether the weights outgrow all memory, or the dense model alone is too slow. It takes no time,
/// unlike the planner's proofs, but gives no reason.
bool is_hopeless(const Spec& spec, const Question& question);
/// Of the tables' weights.
double weight_bytes(const Spec& spec);
/// The result of using another scenario's plan. Absent if that is not valid for this one.
std::optional<PlanResult> with_plan(const Scenario& scenario, const Plan& plan,
                                    const PlanOptions& options);

/// Runs `work` for each item on the options' threads, and gives it the options to plan with. The
/// progress is reported in `items`. Throws Cancelled.
void plan_each(std::size_t count, std::string_view items, const PlanOptions& options,
               const std::function<void(std::size_t, const PlanOptions&)>& work);

/// A scenario that came out slower than one with less memory or slower links takes its plan.
void share_plans(Study& study, const PlanOptions& options);

}  // namespace rowstow::internal
