#pragma once

// What TorchRec does to several tables at once, which no sum over shards can say.

#include <cstdint>
#include <vector>

#include "rowstow/spec/plan.hpp"
#include "rowstow/spec/spec.hpp"

namespace rowstow::internal {

/// For each of the spec's tables, a number that it shares with those whose caches TorchRec merges.
std::vector<int> cache_families(const Spec& spec);

/// The one FBGEMM cache of a rank's shards of one family and sharding type. With shards 128 and 64
/// wide, every line is 128 wide. Under the prefetch pipeline each width has a cache of its own.
struct SharedCache {
  struct Member {
    /// An index into `spec.tables`.
    std::size_t table;
    std::int64_t width;
    double lines;
    /// The part of its lines that lies beyond its own width.
    Bytes padding = 0;
  };
  int rank = 0;
  ShardingType sharding_type{};
  std::vector<Member> members;
  std::int64_t width = 0;
  double lines = 0;
  double max_lines = 0;
};

/// The column-wise tables of one EmbeddingCollection, which sends their rows as one matrix.
struct MixedWidths {
  std::vector<std::size_t> tables;
  /// For each of them. They are not all equal.
  std::vector<std::int64_t> widths;
};

/// Whether the two are sequence tables that one EmbeddingCollection may hold.
bool in_one_collection(const Table& one, const Table& other);

/// The plan's rectangles must be valid. Both are empty unless the cost model is `torchrec`.
std::vector<SharedCache> shared_caches(const Spec& spec, const Plan& plan);
std::vector<MixedWidths> mixed_widths(const Spec& spec, const Plan& plan);

}  // namespace rowstow::internal
