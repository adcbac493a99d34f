#pragma once

#include <functional>
#include <set>

#include "rowstow/runtime/checkpoint.hpp"
#include "storage/row_io.hpp"

namespace rowstow::runtime {

/// The checkpoints that a runtime may replace: those that it wrote, or loaded without leaving
/// anything out. Each is known by its subfolder, whose name is random.
using SaveHistory = std::set<std::string>;

/// How far training has come.
struct Progress {
  std::int64_t step = 0, skipped_steps = 0;
};

/// One rank's tables, with the pipeline settled.
struct SettledRank {
  Context& context;
  const Shards& shards;
  const RemapTables& remaps;
  RowIo& rows;
  SaveHistory& history;
};

/// A load failed after it had begun to replace weights.
class PartialLoad : public EnvironmentError {
 public:
  using EnvironmentError::EnvironmentError;
};

/// Makes a load's two passes. A failure of the second throws PartialLoad.
void check_then_apply(const std::function<void(bool apply)>& pass);

// All ranks call these together, and if one fails all throw its error.

/// Throws what a save into the folder would be refused for.
void check_save(SettledRank rank, const std::filesystem::path& folder, const SaveOptions& options);
void save_checkpoint(SettledRank rank, const std::filesystem::path& folder, Progress progress,
                     const Metadata& metadata, const SaveOptions& options);
CheckpointInfo load_checkpoint(SettledRank rank, const std::filesystem::path& folder,
                               const LoadOptions& options);

}  // namespace rowstow::runtime
