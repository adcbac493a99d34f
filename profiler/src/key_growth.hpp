#pragma once

#include <vector>

#include "rowstow/profiler/profiler.hpp"

namespace rowstow::profiler {

/// The distinct keys in ever longer starts of a trace, and how they would go on growing.
class KeyGrowth {
 public:
  /// After each batch, with the totals so far. Memory grows with their logarithm.
  void add(DistinctPoint so_far);

  /// `in_batch` has the distinct keys of parts of a batch, for a trace of only a few.
  KeyProfile profile(const std::vector<DistinctPoint>& in_batch, const Hashing& hashing,
                     std::optional<double> horizon) const;

 private:
  /// At least 2% apart, but for the last.
  std::vector<DistinctPoint> points_;
};

}  // namespace rowstow::profiler
