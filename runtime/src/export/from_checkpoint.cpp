#include <fmt/format.h>

#include <algorithm>
#include <memory>

#include "export/stored_table.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/runtime/internal/generation_lock.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow {
namespace runtime {
namespace {

namespace fs = std::filesystem;
using std::int64_t;

/// Finds a row's bytes, given its block and its index there.
using PickRow = const void* (*)(const Block&, int64_t index, const Tensors&);

const void* pick_last_tensor(const Block& block, int64_t index, const Tensors& tensors) {
  return static_cast<const std::byte*>(block[2]) + index * tensors[2].row_bytes;
}

const void* pick_owner(const Block& block, int64_t index, const Tensors&) {
  const bool owned = static_cast<const std::uint32_t*>(block[2])[index] != 0;
  return owned ? static_cast<const int64_t*>(block[0]) + index : nullptr;
}

/// The files of one checkpoint.
struct SavedFiles {
  Piece piece(const SavedShard& shard, const Tensors& tensors, PickRow pick) {
    paths.push_back(folder / shard.file);
    // Now, so that a missing or truncated file is refused before the long work.
    const ShardReader checked(folder, tensors, shard);
    const auto open = [this, &shard, tensors, pick]() -> PieceReader {
      return [reader = std::make_shared<ShardReader>(folder, tensors, shard), tensors, pick,
              rows = shard.rows_per_block, first = -shard.rows_per_block,
              block = Block{}](int64_t row) mutable {
        if (row >= first + rows) {
          block = reader->read(row / rows);
          first = row / rows * rows;
        }
        return pick(block, row - first, tensors);
      };
    };
    return {shard.offset, shard.size, open};
  }

  StoredTable table(const SavedTable& saved) {
    StoredTable table{saved.name, saved.size, saved.data_type, saved.row_order};
    for (const SavedShard& shard : saved.shards) {
      table.weights.push_back(piece(shard, row_tensors(saved, shard), pick_last_tensor));
    }
    if (saved.hashing) {
      table.hashed = true;
      for (const SavedShard& shard : saved.hashing->keys) {
        table.keys.push_back(piece(shard, kKeyTensors, pick_owner));
      }
    }
    if (saved.pruning) {
      table.pruning = {.physical_rows = saved.size.rows, .bucket_rows = saved.pruning->bucket_rows};
      table.ids = saved.pruning->ids;
      for (const SavedShard& shard : saved.pruning->remaps) {
        table.map.push_back(piece(shard, remap_tensors(*saved.pruning), pick_last_tensor));
      }
    }
    return table;
  }

  fs::path folder;
  std::vector<fs::path> paths;
};

}  // namespace
}  // namespace runtime

ExportInfo export_checkpoint(const std::filesystem::path& checkpoint,
                             const std::filesystem::path& file,
                             const CheckpointExportOptions& options) {
  using namespace runtime;
  if (options.buffer_bytes < 1) throw InputError("buffer_bytes must be at least 1");
  const Tick tick = tick_of(options.progress);
  std::optional<GenerationLock> lock;
  const Manifest manifest = read_and_lock(checkpoint, lock, [&] { tick(0); });
  const std::vector<std::string> names = info_of(manifest).tables;
  for (const std::string& name : options.tables) {
    if (std::ranges::count(names, name) > 0) continue;
    throw InputError(
        fmt::format("{}: table {} is not in the checkpoint", checkpoint.string(), name),
        internal::suggestion(name, names));
  }

  SavedFiles files{checkpoint / manifest.generation, {checkpoint / kManifestName}};
  std::vector<StoredTable> tables;
  for (const SavedTable& saved : manifest.tables) {
    if (options.tables.empty() || std::ranges::count(options.tables, saved.name) > 0) {
      tables.push_back(files.table(saved));
    }
  }
  return join_tables(tables, Draft(file, files.paths),
                     {checkpoint.string(),
                      options.data_type,
                      options.buffer_bytes,
                      {.step = manifest.step},
                      tick});
}

}  // namespace rowstow
