// A plan that costs at most T uses no option whose slowest shard is above T, and its mean rank is
// no slower than T. Lagrangian duality bounds that mean from below, under the memory of all ranks
// together, by some f(T). So every plan costs at least min(T, f(T)), for any T and any prices.

#include "rowstow/proposers/relaxation.hpp"

#include <Eigen/Core>
#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

namespace rowstow {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// A linear function of (overlap, HBM price, host memory price, 1).
using Plane = Eigen::Vector4d;
enum Axis { kOverlap, kHbm, kDdr, kConstant };

Plane plane_of(const Footprint& footprint) {
  return {footprint.overlapped_ms - footprint.exposed_ms, footprint.hbm, footprint.ddr,
          footprint.exposed_ms};
}

bool dominates(const Plane& a, const Plane& b) {
  return a[kConstant] <= b[kConstant] && a[kHbm] <= b[kHbm] && a[kDdr] <= b[kDdr] &&
         a[kConstant] + a[kOverlap] <= b[kConstant] + b[kOverlap];
}

/// Calls `visit` with the corners of all that the table can do with no shard slower than `target`.
template <class Visit>
void for_each_corner(const SearchSpace& space, int table, double target, Visit visit) {
  const CacheSizes& sizes = space.cache_sizes(table);
  for (const Candidate& candidate : space.candidates(table)) {
    if (!candidate.fits()) continue;
    const auto& footprints = candidate.footprints;
    for (std::size_t i = 0; i < footprints.size(); ++i) {
      // The next size decides, since the sizes just below it may be fast enough.
      if (footprints[std::min(i + 1, footprints.size() - 1)].peak_ms > target) continue;
      Footprint corner = footprints[i];
      if (footprints.size() > 1) {
        corner.exposed_ms *= 1 - sizes.time_slack;
        corner.overlapped_ms *= 1 - sizes.time_slack;
        corner.hbm -= static_cast<double>(sizes.hbm_slack) * candidate.option.shard_count();
      }
      visit(corner);
    }
  }
}

/// The dual function for one target: concave and piecewise linear in the prices.
class Dual {
 public:
  Dual(const SearchSpace& space, double target) : ranks_(space.rank_count()) {
    offset_ = plane_of(space.fixed()) - plane_of(space.capacity());
    offset_[kOverlap] -= space.model().rating().cover_ms * ranks_;
    double slowest = space.fixed().exposed_ms;
    std::vector<Plane> kept;
    for (int table = 0; table < space.table_count(); ++table) {
      kept.clear();
      for_each_corner(space, table, target, [&](const Footprint& corner) {
        const Plane plane = plane_of(corner);
        if (std::ranges::any_of(kept, [&](const Plane& k) { return dominates(k, plane); })) return;
        std::erase_if(kept, [&](const Plane& k) { return dominates(plane, k); });
        kept.push_back(plane);
      });
      if (kept.empty()) best_value_ = kInfinity;
      double most = 0;
      for (const Plane& plane : kept) {
        most = std::max({most, plane[kConstant], plane[kConstant] + plane[kOverlap]});
      }
      slowest += most;
      planes_.insert(planes_.end(), kept.begin(), kept.end());
      table_ends_.push_back(planes_.size());
    }
    // At these prices a ten-thousandth of the memory outweighs all the time there is.
    highest_ = {1, 1e4 * slowest / std::max(1.0, space.capacity().hbm),
                1e4 * slowest / std::max(1.0, space.capacity().ddr), 1};
  }

  Relaxation solve() {
    if (best_value_ < kInfinity) maximise(kDdr);
    return {best_value_ / ranks_, {best_at_[kOverlap], best_at_[kHbm], best_at_[kDdr]}};
  }

 private:
  /// The function's tangent at the current prices.
  Plane tangent() {
    Plane sum = offset_;
    std::size_t i = 0;
    for (std::size_t end : table_ends_) {
      std::size_t cheapest = i;
      double least = kInfinity;
      for (; i < end; ++i) {
        const double value = planes_[i].dot(at_);
        if (value >= least) continue;
        least = value;
        cheapest = i;
      }
      sum += planes_[cheapest];
    }
    if (sum.dot(at_) > best_value_) {
      best_value_ = sum.dot(at_);
      best_at_ = at_;
    }
    return sum;
  }

  /// Maximises over this axis and those before it, by intersecting tangents. Returns a tangent
  /// of that maximum as a function of the later axes.
  Plane maximise(int axis) {
    if (axis < 0) return tangent();
    const auto probe = [&](double price) {
      at_[axis] = price;
      return maximise(axis - 1);
    };
    const auto fixed_at = [&](Plane plane, double price) {
      plane[kConstant] += plane[axis] * price;
      plane[axis] = 0;
      return plane;
    };
    Plane rising = probe(0);
    if (rising[axis] <= 0) return fixed_at(rising, 0);
    Plane falling = probe(highest_[axis]);
    if (falling[axis] >= 0) return fixed_at(falling, highest_[axis]);

    for (int i = 0; i < 40; ++i) {
      const double crossing =
          (fixed_at(falling, 0) - fixed_at(rising, 0)).dot(at_) / (rising[axis] - falling[axis]);
      const Plane plane = probe(std::clamp(crossing, 0.0, highest_[axis]));
      const bool close = rising.dot(at_) - plane.dot(at_) <= 1e-7 * std::abs(plane.dot(at_));
      (plane[axis] > 0 ? rising : falling) = plane;
      if (close) break;
    }
    const double share = falling[axis] / (falling[axis] - rising[axis]);
    return fixed_at(share * rising + (1 - share) * falling, 0);
  }

  double ranks_;
  /// Each table's undominated corners, one table after another.
  std::vector<Plane> planes_;
  std::vector<std::size_t> table_ends_;
  Plane offset_;
  Eigen::Vector4d highest_;
  Eigen::Vector4d at_{0, 0, 0, 1};
  Eigen::Vector4d best_at_{0, 0, 0, 1};
  double best_value_ = -kInfinity;
};

/// The least that the slowest shard of the slowest table can take.
double slowest_shard_bound(const SearchSpace& space) {
  double bound = 0;
  for (int table = 0; table < space.table_count(); ++table) {
    double least = kInfinity;
    for (const Candidate& candidate : space.candidates(table)) {
      if (candidate.fits()) least = std::min(least, candidate.footprints.back().peak_ms);
    }
    bound = std::max(bound, least);
  }
  return bound;
}

/// Tables that `colocate` or `ranks` confine must be served by those ranks alone.
double confinement_bound(const SearchSpace& space) {
  struct Confined {
    double ranks = 0;
    double ms = 0;
  };
  std::map<std::vector<int>, Confined> by_ranks;
  std::map<int, Confined> by_group;
  for (int table = 0; table < space.table_count(); ++table) {
    const std::vector<int>& allowed = space.allowed_ranks(table);
    const std::vector<int>& group = space.colocated(table);
    if (allowed.empty() && group.empty()) continue;
    double least = kInfinity;
    std::vector<Load> loads;
    for (const Candidate& candidate : space.candidates(table)) {
      if (!candidate.fits()) continue;
      space.unit_loads(table, candidate, candidate.largest_cache(), loads);
      double fastest = kInfinity;
      for (const Load& load : loads) fastest = std::min(fastest, exposed_ms(load.ms));
      least = std::min(least, fastest * candidate.option.shard_count());
    }
    const auto count_in = [&](Confined& set, std::size_t ranks) {
      set = {static_cast<double>(ranks), set.ms + least};
    };
    if (!allowed.empty()) count_in(by_ranks[allowed], allowed.size());
    if (!group.empty()) count_in(by_group[group.front()], 1);
  }
  double bound = 0;
  for (const auto& [key, set] : by_ranks) bound = std::max(bound, set.ms / set.ranks);
  for (const auto& [key, set] : by_group) bound = std::max(bound, set.ms);
  return bound;
}

}  // namespace

Relaxation relax(const SearchSpace& space) {
  double low = std::max(slowest_shard_bound(space), confinement_bound(space));
  if (low == kInfinity) return {kInfinity, {}};
  Relaxation widest = Dual(space, kInfinity).solve();
  low = std::max(low, widest.lower_bound_ms);

  // f falls as the target grows: the best bound is where it crosses the target.
  Prices prices = widest.prices;
  double high = kInfinity;
  double target = low;
  for (int i = 0; i < 24 && high > low * (1 + 1e-5); ++i) {
    const Relaxation narrowed = Dual(space, target).solve();
    const double mean = narrowed.lower_bound_ms;
    if (mean <= target * (1 + 1e-5)) prices = narrowed.prices;
    low = std::max(low, std::min(target, mean));
    high = std::min(high, std::max(target, mean));
    // f is flat but for a few steps, so the upper end often settles it at once.
    target = high > 2 * low ? 2 * low : i % 2 == 0 ? high * (1 - 1e-6) : (low + high) / 2;
  }
  return {low, prices};
}

}  // namespace rowstow
