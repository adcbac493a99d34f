#pragma once

// Handing HBM to caches, where it saves the most time per byte.

#include <cmath>
#include <vector>

#include "rowstow/proposers/proposer.hpp"

namespace rowstow::internal {

/// One table's cache growing, or the table moving wholly into HBM with the same shards.
struct CacheStep {
  int table = 0;
  int candidate = 0;
  double cache_load_factor = 0;
  double hbm = 0;
  double saved_per_byte = 0;
};

/// The candidate with the same shards under another kernel, if it fits; else -1.
int sibling(const SearchSpace& space, int table, int candidate, ComputeKernel kernel);

/// From the smallest caches of `start` upwards, the best step first.
std::vector<CacheStep> cache_steps(const Search& search, const Assignment& start);

/// Takes steps until `budget` bytes are spent.
Assignment spend_budget(const SearchSpace& space, Assignment start,
                        const std::vector<CacheStep>& steps, double budget);

/// Takes steps on a placed assignment with the smallest caches, as far as each rank has room.
/// It takes none that would spend more than the budget.
void fill_caches(const Search& search, Assignment& assignment, double budget = HUGE_VAL);

}  // namespace rowstow::internal
