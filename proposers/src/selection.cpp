#include "selection.hpp"

#include <algorithm>
#include <cmath>
#include <tuple>

namespace rowstow::internal {

double grain_of(const Search& search, const Candidate& candidate, const Footprint& footprint) {
  const SearchSpace& space = search.space;
  const ShardingOption& option = candidate.option;
  // Shards on every rank leave nothing to pack.
  if (option.span == space.rank_count() && option.units() == 1) return 0;
  const double ranks_per_shard = static_cast<double>(space.rank_count()) / option.shard_count();
  const Load& first = candidate.loads.front();
  const double pools = static_cast<double>(space.pools().size());
  const double hbm = static_cast<double>(first.hbm) * space.rank_count() +
                     (footprint.hbm - candidate.footprints.front().hbm) * ranks_per_shard;
  return std::max({footprint.peak_ms / search.relaxation.lower_bound_ms,
                   hbm / std::max(1.0, space.capacity().hbm),
                   static_cast<double>(first.ddr) * pools / std::max(1.0, space.capacity().ddr)});
}

bool is_usable(const Search& search, const Candidate& candidate, const Footprint& footprint) {
  return footprint.fits && (&footprint == candidate.footprints.data() ||
                            search.options.uses(Technique::kCacheSizing));
}

Assignment select_by_price(const Search& search, const Prices& prices, double grain) {
  const SearchSpace& space = search.space;
  Assignment assignment(space.table_count());
  for (int table = 0; table < space.table_count(); ++table) {
    double best_grain = std::numeric_limits<double>::infinity();
    double best_price = best_grain;
    const std::vector<Candidate>& candidates = space.candidates(table);
    for (int index = 0; index < std::ssize(candidates); ++index) {
      for (const Footprint& footprint : candidates[index].footprints) {
        // The margin leaves ties to the earlier candidate, which has fewer shards.
        const double price = prices.of(footprint) * (1 + 1e-9);
        if (best_grain <= grain && price >= best_price) continue;
        if (!is_usable(search, candidates[index], footprint)) continue;
        const double own = std::max(grain, grain_of(search, candidates[index], footprint));
        if (std::pair(own, price) >= std::pair(best_grain, best_price)) continue;
        best_grain = own;
        best_price = prices.of(footprint);
        assignment[table] = {index, footprint.cache_load_factor};
      }
    }
  }
  return assignment;
}

Footprint total_footprint(const SearchSpace& space, const Assignment& assignment) {
  Footprint total = space.fixed();
  for (int table = 0; table < space.table_count(); ++table) {
    const Choice& choice = assignment[table];
    const auto& footprints = space.candidate(table, choice).footprints;
    const auto above =
        std::ranges::lower_bound(footprints.begin(), footprints.end() - 1, choice.cache_load_factor,
                                 {}, &Footprint::cache_load_factor);
    const auto below = above == footprints.begin() ? above : above - 1;
    const double share = above == below ? 0
                                        : (choice.cache_load_factor - below->cache_load_factor) /
                                              (above->cache_load_factor - below->cache_load_factor);
    for (auto figure :
         {&Footprint::exposed_ms, &Footprint::overlapped_ms, &Footprint::hbm, &Footprint::ddr}) {
      total.*figure += std::lerp((*below).*figure, (*above).*figure, share);
    }
  }
  return total;
}

void shrink_caches(const SearchSpace& space, Assignment& assignment) {
  for (int table = 0; table < space.table_count(); ++table) {
    assignment[table].cache_load_factor =
        space.candidate(table, assignment[table]).smallest_cache();
  }
}

Prices prices_to_fit(const Search& search, double grain, double fill) {
  const SearchSpace& space = search.space;
  const Footprint& capacity = space.capacity();
  const double all_ms = search.relaxation.lower_bound_ms * space.rank_count();
  Prices prices = search.relaxation.prices;
  // Where no prices fit, the two outbid each other for ever, and the last are the worst.
  Prices nearest = prices;
  double least_full = std::numeric_limits<double>::infinity();
  double step = 0.01;
  for (int i = 0; i < 24; ++i, step *= 1.6) {
    Assignment assignment = select_by_price(search, prices, grain);
    shrink_caches(space, assignment);
    const Footprint total = total_footprint(space, assignment);
    const bool hbm_short = total.hbm > fill * capacity.hbm;
    const bool ddr_short = total.ddr > fill * capacity.ddr;
    if (!hbm_short && !ddr_short) return prices;
    const double full =
        std::max(total.hbm / std::max(1.0, capacity.hbm), total.ddr / std::max(1.0, capacity.ddr));
    if (full < least_full) std::tie(least_full, nearest) = std::pair(full, prices);
    const auto raise = [&](double& price, double bytes) {
      price += step * std::max(price, 0.01 * all_ms / std::max(1.0, bytes));
    };
    if (hbm_short) raise(prices.per_hbm_byte, capacity.hbm);
    if (ddr_short) raise(prices.per_ddr_byte, capacity.ddr);
  }
  return nearest;
}

}  // namespace rowstow::internal
