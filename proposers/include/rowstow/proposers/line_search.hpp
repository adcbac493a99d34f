#pragma once

// Minimising a rough function of one variable in few probes. The function may have several
// valleys, and is infinite where it is undefined.

#include <cstdint>
#include <functional>
#include <vector>

#include "rowstow/spec/enums.hpp"

namespace rowstow {

enum class LineSearch {
  /// Probes uniformly within a distance of the best point, clamped to the bounds, and shrinks
  /// that distance after each probe that does not improve.
  kLuusJaakola,
  /// Goes up after a probe that improves, and down after one that does not.
  kBinary,
  /// Evenly spaced.
  kGrid
};
constexpr auto names_of(LineSearch) { return name_list("luus_jaakola", "binary", "grid"); }

struct LineSearchOptions {
  LineSearch method = LineSearch::kLuusJaakola;
  int probes = 16;
  std::uint64_t seed = 0;
  /// What Luus-Jaakola's distance is multiplied by; it starts as the whole range.
  double shrink = 0.85;
};

struct Probe {
  double at = 0;
  double value = 0;

  bool operator==(const Probe&) const = default;
};

/// The probes in the order made. The first is at `low`, and neither bound is probed twice.
std::vector<Probe> search_line(const std::function<double(double)>& function, double low,
                               double high, const LineSearchOptions& options = {});

}  // namespace rowstow
