#pragma once

#include <vector>

#include "rowstow/runtime/internal/shard_file.hpp"

namespace rowstow::runtime {

inline constexpr FileHints kDraftHints{
    "the output's folder must be shared by all ranks",
    "the output's folder must be writable, and have room for the new file beside the old one"};

/// A hidden folder beside an export's file, in which that is written. It is removed at the end.
class Draft {
 public:
  /// Throws InputError if the file is one of the inputs, belongs to a checkpoint, or is not a
  /// regular file.
  Draft(const std::filesystem::path& file, const std::vector<std::filesystem::path>& inputs);
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft();

  const std::filesystem::path& folder() const { return folder_; }
  std::filesystem::path file() const { return folder_ / "export"; }
  /// Throws EnvironmentError unless the disk has this much room.
  void check_room(Bytes bytes) const;
  /// Puts the file, which has been synced, in its place.
  void commit() const;

 private:
  [[noreturn]] void fail(const std::string& cause) const;

  std::filesystem::path given_, target_, folder_;
};

}  // namespace rowstow::runtime
