#pragma once

#include "rowstow/proposers/search_space.hpp"

namespace rowstow {

/// What each resource is worth, in milliseconds summed over ranks.
struct Prices {
  /// The share of the cost that the overlapped phase sets, from 0 to 1.
  double overlap = 0;
  double per_hbm_byte = 0;
  double per_ddr_byte = 0;

  double time_of(const Footprint& footprint) const {
    return (1 - overlap) * footprint.exposed_ms + overlap * footprint.overlapped_ms;
  }
  double of(const Footprint& footprint) const {
    return time_of(footprint) + per_hbm_byte * footprint.hbm + per_ddr_byte * footprint.ddr;
  }
};

/// The problem with placement relaxed to totals over all ranks.
struct Relaxation {
  /// No plan costs less. Infinite if some table has no option that fits a rank.
  double lower_bound_ms = 0;
  /// Those that prove the bound.
  Prices prices;
  /// The largest `Candidate::excess_ms` in the relaxed optimum; 0 if the model has only one side.
  SideTimes excess_ms{};
};

Relaxation relax(const SearchSpace& space);

}  // namespace rowstow
