#include "rowstow/runtime/internal/generation_lock.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>

namespace rowstow::runtime {

GenerationLock::GenerationLock(const std::filesystem::path& generation, Purpose purpose)
    // NFS grants an exclusive lock only to a writer.
    : descriptor_(::open((generation / shard_file_name(0, 0, 0)).c_str(),
                         (purpose == kRead ? O_RDONLY : O_RDWR) | O_NONBLOCK | O_CLOEXEC)),
      refused_(descriptor_ >= 0 &&
               ::flock(descriptor_, (purpose == kRead ? LOCK_SH : LOCK_EX) | LOCK_NB) != 0 &&
               errno == EWOULDBLOCK) {}

GenerationLock::~GenerationLock() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

// A save removes only what the manifest has ceased to name, so a subfolder that is still named once
// it is locked is whole.
Manifest read_and_lock(const std::filesystem::path& folder, std::optional<GenerationLock>& lock,
                       const std::function<void()>& waiting) {
  for (std::string locked;; waiting()) {
    Manifest manifest = read_manifest(folder);
    if (manifest.generation == locked) return manifest;
    locked = manifest.generation;
    lock.emplace(folder / locked, GenerationLock::kRead);
  }
}

}  // namespace rowstow::runtime
