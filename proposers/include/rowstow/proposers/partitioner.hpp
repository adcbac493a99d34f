#pragma once

#include "rowstow/proposers/search_space.hpp"

namespace rowstow {

enum class Partitioner {
  /// Longest first, each on the least loaded ranks that have room; by size if that fails.
  kGreedy,
  /// The same, under the tightest limit on HBM that costs at most 2% more.
  kMemoryBalanced
};
constexpr auto names_of(Partitioner) { return name_list("greedy", "memory_balanced"); }

/// Gives each choice its ranks, within HBM, host memory and the tables' constraints. On failure
/// returns false, and the ranks keep to the constraints but not to the memory.
bool partition(const SearchSpace& space, Assignment& assignment,
               Partitioner partitioner = Partitioner::kGreedy);

}  // namespace rowstow
