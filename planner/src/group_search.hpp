#pragma once

#include "problem.hpp"

namespace rowstow::internal {

/// The proposal's plan, if the checker accepts it. One that breaks a rule of `torchrec_groups.hpp`
/// is repaired and searched again under tighter limits, and keeps the first search's lower bound.
/// Throws Error if the checker refuses it for any other reason.
PlanResult settle_groups(const Problem& problem, const Proposal& proposal, const Proposer& proposer,
                         const PlanOptions& options, double bound_ms);

}  // namespace rowstow::internal
