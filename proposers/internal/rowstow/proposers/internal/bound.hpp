#pragma once

#include <vector>

#include "rowstow/proposers/internal/envelope.hpp"
#include "rowstow/proposers/proposer.hpp"

namespace rowstow::internal {

/// How one table is cut in a plan of the relaxed problem.
struct Hint {
  Split split;
  double cache_load_factor = 0;
};

struct Bound {
  /// No valid plan costs less. Infinite if none fits.
  double ms = 0;
  Prices prices;
  /// Relaxed plans with different kernels, the cheapest first, each with a hint for every table.
  std::vector<std::vector<Hint>> hints;
};

Bound bound_of(const Search& search);

}  // namespace rowstow::internal
