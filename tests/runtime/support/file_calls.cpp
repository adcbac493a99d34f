#include "file_calls.hpp"

#include <unistd.h>

#include <cerrno>
#include <csignal>

namespace rowstow::testing {

FileCalls file_calls;

namespace {

bool fails_now() {
  if (file_calls.fail_after < 0 || file_calls.fail_after-- != 0) return false;
  if (file_calls.kill) std::raise(SIGKILL);
  errno = ENOSPC;
  return true;
}

}  // namespace

extern "C" {

ssize_t __real_pread(int file, void* data, size_t bytes, off_t offset);
ssize_t __real_pwrite(int file, const void* data, size_t bytes, off_t offset);
int __real_fsync(int file);

ssize_t __wrap_pread(int file, void* data, size_t bytes, off_t offset) {
  if (file_calls.interrupt_after >= 0 && file_calls.interrupt_after-- == 0)
    file_calls.interruption();
  file_calls.bytes_read += static_cast<std::int64_t>(bytes);
  return __real_pread(file, data, bytes, offset);
}
ssize_t __wrap_pwrite(int file, const void* data, size_t bytes, off_t offset) {
  return fails_now() ? -1 : __real_pwrite(file, data, bytes, offset);
}
int __wrap_fsync(int file) { return fails_now() ? -1 : __real_fsync(file); }
}

}  // namespace rowstow::testing
