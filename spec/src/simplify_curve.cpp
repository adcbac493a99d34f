#include "rowstow/spec/internal/simplify_curve.hpp"

#include <algorithm>
#include <limits>

namespace rowstow::internal {

std::vector<MissPoint> simplify_curve(const std::vector<MissPoint>& curve, double absolute,
                                      double relative) {
  std::vector<MissPoint> kept{curve.front()};
  for (std::size_t from = 0; from + 1 < curve.size();) {
    // The slopes of lines from this point that pass near enough to every point so far.
    double min_slope = -std::numeric_limits<double>::infinity();
    double max_slope = -min_slope;
    std::size_t farthest = from + 1;
    for (std::size_t to = from + 1; to < curve.size() && min_slope <= max_slope; ++to) {
      const double run = curve[to].load_factor - curve[from].load_factor;
      const double rise = curve[to].miss_share - curve[from].miss_share;
      const double tolerance = absolute + relative * curve[to].miss_share;
      if (min_slope <= rise / run && rise / run <= max_slope) farthest = to;
      min_slope = std::max(min_slope, (rise - tolerance) / run);
      max_slope = std::min(max_slope, (rise + tolerance) / run);
    }
    from = farthest;
    kept.push_back(curve[from]);
  }
  return kept;
}

}  // namespace rowstow::internal
