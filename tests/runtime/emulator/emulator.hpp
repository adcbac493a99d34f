#pragma once

// Runs the `cuda` device's own source without a GPU. Streams are queues, drained in a seeded random
// order that respects only events, so a missing one gives a wrong result; under ThreadSanitizer it
// is a race. This says nothing of speed, weak memory ordering or the driver.

#include <cstdint>
#include <memory>

#include "rowstow/runtime/collectives.hpp"

namespace emulator {

struct Settings {
  std::uint64_t seed = 0;
  rowstow::Bytes hbm = 16 * rowstow::kGiB;
  /// Device memory allocated from now on faults if the host touches it.
  bool guard_device_memory = false;
  /// If not negative, the CUDA call after this many fails. Calls that only free are not counted.
  std::int64_t fail_after = -1;
};

void configure(const Settings& settings);
/// Whether the failure that `fail_after` asked for has happened.
bool has_failed();
bool checks_races();

/// The value of `cudaStreamPerThread`, which is another stream in each thread.
inline const rowstow::Stream kStreamPerThread = reinterpret_cast<rowstow::Stream>(2);
/// What the stream was created with: 0 is the default, and lower numbers come first.
int priority_of(rowstow::Stream stream);

}  // namespace emulator

namespace rowstow::emulated {

std::shared_ptr<Device> make_device(int index);
std::shared_ptr<Collectives> make_nccl(Collectives& bootstrap, Device& device);
std::shared_ptr<Collectives> adopt_nccl(void* communicator, Timeout timeout);

}  // namespace rowstow::emulated
