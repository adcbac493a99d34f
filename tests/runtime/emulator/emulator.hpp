#pragma once

// Runs the `cuda` device's own source without a GPU. Streams are queues, drained in a seeded random
// order that respects only events, so a missing one gives a wrong result; under ThreadSanitizer it
// is a race. This says nothing of speed, weak memory ordering or the driver.

#include <cstdint>
#include <memory>
#include <set>
#include <string>

#include "cuda/found_gpus.hpp"
#include "rowstow/runtime/collectives.hpp"

namespace emulator {

/// Is told what runs, one call at a time.
class Tracer {
 public:
  virtual ~Tracer() = default;
  /// When it is enqueued, by its innermost NVTX range. `sorted_bits` is 0 unless it is CUB's sort.
  virtual void launch(const char* name, bool by_cub, int sorted_bits) = 0;
  virtual void begin_kernel(const char* name) = 0;
  /// All lanes of the running warp have reached a shuffle, or with `finished` their end.
  virtual void converge(bool finished) = 0;
  virtual void end_kernel() = 0;
};

/// In its warp, of the thread that is running.
int running_lane();

struct Settings {
  std::uint64_t seed = 0;
  rowstow::Bytes hbm = 16 * rowstow::kGiB;
  /// Device memory allocated from now on faults if the host touches it.
  bool guard_device_memory = false;
  /// If not negative, the CUDA call after this many fails. Calls that only free are not counted.
  std::int64_t fail_after = -1;
  /// The newest CUDA that the driver supports; 0 is no driver.
  int driver_version = 13000;
  int gpus = 64;
  int numa_node = -1;
  bool can_register = true;
  /// Notes the NVTX ranges around each kernel.
  bool notes_ranges = false;
  /// If 0, the seed chooses 1 to 3, so that small grids loop.
  int multiprocessors = 0;
  Tracer* tracer = nullptr;
};

/// Since `configure`.
struct Observations {
  /// The GPUs on which a call made or needed a context.
  std::set<int> used_gpus;
  /// Of cudaHostRegister, less what was unregistered.
  std::set<void*> registered;
  /// For each kernel, the ranges around its launch, as in "/outer/inner".
  std::set<std::string> kernel_ranges;
};

void configure(const Settings& settings);
/// Whether the failure that `fail_after` asked for has happened.
bool has_failed();
Observations observations();
bool checks_races();

/// This thread's GPU: 0 until one is chosen.
int current_device();
/// Marks a stream as being captured into a graph, or not.
void set_capturing(rowstow::Stream stream, bool capturing);

/// The value of `cudaStreamPerThread`, which is another stream in each thread.
inline const rowstow::Stream kStreamPerThread = reinterpret_cast<rowstow::Stream>(2);
/// What the stream was created with: 0 is the default, and lower numbers come first.
int priority_of(rowstow::Stream stream);

}  // namespace emulator

namespace rowstow::emulated {

runtime::FoundGpus find_gpus();
std::shared_ptr<Device> make_device(int index);
std::string make_nccl_id();
std::shared_ptr<Collectives> make_nccl(const std::string& id, int rank, int world_size,
                                       Device& device, Timeout timeout);
std::shared_ptr<Collectives> make_nccl(Collectives& bootstrap, Device& device);
std::shared_ptr<Collectives> adopt_nccl(void* communicator, Timeout timeout);

}  // namespace rowstow::emulated
