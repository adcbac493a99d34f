#pragma once

// What a save is refused for. Rank 0 asks for all.

#include "checkpoint/checkpointer.hpp"
#include "rowstow/runtime/internal/manifest.hpp"

namespace rowstow::runtime {

/// Throws InputError if the folder holds something that this save may not replace.
void check_replaceable(const std::filesystem::path& folder, const SaveHistory& history,
                       const SaveOptions& options);

/// Throws EnvironmentError unless the files of this manifest will fit beside the present ones.
void check_room(const std::filesystem::path& folder, const Manifest& manifest,
                const SaveOptions& options);

}  // namespace rowstow::runtime
