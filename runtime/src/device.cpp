#include "rowstow/runtime/device.hpp"

#include <algorithm>
#include <fstream>
#include <limits>

#include "cpu/cpu_device.hpp"
#include "cuda/found_gpus.hpp"
#include "rowstow/runtime/internal/handles.hpp"

namespace rowstow {
namespace {

/// The number after `key` in a file of such pairs, or the file's first number if `key` is empty.
Bytes number_in(const char* path, const std::string& key, Bytes otherwise) {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  Bytes number = 0;
  return file >> number ? number : otherwise;
}

}  // namespace

void Device::finish(Stream stream) {
  const runtime::OwnedEvent event = runtime::make_event(*this, "finish");
  record(event, stream);
  synchronize(event);
}

int cuda_device_count() { return runtime::find_gpus().count; }

std::shared_ptr<Device> make_default_device(int cpu_threads) {
  const runtime::FoundGpus gpus = runtime::find_gpus();
  return gpus.count > 0 ? make_cuda_device() : cpu::make_device(cpu_threads, gpus.why_none);
}

Bytes available_host_memory() {
  constexpr Bytes kUnknown = std::numeric_limits<Bytes>::max() / 2;
  const Bytes machine = number_in("/proc/meminfo", "MemAvailable:", kUnknown / kKiB) * kKiB;
  // In a container, page cache counts against the limit but is given up on demand.
  const Bytes container = number_in("/sys/fs/cgroup/memory.max", "", kUnknown) -
                          number_in("/sys/fs/cgroup/memory.stat", "anon", 0);
  return std::min(machine, container);
}

}  // namespace rowstow
