#pragma once

#include <array>
#include <functional>

#include "id_map/remap_tables.hpp"

namespace rowstow::runtime {

/// Exports the scores of this rank's rows, a block each step and round and round. An entry is
/// reused only once the trainer has taken it, and a full ring only pauses the export, so nothing
/// ever waits for a copy.
class ScoreExport {
 public:
  /// `exported` are shards that keep scores.
  ScoreExport(Context& context, const Shards& shards, const RemapTables& remaps,
              std::vector<int> exported);

  /// If an entry is free, lists the next block on the stream that keeps the scores, and copies it
  /// out on another.
  void offer(std::int64_t step, Stream remap_stream);
  /// Shows the blocks that have arrived, in order. If `visit` throws, its block is kept.
  void take(const std::function<void(const ScoreBlock&)>& visit);

  Stream stream() const { return stream_; }

 private:
  struct Entry {
    RowScore *on_device = nullptr, *on_host = nullptr;
    OwnedEvent copied;
    ScoreBlock block;
  };

  Context& context_;
  const Shards& shards_;
  const RemapTables& remaps_;
  std::vector<int> exported_;
  OwnedStream stream_;
  OwnedEvent listed_;
  std::array<Entry, kScoreRingEntries> entries_;
  std::size_t offered_ = 0, taken_ = 0;
  /// Where the next block starts: an index into `exported_`, and a bucket of that shard.
  std::size_t next_shard_ = 0;
  std::int64_t next_bucket_ = 0;
};

}  // namespace rowstow::runtime
