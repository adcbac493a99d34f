#pragma once

#include "row_io.hpp"
#include "rowstow/runtime/checkpoint.hpp"

namespace rowstow::runtime {

/// One rank's tables, with the pipeline settled.
struct SettledRank {
  Context& context;
  const Shards& shards;
  const Ledgers& ledgers;
  RowIo& rows;
};

/// A load failed after it had begun to replace weights.
class PartialLoad : public EnvironmentError {
 public:
  using EnvironmentError::EnvironmentError;
};

/// Throws if a save could not start there. Leaves nothing behind.
void check_save_folder(const std::filesystem::path& folder);

// All ranks call these together, and if one fails all throw its error.

void save_checkpoint(SettledRank rank, const std::filesystem::path& folder, std::int64_t step,
                     const Metadata& metadata);
CheckpointInfo load_checkpoint(SettledRank rank, const std::filesystem::path& folder,
                               const LoadOptions& options);

}  // namespace rowstow::runtime
