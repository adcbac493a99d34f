#pragma once

#include "checkpoint/checkpointer.hpp"
#include "rowstow/runtime/export.hpp"

namespace rowstow::runtime {

/// Whose a shard's rows were at an export. Only a row block's first column part has any.
struct RowOwners {
  /// Of a pruned shard, by position.
  std::vector<std::uint8_t> map;
  /// Of a hashed shard, by row.
  std::vector<std::int64_t> keys;
  std::vector<bool> owned;

  bool operator==(const RowOwners&) const = default;
};

/// What the next delta is taken against. It is empty until the first export.
struct ExportBase {
  std::string id;
  std::optional<ExportType> data_type;
  /// A bit for each row, in device memory, and where each local shard's start.
  Buffer marks;
  std::vector<std::uint32_t*> shard_marks;
  /// By local shard.
  std::vector<RowOwners> owners;
};

/// All ranks call it together, and if one fails all throw its error and keep their `base`. Without
/// `options` it writes a delta. Afterwards the shards must be given `base.shard_marks`.
ExportInfo export_rank(SettledRank rank, ExportBase& base, const std::filesystem::path& file,
                       std::int64_t step, const std::optional<ExportOptions>& options);

}  // namespace rowstow::runtime
