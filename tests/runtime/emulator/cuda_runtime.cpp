#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <utility>

#include "libraries.hpp"
#include "scheduler.hpp"
#include "warp.cuh"

namespace emulator {

struct Context {};

struct Marker {
  /// The last record.
  std::shared_ptr<Signal> signal;
};

namespace {

using Access = Scheduler::Access;

constexpr std::size_t kPage = 4096;
/// Less than any runtime takes. Guarding the tests' many small buffers too would be slow.
constexpr std::size_t kSmallestGuarded = 128 << 10;
thread_local cudaError_t last_error = cudaSuccess;

/// One for each GPU.
Context contexts[64];
thread_local Context* bound_context = nullptr;
/// Without owning them, so that a range allocates nothing.
thread_local const char* open_ranges[16];
thread_local int open_range_count = 0;

/// Runs the call, unless it is the one that is to fail.
template <class Body>
cudaError_t query(Body body) {
  Access machine;
  if (machine->fails_now()) return last_error = cudaErrorUnknown;
  if constexpr (std::is_void_v<decltype(body(machine))>) {
    body(machine);
    return cudaSuccess;
  } else {
    const cudaError_t status = body(machine);
    return status == cudaSuccess ? status : last_error = status;
  }
}

/// A call that needs a context.
template <class Body>
cudaError_t call(Body body) {
  return query([&](Access& machine) {
    machine->observations.used_gpus.insert(current_device());
    return body(machine);
  });
}

std::size_t whole_pages(std::size_t bytes) { return (bytes + kPage - 1) / kPage * kPage; }

/// Full of NaNs and huge indices, so that reading what was never written shows.
void* allocate_garbage(std::size_t bytes) {
  return std::memset(std::aligned_alloc(kPage, whole_pages(bytes)), 0xFF, bytes);
}

std::size_t free_bytes(Access& machine) {
  auto free = static_cast<std::size_t>(machine->settings.hbm);
  for (const auto& [data, block] : machine->device_memory) free -= std::min(free, block.first);
  return free;
}

}  // namespace

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorUnknown ? "injected failure" : "emulated error";
}

int current_device() {
  return bound_context != nullptr ? static_cast<int>(bound_context - contexts) : 0;
}
void cuCtxGetCurrent(CUcontext* context) { *context = bound_context; }
void cuCtxSetCurrent(CUcontext context) { bound_context = context; }

void nvtxRangePushA(const char* name) { open_ranges[open_range_count++] = name; }
void nvtxRangePop() { --open_range_count; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = Access()->settings.driver_version;
  return cudaSuccess;
}
cudaError_t cudaGetDeviceCount(int* count) {
  return query([&](Access& machine) {
    if (machine->settings.driver_version < CUDART_VERSION) return cudaErrorInsufficientDriver;
    *count = machine->settings.gpus;
    return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
  });
}
cudaError_t cudaGetDevice(int* device) {
  return query([&](Access&) { *device = current_device(); });
}
cudaError_t cudaSetDevice(int device) {
  return query([&](Access& machine) {
    bound_context = &contexts[device];
    machine->observations.used_gpus.insert(device);
  });
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = Access()->settings.numa_node;
  return cudaSuccess;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return query([&](Access& machine) {
    const Settings& settings = machine->settings;
    const int few = 1 + static_cast<int>(settings.seed % 3);
    *properties = {"emulator", settings.multiprocessors > 0 ? settings.multiprocessors : few,
                   1,          1,
                   1,          settings.can_register};
    properties->uuid.bytes[0] = static_cast<char>(device);
  });
}
cudaError_t cudaDeviceCanAccessPeer(int* possible, int, int) {
  return call([&](Access&) { *possible = 1; });
}
cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned) {
  return call(
      [&](Access&) { return peer % 2 == 0 ? cudaSuccess : cudaErrorPeerAccessAlreadyEnabled; });
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  return call([&](Access& machine) {
    *free = free_bytes(machine);
    *total = machine->settings.hbm;
  });
}

cudaError_t cudaMalloc(void** data, std::size_t bytes) {
  return call([&](Access& machine) {
    if (bytes > free_bytes(machine)) return cudaErrorMemoryAllocation;
    *data = allocate_garbage(bytes);
    const bool guarded = machine->settings.guard_device_memory && bytes >= kSmallestGuarded;
    machine->device_memory[*data] = {whole_pages(bytes), guarded};
    if (guarded) mprotect(*data, whole_pages(bytes), PROT_NONE);
    return cudaSuccess;
  });
}
cudaError_t cudaHostAlloc(void** data, std::size_t bytes, unsigned) {
  return call([&](Access&) { *data = allocate_garbage(bytes); });
}
cudaError_t cudaHostRegister(void* data, std::size_t, unsigned) {
  return call([&](Access& machine) { machine->observations.registered.insert(data); });
}
cudaError_t cudaHostUnregister(void* data) {
  Access()->observations.registered.erase(data);
  return cudaSuccess;
}
cudaError_t cudaMallocManaged(void** data, std::size_t bytes, unsigned flags) {
  return cudaHostAlloc(data, bytes, flags);
}
cudaError_t cudaMemAdvise(const void*, std::size_t, cudaMemoryAdvise, cudaMemLocation) {
  return call([](Access&) {});
}

// Unlike the real ones these do not wait for the device, since a trainer's allocator need not.
cudaError_t cudaFree(void* data) {
  {
    const Access machine;
    if (const auto block = machine->device_memory.extract(data)) {
      if (block.mapped().second) mprotect(data, block.mapped().first, PROT_READ | PROT_WRITE);
    }
  }
  return cudaFreeHost(data);
}
cudaError_t cudaFreeHost(void* data) {
  std::free(data);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  return call([&](Access& machine) {
    machine->enqueue(stream, {.work = [=] { std::memcpy(to, from, bytes); }});
  });
}
cudaError_t cudaMemsetAsync(void* data, int value, std::size_t bytes, cudaStream_t stream) {
  return call([&](Access& machine) {
    machine->enqueue(stream, {.work = [=] { std::memset(data, value, bytes); }});
  });
}

void enqueue_kernel(dim3 blocks, cudaStream_t stream, std::function<void()> thread) {
  // As on a GPU, the status is left for cudaGetLastError.
  static_cast<void>(call([&](Access& machine) {
    if (blocks.x == 0 || blocks.y == 0 || blocks.y > 65535) return cudaErrorInvalidConfiguration;
    if (machine->settings.notes_ranges) {
      std::string path;
      for (int i = 0; i < open_range_count; ++i) path.append("/").append(open_ranges[i]);
      machine->observations.kernel_ranges.insert(path);
    }
    const char* name = open_ranges[open_range_count - 1];
    if (Tracer* tracer = machine->settings.tracer) tracer->launch(name, false, 0);
    machine->enqueue(stream, {nullptr, std::move(thread), kBlockThreads, blocks, nullptr, name});
    return cudaSuccess;
  }));
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return call([&](Access&) {
    *least = 0;
    *greatest = -5;
  });
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  return call([&](Access& machine) {
    *stream = machine->create_stream();
    (*stream)->asked_priority = priority;
  });
}
int priority_of(rowstow::Stream stream) {
  return static_cast<cudaStream_t>(stream)->asked_priority;
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const Access machine;
  stream->destroyed = true;
  return cudaSuccess;
}
void set_capturing(rowstow::Stream stream, bool capturing) {
  static_cast<cudaStream_t>(stream)->capturing = capturing;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return call([&](Access&) {
    const bool capturing = stream != nullptr && stream != kStreamPerThread && stream->capturing;
    *status = capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  });
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return call([&](Access& machine) { machine->enqueue(stream, {.awaited = event->signal}); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return call([&](Access&) { *event = new Marker; });
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const Access machine;
  delete event;
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return call([&](Access& machine) {
    event->signal = std::make_shared<Signal>();
    machine->enqueue(stream, {.fires = event->signal});
  });
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  return call([&](Access& machine) {
    return !event->signal || machine.poll(*event->signal) ? cudaSuccess : cudaErrorNotReady;
  });
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return call([&](Access& machine) {
    if (const std::shared_ptr<Signal> signal = event->signal) machine.await(*signal);
  });
}

}  // namespace emulator
