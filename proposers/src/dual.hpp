#pragma once

#include <Eigen/Core>
#include <algorithm>
#include <cstdint>
#include <limits>
#include <vector>

#include "rowstow/proposers/search_space.hpp"

namespace rowstow::internal {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// A linear function of three prices and 1; or three prices and 1.
using Plane = Eigen::Vector4d;

/// A Lagrangian dual: a plane plus, for each table, the least of its planes. It is concave and
/// piecewise linear in the prices, each of which lies between 0 and its highest.
class Dual {
 public:
  struct Maximum {
    double value = -kInfinity;
    Plane prices{0, 0, 0, 1};
  };

  Dual(const Plane& offset, const Plane& highest) : offset_(offset), highest_(highest) {}

  /// Adds a plane to the current table.
  void add(const Plane& plane);
  void end_table();

  /// Infinite if some table has no plane.
  Maximum solve();
  /// Planes looked at so far.
  std::int64_t work() const { return work_; }

 private:
  static constexpr int kConstant = 3;

  bool dominates(const Plane& a, const Plane& b) const;
  Plane tangent();
  Plane maximise(int axis);

  Plane offset_;
  Plane highest_;
  /// Each table's undominated planes, one table after another.
  std::vector<Plane> planes_;
  std::vector<std::ptrdiff_t> table_ends_{0};
  Plane at_{0, 0, 0, 1};
  Maximum best_;
  std::int64_t work_ = 0;
};

/// Calls `visit` with the corners of all that a candidate can do with no shard slower than
/// `target`.
template <class Visit>
void for_each_corner(const Candidate& candidate, const CacheSizes& sizes, double target,
                     Visit visit) {
  const auto& footprints = candidate.footprints;
  for (std::size_t i = 0; candidate.fits() && i < footprints.size(); ++i) {
    // The next size decides, since the sizes just below it may be fast enough.
    if (footprints[std::min(i + 1, footprints.size() - 1)].peak_ms > target) continue;
    Footprint corner = footprints[i];
    if (footprints.size() > 1) {
      corner.exposed_ms *= 1 - sizes.time_slack;
      corner.exchange_ms *= 1 - sizes.time_slack;
      corner.overlapped_ms *= 1 - sizes.time_slack;
      corner.hbm -= static_cast<double>(sizes.hbm_slack) * candidate.option.shard_count();
    }
    visit(corner);
  }
}

}  // namespace rowstow::internal
