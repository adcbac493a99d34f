#include <fmt/format.h>

#include <algorithm>

#include "cpu/host_pages.hpp"
#include "cuda/gpu.hpp"
#include "libraries.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow::ROWSTOW_GPU {
namespace {

cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream); }
cudaEvent_t native_event(Event event) { return static_cast<cudaEvent_t>(event); }

/// Pinned memory from this size on is mapped here and then registered. cudaHostAlloc would fault it
/// in on one thread and any NUMA node, under a lock of the driver.
constexpr Bytes kSmallestRegistered = 4 * kMiB;

// The caller's context is saved and not its device's number. A thread that has used no GPU has the
// number 0, and cudaSetDevice(0) would take memory there for a new context.
CUcontext current_context() noexcept {
  CUcontext context = nullptr;
  ROWSTOW_DRIVER(cuCtxGetCurrent)(&context);
  return context;
}

/// It fails only once the driver has shut down, which the next call reports.
void make_current(CUcontext context) noexcept { ROWSTOW_DRIVER(cuCtxSetCurrent)(context); }

/// Negative if it is not known.
int numa_node_of([[maybe_unused]] int index) {
  int node = -1;
#if CUDART_VERSION >= 12020
  forget(cudaDeviceGetAttribute(&node, cudaDevAttrHostNumaId, index));
#endif
  return node;
}

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int index) : index_(index), numa_node_(numa_node_of(index)) {
    CUcontext callers = current_context();
    activate();
    context_ = current_context();
    make_current(callers);

    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
    name_ = properties.name;
    for (const char byte : properties.uuid.bytes) {
      uuid_ += fmt::format("{:02x}", static_cast<unsigned char>(byte));
    }
    can_register_ =
        properties.hostRegisterSupported != 0 && properties.canUseHostPointerForRegisteredMem != 0;
    multiprocessors_ = properties.multiProcessorCount;
    if (properties.unifiedAddressing == 0 || properties.canMapHostMemory == 0) {
      throw EnvironmentError(fmt::format("GPU {} ({}) cannot address host memory", index, name_));
    }
  }

  std::string backend() const override { return "cuda"; }
  std::string description() const override { return name_; }
  bool is_host() const override { return false; }
  int index() const override { return index_; }
  std::string uuid() const override { return uuid_; }

  void activate() override { check(cudaSetDevice(index_), "cudaSetDevice"); }
  void* enter() noexcept override {
    CUcontext previous = current_context();
    if (previous != context_) make_current(context_);
    return previous;
  }
  void leave(void* previous) noexcept override {
    if (previous != context_) make_current(static_cast<CUcontext>(previous));
  }
  void begin_range(const char* name) noexcept override { nvtxRangePushA(name); }
  void end_range() noexcept override { nvtxRangePop(); }

  void check_caller(Stream stream) override {
    const DeviceScope scope(*this);
    const cudaError_t earlier = cudaGetLastError();
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    const cudaError_t status = cudaStreamIsCapturing(native(stream), &capture);
    if (capture != cudaStreamCaptureStatusNone || status == cudaErrorStreamCaptureImplicit) {
      forget(status);
      throw InputError("the runtime cannot be captured into a CUDA graph",
                       "call it outside the capture, and capture only the dense model");
    }
    check(status, "cudaStreamIsCapturing");
    if (earlier == cudaSuccess || earlier == cudaErrorNotReady) return;
    throw InputError(
        fmt::format("a CUDA call of this thread failed before the runtime was called: {}",
                    cudaGetErrorString(earlier)),
        "check the program's own calls and launches with cudaGetLastError");
  }

  void* allocate(Bytes bytes, MemoryKind kind) override {
    const DeviceScope scope(*this);
    if (is_registered(bytes, kind)) return map_and_register(bytes);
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
  void deallocate(void* data, Bytes bytes, MemoryKind kind) noexcept override {
    const DeviceScope scope(*this);
    if (is_registered(bytes, kind)) {
      forget(cudaHostUnregister(data));
      cpu::unmap_pages(data, bytes);
    } else {
      forget(kind == MemoryKind::kPinned ? cudaFreeHost(data) : cudaFree(data));
    }
  }

  Stream create_stream(StreamPriority priority) override {
    const DeviceScope scope(*this);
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
    const DeviceScope scope(*this);
    forget(cudaStreamDestroy(native(stream)));
  }
  Event create_event(const char*) override {
    const DeviceScope scope(*this);
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreateWithFlags");
    return event;
  }
  void destroy_event(Event event) noexcept override {
    const DeviceScope scope(*this);
    forget(cudaEventDestroy(native_event(event)));
  }
  void record(Event event, Stream stream) override {
    const DeviceScope scope(*this);
    check(cudaEventRecord(native_event(event), native(stream)), "cudaEventRecord");
  }
  void wait(Stream stream, Event event) override {
    const DeviceScope scope(*this);
    check(cudaStreamWaitEvent(native(stream), native_event(event), 0), "cudaStreamWaitEvent");
  }
  bool is_complete(Event event) override {
    const DeviceScope scope(*this);
    const cudaError_t status = cudaEventQuery(native_event(event));
    if (status != cudaErrorNotReady) check(status, "cudaEventQuery");
    forget(status);
    return status == cudaSuccess;
  }
  void synchronize(Event event) override {
    const DeviceScope scope(*this);
    check(cudaEventSynchronize(native_event(event)), "cudaEventSynchronize");
  }

  void reach(Device& other) override {
    const auto* peer = dynamic_cast<const CudaDevice*>(&other);
    if (peer == nullptr) throw InputError("ranks in one process need devices of one kind");
    if (peer->index_ == index_) return;
    const DeviceScope scope(*this);
    int possible = 0;
    check(cudaDeviceCanAccessPeer(&possible, index_, peer->index_), "cudaDeviceCanAccessPeer");
    // Without access, the driver stages copies in host memory.
    if (possible == 0) return;
    const cudaError_t status = cudaDeviceEnablePeerAccess(peer->index_, 0);
    if (status != cudaErrorPeerAccessAlreadyEnabled) check(status, "cudaDeviceEnablePeerAccess");
    forget(status);
  }
  void copy_async(void* to, const void* from, Bytes bytes, Stream stream) override {
    const DeviceScope scope(*this);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, native(stream)), "cudaMemcpyAsync");
  }
  void zero_async(void* data, Bytes bytes, Stream stream) override {
    const DeviceScope scope(*this);
    check(cudaMemsetAsync(data, 0, bytes, native(stream)), "cudaMemsetAsync");
  }
  void launch_async(const ops::Operation& operation, Stream stream) override {
    const DeviceScope scope(*this);
    launch(operation, {native(stream), multiprocessors_});
  }

 private:
  bool is_registered(Bytes bytes, MemoryKind kind) const {
    return kind == MemoryKind::kPinned && bytes >= kSmallestRegistered && can_register_;
  }

  void* map_and_register(Bytes bytes) const {
    const auto unmap = [bytes](void* data) { cpu::unmap_pages(data, bytes); };
    std::unique_ptr<void, decltype(unmap)> pages(cpu::map_pages(bytes), unmap);
    if (!pages) fail_for_host_memory(bytes);
    cpu::populate_pages(pages.get(), bytes, numa_node_);
    check(cudaHostRegister(pages.get(), bytes, cudaHostRegisterMapped | cudaHostRegisterPortable),
          "cudaHostRegister");
    return pages.release();
  }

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

  int index_, numa_node_;
  CUcontext context_ = nullptr;
  bool can_register_ = false;
  int multiprocessors_ = 1;
  std::string name_, uuid_;
};

}  // namespace

void forget(cudaError_t status) {
  if (status != cudaSuccess) static_cast<void>(cudaGetLastError());
}

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  forget(status);
  throw EnvironmentError(fmt::format("{} failed: {}", call, cudaGetErrorString(status)));
}

runtime::FoundGpus find_gpus() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  forget(status);
  if (status == cudaSuccess && count > 0) return {count};
  if (status == cudaSuccess || status == cudaErrorNoDevice) return {0, "the driver shows no GPU"};
  // A missing driver has the error code of an old one.
  int driver = 0;
  forget(cudaDriverGetVersion(&driver));
  if (driver == 0 || status == cudaErrorStubLibrary) return {0, "there is no NVIDIA driver"};
  throw EnvironmentError(
      fmt::format("no GPU can be used: {} (the driver has CUDA {}.{}, and this build {}.{})",
                  cudaGetErrorString(status), driver / 1000, driver % 1000 / 10,
                  CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10),
      "repair or upgrade the driver, or ask for the cpu backend");
}

std::shared_ptr<Device> make_device(int index) {
  const auto [count, why_none] = find_gpus();
  if (count == 0) throw EnvironmentError("no GPU can be used: " + why_none, "use the cpu backend");
  if (index == kCurrentGpu) check(cudaGetDevice(&index), "cudaGetDevice");
  if (index < 0 || index >= count) {
    throw EnvironmentError(fmt::format("there is no GPU {}: this process sees {}", index, count));
  }
  return std::make_shared<CudaDevice>(index);
}

}  // namespace rowstow::ROWSTOW_GPU
