#pragma once

// The ledger of a pruned table's row block as a file: `scores`, `utilities` and `map`, by position.

#include "checkpoint/checkpointer.hpp"
#include "checkpoint/shard_file.hpp"
#include "checkpoint/together.hpp"

namespace rowstow::runtime {

Tensors ledger_tensors(const SavedPruning& pruning);

void save_ledger(SettledRank rank, int shard, Together& together,
                 const std::filesystem::path& folder, const SavedPruning& pruning,
                 SavedShard& saved);

/// Reads and checks the shard's part of the saved ledgers; with `apply`, loads it.
void load_ledger(SettledRank rank, int shard, Together& together,
                 const std::filesystem::path& folder, const SavedPruning& pruning, bool apply);

}  // namespace rowstow::runtime
