#pragma once

#include "checkpoint/checkpointer.hpp"
#include "exchange/rank_agreement.hpp"
#include "rowstow/runtime/internal/shard_file.hpp"

namespace rowstow::runtime {

void save_remap(SettledRank rank, int shard, CollectiveSection& section,
                const std::filesystem::path& folder, const SavedPruning& pruning,
                SavedShard& saved);

/// Reads and checks the shard's part of the saved remap tables; with `apply`, loads it.
void load_remap(SettledRank rank, int shard, CollectiveSection& section,
                const std::filesystem::path& folder, const SavedPruning& pruning, bool apply);

}  // namespace rowstow::runtime
