#pragma once

// The charts of a page, each as markup; empty if there is nothing to show. Plans must be rated.

#include <string>

#include "rowstow/planner/explain.hpp"
#include "rowstow/planner/whatif.hpp"

namespace rowstow::internal {

/// HBM by rank, and host memory by pool.
std::string memory_figures(const Evaluation& evaluation);
std::string time_figure(const Explanation& explanation);
std::string placement_figure(const Spec& spec, const Plan& plan, const Evaluation& evaluation);
std::string miss_curve_figure(const Spec& spec, const Plan& plan, const Evaluation& evaluation);
std::string tradeoff_figure(const CacheTradeoff& tradeoff);
std::string shortage_figure(const Diagnosis& diagnosis);
std::string pareto_figure(const Study& study);

/// The verdict of a search, and each answer with its price, throughput and confidence.
std::string answers_opening(const Study& study);
std::string growth_figure(const Study& study);
std::string runners_up_table(const Study& study);
std::string sensitivity_table(const Study& study);

/// All the charts of one plan, in sections.
std::string plan_sections(const Spec& spec, const Plan& plan, const Explanation& explanation);
/// The cluster and the training set-up, in words.
std::vector<std::string> spec_assumptions(const Spec& spec);

}  // namespace rowstow::internal
