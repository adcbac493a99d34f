#pragma once

#include <cstdint>
#include <limits>
#include <optional>

#include "rowstow/proposers/proposer.hpp"

namespace rowstow::internal {

/// `exhaustive` takes no more tables than this.
inline constexpr int kMaxExhaustiveTables = 8;

struct ExactResult {
  std::optional<Assignment> assignment;
  /// Whether the whole tree was searched within the limit on work.
  bool complete = false;
};

/// The cheapest assignment below `cost_to_beat`, with caches at the model's sizes.
ExactResult cheapest_assignment(const Search& search,
                                double cost_to_beat = std::numeric_limits<double>::infinity());

/// `cost`, the best known after a search for the cheapest, if that search proves it optimal; else
/// 0.
double proved_bound(const Search& search, const ExactResult& result, double cost);

/// Whether some listed assignment fits if any valid plan does.
bool lists_leanest_plans(const Search& search);

/// Any listed assignment that fits.
ExactResult any_assignment(const Search& search);

}  // namespace rowstow::internal
