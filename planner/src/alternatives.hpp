#pragma once

#include "problem.hpp"
#include "rowstow/planner/explain.hpp"

namespace rowstow::internal {

/// Tries every option of one table in a rated plan, with all other tables left where they are.
TableExplanation weigh_alternatives(const Problem& problem, const Evaluation& evaluation, int table,
                                    const TablePlan& planned);

}  // namespace rowstow::internal
