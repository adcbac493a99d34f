#pragma once

#include <functional>

#include "checkpoint/checkpointer.hpp"
#include "exchange/rank_agreement.hpp"
#include "rowstow/runtime/internal/shard_file.hpp"

namespace rowstow::runtime {

/// The shard's owners, or with `waits` its candidates.
void save_keys(SettledRank rank, int shard, CollectiveSection& section,
               const std::filesystem::path& folder, bool waits, SavedShard& saved);

/// Where neighbouring rows of a saved table go in a shard; -1 for those that it does not take.
struct MovedRows {
  std::int64_t first = 0;
  std::vector<std::int64_t> rows;
};

/// Reads and checks the keys that fall to the shard, a window at a time; with `apply`, loads them.
/// They keep their rows unless the capacity or the buckets differ. `take_rows` is to do likewise
/// with each window's weights.
void load_keys(SettledRank rank, int shard, CollectiveSection& section,
               const std::filesystem::path& folder, const SavedTable& saved, bool apply,
               const std::function<void(const MovedRows&)>& take_rows);

}  // namespace rowstow::runtime
