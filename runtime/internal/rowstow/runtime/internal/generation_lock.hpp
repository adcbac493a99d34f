#pragma once

#include <filesystem>
#include <functional>
#include <optional>

#include "rowstow/runtime/internal/manifest.hpp"

namespace rowstow::runtime {

/// Keeps a save from removing a subfolder that a load is reading. It locks the subfolder's first
/// file, since NFS does not share locks on folders. Without that file, or on a file system without
/// locks, it does nothing.
class GenerationLock {
 public:
  enum Purpose { kRead, kRemove };

  /// Never waits.
  GenerationLock(const std::filesystem::path& generation, Purpose purpose);
  GenerationLock(const GenerationLock&) = delete;
  GenerationLock& operator=(const GenerationLock&) = delete;
  ~GenerationLock();

  /// Whether someone else holds it.
  bool refused() const { return refused_; }

 private:
  int descriptor_;
  bool refused_;
};

/// The manifest, with its subfolder locked. It calls `waiting` between its tries.
Manifest read_and_lock(const std::filesystem::path& folder, std::optional<GenerationLock>& lock,
                       const std::function<void()>& waiting);

}  // namespace rowstow::runtime
