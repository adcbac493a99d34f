#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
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
  /// Those of the steps that an overflow under loss scaling left without an update.
  std::int64_t skipped_steps = 0;
  /// Absent if the checkpoint does not hold it.
  std::optional<std::uint64_t> seed;
};

struct SaveOptions {
  /// Also replaces a checkpoint that this runtime neither wrote nor loaded whole.
  bool overwrite = false;
  /// For `check_save`: a later save will replace the first, so the disk needs room for two.
  bool repeated = false;
};

struct LoadOptions {
  /// The qualified names of the tables to load; all of the spec's if empty.
  std::vector<std::string> tables;
  /// Leaves the optimizer state, the step and the seed as they are, so the optimizer may differ.
  bool weights_only = false;
  /// Goes on under the runtime's own seed instead of the checkpoint's.
  bool keep_seed = false;
  /// For a safetensors file: the tensor of each table whose name does not settle that.
  std::map<std::string, std::string> tensors;
};

/// Reads the manifest alone. Throws InputError.
CheckpointInfo read_checkpoint_info(const std::filesystem::path& folder);

}  // namespace rowstow
