#pragma once

#include "rowstow/spec/spec.hpp"

namespace rowstow {

/// How far reality is taken to fall short of a spec, to tell apart plans of nearly equal cost.
struct Stress {
  /// Subtracted from each Zipf exponent, also from the one that a measured curve follows.
  static constexpr double kFlatter = 0.15;
  /// Multiply each pooling factor, and the rate of the host link.
  static constexpr double kBags = 1.25;
  static constexpr double kHostLink = 0.75;
};

/// For timing only: its buffers are larger, and it may pass the limits of a valid spec.
Spec under_stress(const Spec& spec);

}  // namespace rowstow
