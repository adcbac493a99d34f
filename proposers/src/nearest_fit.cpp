// Starts from each table's leanest option, and changes one large table at a time while that lowers
// the bytes by which ranks and hosts are over their memory.

#include "rowstow/proposers/internal/nearest_fit.hpp"

#include <algorithm>
#include <numeric>

#include "rank_loads.hpp"

namespace rowstow::internal {
namespace {

/// In tables and ranks packed.
constexpr double kMaxPacking = 1e5;

/// Packs the assignment, and returns the bytes by which it is over.
Bytes overflow_of(const SearchSpace& space, Assignment& assignment) {
  if (partition(space, assignment)) return 0;
  const RankLoads loads(space, assignment);
  Bytes over = 0;
  for (int rank = 0; rank < space.rank_count(); ++rank) {
    over += std::max<Bytes>(0, -loads.free_hbm(rank));
  }
  for (int pool = 0; pool < std::ssize(space.pools()); ++pool) {
    over += std::max<Bytes>(0, loads.pool_used(pool) - space.pools()[pool]);
  }
  return over;
}

/// Of the cluster's memory, at the smallest cache.
double memory_share(const SearchSpace& space, const Candidate& candidate) {
  const Footprint& footprint = candidate.footprints.front();
  return footprint.hbm / std::max(1.0, space.capacity().hbm) +
         footprint.ddr / std::max(1.0, space.capacity().ddr);
}

}  // namespace

Assignment nearest_fit(const Search& search) {
  const SearchSpace& space = search.space;
  Assignment nearest;
  for (int table = 0; table < space.table_count(); ++table) {
    const auto& candidates = space.candidates(table);
    const auto lean = std::ranges::min_element(candidates, {}, [&](const Candidate& candidate) {
      return std::pair(!candidate.fits(), memory_share(space, candidate));
    });
    nearest.push_back({static_cast<int>(lean - candidates.begin()), lean->smallest_cache()});
  }
  std::vector<int> largest_first(nearest.size());
  std::iota(largest_first.begin(), largest_first.end(), 0);
  std::ranges::stable_sort(largest_first, std::greater{}, [&](int table) {
    return memory_share(space, space.candidate(table, nearest[table]));
  });

  Bytes least = overflow_of(space, nearest);
  double trials = kMaxPacking / (space.table_count() + space.rank_count());
  for (Bytes before = least + 1; least < before;) {
    before = least;
    for (int table : largest_first) {
      search.report("packing", 0.1);
      const auto& candidates = space.candidates(table);
      for (int index = 0; index < std::ssize(candidates); ++index) {
        if (!candidates[index].fits() || index == nearest[table].candidate) continue;
        if (least == 0 || --trials < 0) return nearest;
        Assignment trial = nearest;
        trial[table] = {index, candidates[index].smallest_cache()};
        const Bytes over = overflow_of(space, trial);
        if (over >= least) continue;
        least = over;
        nearest = std::move(trial);
      }
    }
  }
  return nearest;
}

}  // namespace rowstow::internal
