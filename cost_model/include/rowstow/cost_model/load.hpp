#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

#include "rowstow/spec/units.hpp"

namespace rowstow {

/// A step has up to three phases that follow each other, and one that runs beside them.
inline constexpr std::size_t kPhases = 4;
inline constexpr std::size_t kExchangePhase = 1;
inline constexpr std::size_t kOverlappedPhase = kPhases - 1;
using PhaseTimes = std::array<double, kPhases>;

/// The milliseconds of the phases that follow each other.
constexpr double exposed_ms(const PhaseTimes& ms) { return ms[0] + ms[1] + ms[2]; }

/// What shards put on a rank. Loads add up.
struct Load {
  PhaseTimes ms{};
  Bytes hbm = 0;
  Bytes ddr = 0;

  Load& operator+=(const Load& other) {
    for (std::size_t phase = 0; phase < kPhases; ++phase) ms[phase] += other.ms[phase];
    hbm += other.hbm;
    ddr += other.ddr;
    return *this;
  }
  Load& operator-=(const Load& other) {
    for (std::size_t phase = 0; phase < kPhases; ++phase) ms[phase] -= other.ms[phase];
    hbm -= other.hbm;
    ddr -= other.ddr;
    return *this;
  }
  bool operator==(const Load&) const = default;
};

/// A step's cost from each phase's slowest rank: convex, and never less for more load. A model
/// that puts all time in one phase is rated by its largest rank total. With 3 ms *exposed* in the
/// phases that follow each other, 7 ms of *overlapped* prefetch and 2 ms of *cover*, it is 5 ms.
struct Rating {
  /// Work outside the cost that also hides the overlapped phase.
  double cover_ms = 0;

  double operator()(double exposed, double overlapped) const {
    return std::max(exposed, overlapped - cover_ms);
  }
  double operator()(const PhaseTimes& slowest) const {
    return (*this)(exposed_ms(slowest), slowest[kOverlappedPhase]);
  }
};

}  // namespace rowstow
