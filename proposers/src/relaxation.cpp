// A plan that costs at most T uses no option whose slowest shard is above T, and its mean rank is
// no slower than T. Lagrangian duality bounds that mean from below, under the memory of all ranks
// together, by some f(T). So every plan costs at least min(T, f(T)), for any T and any prices.

#include "rowstow/proposers/relaxation.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "dual.hpp"
#include "side_bound.hpp"

namespace rowstow {
namespace {

using internal::Affine;
using internal::Dual;
using internal::kInfinity;
using internal::PricePoint;

/// In the weight of the overlapped phase and the prices of HBM and host memory.
Affine plane_of(const Footprint& footprint) {
  return {footprint.overlapped_ms - footprint.exposed_ms, footprint.hbm, footprint.ddr,
          footprint.exposed_ms};
}

/// At these prices a ten-thousandth of the memory outweighs all the time there is.
PricePoint highest_prices(const SearchSpace& space) {
  double slowest = space.fixed().exposed_ms;
  for (int table = 0; table < space.table_count(); ++table) {
    double max_ms = 0;
    for (const Candidate& candidate : space.candidates(table)) {
      const Footprint& footprint = candidate.footprints.front();
      if (footprint.fits)
        max_ms = std::max({max_ms, footprint.exposed_ms, footprint.overlapped_ms});
    }
    slowest += max_ms;
  }
  return {1, 1e4 * slowest / std::max(1.0, space.capacity().hbm),
          1e4 * slowest / std::max(1.0, space.capacity().ddr), 1};
}

/// f(target).
Relaxation mean_bound(const SearchSpace& space, const PricePoint& highest, double target) {
  Affine offset = plane_of(space.fixed()) - plane_of(space.capacity());
  offset[0] -= space.model().rating().cover_ms * space.rank_count();
  Dual dual(offset, highest);
  for (int table = 0; table < space.table_count(); ++table) {
    for (const Candidate& candidate : space.candidates(table)) {
      internal::for_each_corner(candidate, space.cache_sizes(table), target,
                                [&](const Footprint& corner) { dual.add(plane_of(corner)); });
    }
    dual.end_table();
  }
  const auto [total, prices] = dual.solve();
  return {total / space.rank_count(), {prices[0], prices[1], prices[2]}};
}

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
  const PricePoint highest = highest_prices(space);
  const Relaxation widest = mean_bound(space, highest, kInfinity);
  low = std::max(low, widest.lower_bound_ms);

  // f falls as the target grows: the best bound is where it crosses the target.
  Prices prices = widest.prices;
  double high = kInfinity;
  double target = low;
  for (int i = 0; i < 24 && high > low * (1 + 1e-5); ++i) {
    const Relaxation narrowed = mean_bound(space, highest, target);
    const double mean = narrowed.lower_bound_ms;
    if (mean <= target * (1 + 1e-5)) prices = narrowed.prices;
    low = std::max(low, std::min(target, mean));
    high = std::min(high, std::max(target, mean));
    // f is flat but for a few steps, so the upper end often settles it at once.
    target = high > 2 * low ? 2 * low : i % 2 == 0 ? high * (1 - 1e-6) : (low + high) / 2;
  }
  const bool two_sides =
      space.rank_count() > 1 && std::ranges::count(space.model().phases(), kExchangePhase) > 0;
  return two_sides ? internal::bound_by_sides(space, {low, prices}) : Relaxation{low, prices};
}

}  // namespace rowstow
