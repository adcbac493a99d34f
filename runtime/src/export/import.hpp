#pragma once

#include "checkpoint/checkpointer.hpp"

namespace rowstow::runtime {

/// As `load_checkpoint`, but takes only weights, from a safetensors file.
CheckpointInfo import_weights(SettledRank rank, const std::filesystem::path& file,
                              const LoadOptions& options);

}  // namespace rowstow::runtime
