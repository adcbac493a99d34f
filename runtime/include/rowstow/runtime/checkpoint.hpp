#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace rowstow {

/// The trainer's own notes in a checkpoint, as UTF-8. Rank 0's are kept.
using Metadata = std::map<std::string, std::string>;

struct CheckpointInfo {
  std::int64_t step = 0;
  Metadata metadata;
  /// Qualified names.
  std::vector<std::string> tables;
};

struct LoadOptions {
  /// The qualified names of the tables to load; all of the spec's if empty.
  std::vector<std::string> tables;
  /// Leaves the optimizer state and the step as they are, so the optimizer may differ.
  bool weights_only = false;
};

/// Reads the manifest alone. Throws InputError.
CheckpointInfo read_checkpoint_info(const std::filesystem::path& folder);

}  // namespace rowstow
