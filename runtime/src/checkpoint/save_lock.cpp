#include "checkpoint/save_lock.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <thread>

namespace rowstow::runtime {

SaveLock::SaveLock(const std::filesystem::path& folder, const std::function<void()>& waiting)
    : path_(folder / "rowstow-save.lock") {
  while (!try_lock()) {
    waiting();
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

bool SaveLock::try_lock() {
  descriptor_ = ::open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor_ < 0) {
    throw std::filesystem::filesystem_error("cannot lock", path_, {errno, std::generic_category()});
  }
  const bool taken = ::flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  // The last holder may have removed the file between our opening and our locking it.
  struct stat ours {};
  struct stat named {};
  if (!taken && ::fstat(descriptor_, &ours) == 0 && ::stat(path_.c_str(), &named) == 0 &&
      ours.st_ino == named.st_ino) {
    return true;
  }
  ::close(descriptor_);
  return false;
}

SaveLock::~SaveLock() {
  ::unlink(path_.c_str());
  ::close(descriptor_);
}

}  // namespace rowstow::runtime
