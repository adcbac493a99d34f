#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

namespace rowstow::testing {

/// The linker sends the runtime's pread, pwrite and fsync through here.
struct FileCalls {
  std::atomic<std::int64_t> bytes_read = 0;
  /// If not negative, the write or sync after this many meets a full disk, or kills the process.
  std::atomic<int> fail_after = -1;
  bool kill = false;
  /// If not negative, `interruption` runs before the read after this many.
  std::atomic<int> interrupt_after = -1;
  std::function<void()> interruption;
};
extern FileCalls file_calls;

}  // namespace rowstow::testing
