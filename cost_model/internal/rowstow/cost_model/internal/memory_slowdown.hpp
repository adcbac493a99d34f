#pragma once

// How fast memory is for a spec as a whole. No plan changes it, so shards' costs stay additive.

#include "rowstow/spec/spec.hpp"

namespace rowstow::internal {

/// The distinct rows of a step with their state, for the mean rank.
double touched_bytes(const Spec& spec);

/// The factor on every time that follows bytes.
double memory_slowdown(const Timing& timing, double touched_bytes, int local_world_size);

}  // namespace rowstow::internal
