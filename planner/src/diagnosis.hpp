#pragma once

#include <optional>

#include "rowstow/planner/planner.hpp"

namespace rowstow::internal {

/// A proof from sums of memory alone that nothing fits, if there is one.
std::optional<Diagnosis> prove_by_totals(const Search& search);

/// Why a search found nothing although the totals fit, and whether that is proved.
PlanResult diagnose_packing(const Search& search, const std::string& proposer);

/// Up to three changes, each verified by planning with it.
std::vector<Fix> find_fixes(const Spec& spec, const PlanResult& failure,
                            const PlanOptions& options);

/// The keys of the constraints that a table has.
std::vector<std::string> constraint_keys(const Constraints& constraints);

}  // namespace rowstow::internal
