#pragma once

#include <optional>

#include "annealer.hpp"
#include "rowstow/proposers/internal/bound.hpp"

namespace rowstow::internal {

/// Tables that fit, with their cost.
struct RatedPlan {
  std::vector<TablePlan> tables;
  double cost_ms = std::numeric_limits<double>::infinity();
};

/// Anneals over free cuttings: rows and columns in blocks of any size, on any ranks. It starts from
/// `start` or, if that is empty, from the hints. Returns the best that it passes through.
RatedPlan reshape(const Search& search, const Shortlist& shortlist,
                  const std::vector<TablePlan>& start, const std::vector<Hint>& hints,
                  const AnnealingRun& run);

/// The same moves on the model's `stressed` times, while the plain cost stays within the limit. The
/// result has its stressed cost.
RatedPlan reshape_under_stress(const Search& search, const Shortlist& shortlist,
                               const std::vector<TablePlan>& start, double limit_ms,
                               const AnnealingRun& run);

/// With these times; infinite if the tables do not fit.
double cost_of(const SearchSpace& space, const CostModel& timing,
               const std::vector<TablePlan>& tables);

}  // namespace rowstow::internal
