#include "rowstow/runtime/internal/generation_lock.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>

#include "rowstow/runtime/internal/manifest.hpp"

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

}  // namespace rowstow::runtime
