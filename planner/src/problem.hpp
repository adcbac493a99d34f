#pragma once

#include <memory>

#include "rowstow/planner/planner.hpp"
#include "tightening.hpp"

namespace rowstow::internal {

/// A spec made ready for searching: validated, its tables in plan order, its options costed.
class Problem {
 public:
  /// The tables of `own_plans` join the options.
  Problem(const Spec& unordered, const PlanOptions& options,
          const std::vector<Plan>& own_plans = {}, const Tightening& limits = {});
  Problem(const Problem&) = delete;
  Problem& operator=(const Problem&) = delete;

  const Spec spec;
  const std::unique_ptr<CostModel> model;
  const SearchSpace space;
  /// A copy, since `search` refers to it.
  const SearchOptions search_options;
  const Search search;

  /// Not yet checked. Throws Error unless the proposal has a candidate for each table.
  Plan plan_of(const Proposal& proposal, const std::string& proposer) const;
};

}  // namespace rowstow::internal
