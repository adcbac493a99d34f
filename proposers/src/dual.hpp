#pragma once

#include <Eigen/Core>
#include <algorithm>
#include <cstdint>
#include <limits>
#include <vector>

#include "rowstow/proposers/search_space.hpp"

namespace rowstow::internal {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// {a, b, c, d} is the function a x + b y + c z + d of the prices x, y and z.
using Affine = Eigen::Vector4d;
/// {x, y, z, 1}, so that its dot product with an Affine is that function's value.
using PricePoint = Eigen::Vector4d;

/// A Lagrangian dual, maximised one price at a time by intersecting tangents. Each option of a
/// table is a plane over the prices, and the dual is an offset plus each table's lowest plane.
///
/// With 5 GB of HBM at a price of y ms per GB, the offset is -5y. A table that takes 1 ms and 10
/// GB, or 3 ms and none, adds min(1 + 10y, 3). The sum peaks at y = 0.2: no plan costs under 2 ms.
class Dual {
 public:
  struct Maximum {
    double value = -kInfinity;
    PricePoint prices{0, 0, 0, 1};
  };

  /// Each price lies between 0 and its `highest`.
  Dual(const Affine& offset, const PricePoint& highest) : offset_(offset), highest_(highest) {}

  /// Adds a plane to the current table.
  void add(const Affine& plane);
  void end_table();

  /// Infinite if some table has no plane.
  Maximum solve();
  /// Planes looked at so far.
  std::int64_t work() const { return work_; }

 private:
  static constexpr int kConstant = 3;

  bool dominates(const Affine& a, const Affine& b) const;
  Affine tangent();
  Affine maximise(int axis);

  Affine offset_;
  PricePoint highest_;
  /// Each table's undominated planes, one table after another.
  std::vector<Affine> planes_;
  std::vector<std::ptrdiff_t> table_ends_{0};
  PricePoint at_{0, 0, 0, 1};
  Maximum best_;
  std::int64_t work_ = 0;
};

/// Calls `visit` with each of the candidate's footprints that has no shard slower than `target`,
/// lowered so that straight lines between them lie under the cache sizes in between.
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
