#include "checkpoint/ledger_file.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "map_check.hpp"

namespace rowstow::runtime {
namespace {

/// `first` counts within the shard, and `skipped` within the block.
void write_entries(SettledRank rank, int shard, std::int64_t first, std::int64_t count,
                   const Block& bytes, std::int64_t skipped, bool has_scores) {
  for (std::int64_t done = 0; done < count; done += StagedLedger::kCapacity) {
    const StagedLedger staged =
        rank.rows.stage_ledger(std::min(count - done, StagedLedger::kCapacity));
    const auto copy = [&](auto* to, const void* from) {
      std::memcpy(to, static_cast<decltype(to)>(const_cast<void*>(from)) + skipped + done,
                  staged.count * sizeof *to);
    };
    std::fill_n(staged.scores, staged.count, 0);
    if (has_scores) copy(staged.scores, bytes[0]);
    copy(staged.utilities, bytes[1]);
    copy(staged.map, bytes[2]);
    rank.rows.write_ledger(shard, first + done, staged);
  }
}

}  // namespace

Tensors ledger_tensors(const SavedPruning& pruning) {
  return {
      {{"scores", "I64", pruning.has_scores ? 8 : 0}, {"utilities", "U32", 4}, {"map", "U8", 1}}};
}

void save_ledger(SettledRank rank, int shard, Together& together,
                 const std::filesystem::path& folder, const SavedPruning& pruning,
                 SavedShard& saved) {
  saved.rows_per_block = StagedLedger::kCapacity;
  ShardWriter writer(folder, ledger_tensors(pruning), saved);
  for (std::int64_t block = 0; block < writer.shape().blocks(); ++block) {
    const StagedLedger staged = rank.rows.read_ledger(shard, writer.shape().first_row(block));
    writer.write(block, {staged.scores, staged.utilities, staged.map});
    together.beat();
  }
  writer.finish();
}

void load_ledger(SettledRank rank, int shard, Together& together,
                 const std::filesystem::path& folder, const SavedPruning& pruning, bool apply) {
  const ops::Ledger& ledger = rank.ledgers[shard];
  MapCheck check(ledger);
  for (const SavedShard& saved : pruning.ledgers) {
    // Within the file.
    const std::int64_t start = ledger.first_position - saved.offset.rows;
    std::int64_t first = std::max<std::int64_t>(start, 0);
    const std::int64_t end = std::min(start + ledger.positions, saved.size.rows);
    if (first >= end) continue;
    ShardReader reader(folder, ledger_tensors(pruning), saved);
    while (first < end) {
      const std::int64_t skipped = first % saved.rows_per_block;
      const std::int64_t count = std::min(saved.rows_per_block - skipped, end - first);
      const Block bytes = reader.read(first / saved.rows_per_block);
      if (!check.accepts(static_cast<const std::uint8_t*>(bytes[2]) + skipped, count)) {
        throw InputError(fmt::format("{}: the map does not give each row to exactly one id",
                                     (folder / saved.file).string()),
                         "restore the checkpoint from a copy");
      }
      if (apply)
        write_entries(rank, shard, first - start, count, bytes, skipped, pruning.has_scores);
      first += count;
      together.beat();
    }
  }
}

}  // namespace rowstow::runtime
