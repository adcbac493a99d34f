#include <fmt/format.h>

#include <algorithm>

#include "cuda/gpu.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow::ROWSTOW_GPU {
namespace {

cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream); }
cudaEvent_t native_event(Event event) { return static_cast<cudaEvent_t>(event); }

/// For destructors, which cannot report: keeps the failure from being blamed on a later launch.
void forget(cudaError_t status) {
  if (status != cudaSuccess) static_cast<void>(cudaGetLastError());
}

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int index) : index_(index) {
    check(cudaSetDevice(index), "cudaSetDevice");
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
    name_ = properties.name;
    multiprocessors_ = properties.multiProcessorCount;
    if (properties.unifiedAddressing == 0 || properties.canMapHostMemory == 0) {
      throw EnvironmentError(fmt::format("GPU {} ({}) cannot address host memory", index, name_));
    }
  }

  std::string backend() const override { return "cuda"; }
  std::string description() const override { return name_; }
  bool is_host() const override { return false; }
  void activate() override { check(cudaSetDevice(index_), "cudaSetDevice"); }

  void* allocate(Bytes bytes, MemoryKind kind) override {
    activate();
    void* data = nullptr;
    if (kind == MemoryKind::kDevice) {
      const cudaError_t status = cudaMalloc(&data, bytes);
      if (status == cudaErrorMemoryAllocation) fail_for_hbm(bytes);
      check(status, "cudaMalloc");
      return data;
    }
    if (bytes > 16 * kMiB && bytes > available_host_memory()) fail_for_host_memory(bytes);
    const cudaError_t status =
        kind == MemoryKind::kPinned
            ? cudaHostAlloc(&data, bytes, cudaHostAllocMapped | cudaHostAllocPortable)
            : cudaMallocManaged(&data, bytes, cudaMemAttachGlobal);
    if (status == cudaErrorMemoryAllocation) fail_for_host_memory(bytes);
    check(status, kind == MemoryKind::kPinned ? "cudaHostAlloc" : "cudaMallocManaged");
    if (kind == MemoryKind::kManaged) {
      const cudaError_t advised = keep_on_host(data, bytes);
      if (advised != cudaSuccess) deallocate(data, bytes, kind);
      check(advised, "cudaMemAdvise");
    }
    return data;
  }
  void deallocate(void* data, Bytes, MemoryKind kind) noexcept override {
    forget(kind == MemoryKind::kPinned ? cudaFreeHost(data) : cudaFree(data));
  }

  Stream create_stream(StreamPriority priority) override {
    activate();
    int least = 0;
    int greatest = 0;
    check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "cudaDeviceGetStreamPriorityRange");
    // A greater priority is a lower number.
    const int numbers[] = {least, std::max(least - 1, greatest), greatest};
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking,
                                       numbers[static_cast<int>(priority)]),
          "cudaStreamCreateWithPriority");
    return stream;
  }
  void destroy_stream(Stream stream) noexcept override {
    forget(cudaStreamDestroy(native(stream)));
  }
  Event create_event(const char*) override {
    activate();
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreateWithFlags");
    return event;
  }
  void destroy_event(Event event) noexcept override {
    forget(cudaEventDestroy(native_event(event)));
  }
  void record(Event event, Stream stream) override {
    check(cudaEventRecord(native_event(event), native(stream)), "cudaEventRecord");
  }
  void wait(Stream stream, Event event) override {
    check(cudaStreamWaitEvent(native(stream), native_event(event), 0), "cudaStreamWaitEvent");
  }
  bool is_complete(Event event) override {
    const cudaError_t status = cudaEventQuery(native_event(event));
    if (status != cudaErrorNotReady) check(status, "cudaEventQuery");
    forget(status);
    return status == cudaSuccess;
  }
  void synchronize(Event event) override {
    check(cudaEventSynchronize(native_event(event)), "cudaEventSynchronize");
  }

  void reach(Device& other) override {
    const auto* peer = dynamic_cast<const CudaDevice*>(&other);
    if (peer == nullptr) throw InputError("ranks in one process need devices of one kind");
    if (peer->index_ == index_) return;
    int possible = 0;
    check(cudaDeviceCanAccessPeer(&possible, index_, peer->index_), "cudaDeviceCanAccessPeer");
    // Without access, the driver stages copies in host memory.
    if (possible == 0) return;
    const cudaError_t status = cudaDeviceEnablePeerAccess(peer->index_, 0);
    if (status != cudaErrorPeerAccessAlreadyEnabled) check(status, "cudaDeviceEnablePeerAccess");
    forget(status);
  }
  void copy_async(void* to, const void* from, Bytes bytes, Stream stream) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, native(stream)), "cudaMemcpyAsync");
  }
  void zero_async(void* data, Bytes bytes, Stream stream) override {
    check(cudaMemsetAsync(data, 0, bytes, native(stream)), "cudaMemsetAsync");
  }
  void launch_async(const ops::Operation& operation, Stream stream) override {
    launch(operation, {native(stream), multiprocessors_});
  }

 private:
  /// Maps the pages into the GPU where they are, so that touching one does not migrate it.
  cudaError_t keep_on_host(void* data, Bytes bytes) const {
#if CUDART_VERSION >= 13000
    const cudaMemLocation host{cudaMemLocationTypeHost, 0};
    const cudaMemLocation device{cudaMemLocationTypeDevice, index_};
#else
    const int host = cudaCpuDeviceId;
    const int device = index_;
#endif
    const cudaError_t status = cudaMemAdvise(data, bytes, cudaMemAdviseSetPreferredLocation, host);
    return status != cudaSuccess ? status
                                 : cudaMemAdvise(data, bytes, cudaMemAdviseSetAccessedBy, device);
  }

  [[noreturn]] void fail_for_hbm(Bytes bytes) const {
    forget(cudaErrorMemoryAllocation);
    std::size_t free = 0;
    std::size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
    throw EnvironmentError(
        fmt::format("too little memory on GPU {}: {} are needed, and {} of {} are free", index_,
                    format_bytes(bytes), format_bytes(static_cast<Bytes>(free)),
                    format_bytes(static_cast<Bytes>(total))),
        "plan again with this device's topology.hbm, or with a larger reserved_hbm");
  }

  [[noreturn]] static void fail_for_host_memory(Bytes bytes) {
    forget(cudaErrorMemoryAllocation);
    throw EnvironmentError(fmt::format("too little host memory: {} are needed, and {} are free",
                                       format_bytes(bytes), format_bytes(available_host_memory())),
                           "plan again with this host's topology.ddr_per_host");
  }

  int index_;
  int multiprocessors_ = 1;
  std::string name_;
};

}  // namespace

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  forget(status);
  throw EnvironmentError(fmt::format("{} failed: {}", call, cudaGetErrorString(status)));
}

int device_count() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  forget(status);
  return status == cudaSuccess ? count : 0;
}

std::shared_ptr<Device> make_device(int index) {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  forget(status);
  if (status != cudaSuccess) {
    throw EnvironmentError(fmt::format("no GPU can be used: {}", cudaGetErrorString(status)),
                           "install a driver for this CUDA version, or use the cpu backend");
  }
  if (index < 0 || index >= count) {
    throw EnvironmentError(fmt::format("there is no GPU {}: this process sees {}", index, count));
  }
  return std::make_shared<CudaDevice>(index);
}

}  // namespace rowstow::ROWSTOW_GPU
