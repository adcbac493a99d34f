#pragma once

#include <algorithm>
#include <cstdint>

#include "rowstow/spec/table.hpp"

namespace rowstow::internal {

/// A cache is whole sets of 32 lines, and its load factor is a mean that may round up a row.
inline constexpr double kFbgemmSpareLines = 33;

/// The lines that a shard adds to its cache, at most. TorchRec averages a cache's load factors by
/// its tables' rows, not its shards', so a short shard counts as an even one.
inline double fbgemm_cache_lines(double table_rows, int row_parts, std::int64_t shard_rows,
                                 double load_factor) {
  return load_factor * std::max(static_cast<double>(shard_rows), table_rows / row_parts) +
         kFbgemmSpareLines;
}

/// An LFU cache has under 2^24 - 1 sets, and the place of any line is an int32.
constexpr double fbgemm_max_cache_lines(CacheAlgorithm algorithm) {
  return algorithm == CacheAlgorithm::kLfu ? 32 * (0x1p24 - 2) : 0x1p31 - 1;
}

inline int cache_element_bytes(const Table& table) {
  return size_of(table.torchrec.cache_data_type.value_or(table.data_type));
}

}  // namespace rowstow::internal
