#pragma once

#include <cstdint>

#include "rowstow/calibration/fit.hpp"

namespace rowstow::calibration {

/// Every trial's caches are full after this many steps.
inline constexpr int kWarmupSteps = 8;

/// A seeded random spec and plan on this cluster, not yet measured. `scale` multiplies its rows
/// and its batch; at 1 it takes at most a few hundred MiB.
Observation random_trial(const Topology& topology, double scale, std::uint64_t seed);

}  // namespace rowstow::calibration
