#pragma once

#include <cstdint>
#include <optional>

#include "shortlist.hpp"
#include "smooth_cost.hpp"

namespace rowstow::internal {

/// From this point of the schedule memory is a wall, and only the load above a target costs.
inline constexpr double kHardenAt = 0.75;
/// What one more shard must save, as a share of the mean table's time.
inline constexpr double kShardTax = 0.0002;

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

/// Sets the energy for a point of the schedule, from 0 to 1. Returns the temperature, as a share of
/// the mean table's time over all ranks.
double cool(SmoothCost& cost, double at, double heat, bool plateau);
bool is_accepted(double change, double temperature, Random& random);
/// Any rank, or the most strained of a few.
int strained_rank(SmoothCost& cost, Random& random, int ranks);

/// The best assignment within memory that the run passes through, if any. The start must be
/// placed, but may be over memory.
std::optional<Assignment> anneal(const Search& search, const Shortlist& shortlist,
                                 const Assignment& start, const AnnealingRun& run);

}  // namespace rowstow::internal
