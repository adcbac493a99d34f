#pragma once

#include <cstdint>
#include <optional>

#include "shortlist.hpp"

namespace rowstow::internal {

/// From this point of the schedule memory is a wall, and only the load above a target costs.
inline constexpr double kHardenAt = 0.75;

struct AnnealingRun {
  std::uint64_t seed = 0;
  /// In ranks touched.
  std::int64_t work = 0;
  /// Where on the cooling schedule to start, from 0 to 1.
  double start = 0;
  /// Multiplies the first temperature.
  double heat = 1;
  /// The part of the whole search's progress that this run covers.
  double progress_from = 0;
  double progress_to = 1;
};

/// The best assignment within memory that the run passes through, if any. The start must be
/// placed, but may be over memory.
std::optional<Assignment> anneal(const Search& search, const Shortlist& shortlist,
                                 const Assignment& start, const AnnealingRun& run);

}  // namespace rowstow::internal
