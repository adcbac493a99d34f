#include "checkpoint/remap_file.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "id_map/remap_check.hpp"

namespace rowstow::runtime {
namespace {

/// `first` counts within the shard, and `skipped` within the block.
void write_entries(SettledRank rank, int shard, std::int64_t first, std::int64_t count,
                   const Block& bytes, std::int64_t skipped, bool has_scores) {
  for (std::int64_t done = 0; done < count; done += StagedRemap::kCapacity) {
    const StagedRemap staged =
        rank.rows.stage_remap(std::min(count - done, StagedRemap::kCapacity));
    const auto copy = [&](auto* to, const void* from) {
      std::memcpy(to, static_cast<decltype(to)>(const_cast<void*>(from)) + skipped + done,
                  staged.count * sizeof *to);
    };
    std::fill_n(staged.scores, staged.count, 0);
    if (has_scores) copy(staged.scores, bytes[0]);
    copy(staged.utilities, bytes[1]);
    copy(staged.map, bytes[2]);
    rank.rows.write_remap(shard, first + done, staged);
  }
}

}  // namespace

Tensors remap_tensors(const SavedPruning& pruning) {
  return {
      {{"scores", "I64", pruning.has_scores ? 8 : 0}, {"utilities", "U32", 4}, {"map", "U8", 1}}};
}

void save_remap(SettledRank rank, int shard, CollectiveSection& section,
                const std::filesystem::path& folder, const SavedPruning& pruning,
                SavedShard& saved) {
  saved.rows_per_block = StagedRemap::kCapacity;
  ShardWriter writer(folder, remap_tensors(pruning), saved);
  for (std::int64_t block = 0; block < writer.shape().blocks(); ++block) {
    const StagedRemap staged = rank.rows.read_remap(shard, writer.shape().first_row(block));
    writer.write(block, {staged.scores, staged.utilities, staged.map});
    section.heartbeat();
  }
  writer.finish();
}

void load_remap(SettledRank rank, int shard, CollectiveSection& section,
                const std::filesystem::path& folder, const SavedPruning& pruning, bool apply) {
  const ops::RemapTable& remap = rank.remaps[shard];
  RemapCheck check(remap);
  for (const SavedShard& saved : pruning.remaps) {
    // Within the file.
    const std::int64_t start = remap.first_position - saved.offset.rows;
    std::int64_t first = std::max<std::int64_t>(start, 0);
    const std::int64_t end = std::min(start + remap.positions, saved.size.rows);
    if (first >= end) continue;
    ShardReader reader(folder, remap_tensors(pruning), saved);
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
      section.heartbeat();
    }
  }
}

}  // namespace rowstow::runtime
