#pragma once

// Picking one option per table, before any is placed.

#include <array>
#include <limits>

#include "rowstow/proposers/proposer.hpp"

namespace rowstow::internal {

/// A *grain* limits a shard: at 0.25, to a quarter of the bound on cost and of a rank's memory.
/// Coarse shards cost less in total, and fine ones pack better.
inline constexpr std::array kGrains{1.0, 0.5, 0.25};

/// The least share of a rank that the largest shard of this footprint takes, in time or memory.
double grain_of(const Search& search, const Candidate& candidate, const Footprint& footprint);

/// Whether the switches let the search use this footprint of a candidate that fits.
bool is_usable(const Search& search, const Candidate& candidate, const Footprint& footprint);

/// Each table's cheapest footprint within the grain, or its finest if none is.
Assignment select_by_price(const Search& search, const Prices& prices, double grain);

/// The sum of the chosen footprints and the fixed loads. Cache sizes are interpolated.
Footprint total_footprint(const SearchSpace& space, const Assignment& assignment);

/// The least rise of the prices under which the selection fills at most `fill` of each memory,
/// with caches at their smallest.
Prices prices_to_fit(const Search& search, double grain, double fill);

void shrink_caches(const SearchSpace& space, Assignment& assignment);

}  // namespace rowstow::internal
