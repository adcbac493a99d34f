#pragma once

#include "rowstow/driver/batch_source.hpp"
#include "rowstow/runtime/checkpoint.hpp"

namespace rowstow::driver {

/// What a checkpoint keeps of a run's source of ids: a few metadata entries and, since it can be
/// large, the draw memory in a file beside the weights.
struct Bookmark {
  SourcePlace place;
  /// Which parts of `place` it has. The first checkpoints have no head checksum and no draws.
  bool has_position = false, has_head_checksum = false, has_draws = false;
  std::optional<std::uint64_t> fingerprint;
  /// Absent if the draws cannot go on without a memory that was not kept.
  std::optional<std::string> draw_memory;
};

/// `place` is the source's present one if `is_present`, and else an earlier one.
Bookmark make_bookmark(const BatchSource& source, const SourcePlace& place, bool is_present);

/// Replaces the entries of any earlier bookmark, and keeps the others.
Metadata with_bookmark(Metadata metadata, const Bookmark& bookmark);
/// After a save with that metadata.
void save_draw_memory(const std::filesystem::path& folder, const Metadata& metadata,
                      const Bookmark& bookmark);

Bookmark read_bookmark(const std::filesystem::path& folder, const Metadata& metadata);

}  // namespace rowstow::driver
