#pragma once

#include <memory>
#include <string>

#include "rowstow/spec/units.hpp"

namespace rowstow {

namespace ops {
struct Operation;
}

/// A `cudaStream_t`; null is the default stream. The `cpu` device ignores it.
using Stream = void*;
/// A `cudaEvent_t`.
using Event = void*;

enum class MemoryKind {
  /// HBM. The `cpu` device takes it from host memory.
  kDevice,
  /// Host memory that kernels can address.
  kPinned,
  /// `cudaMallocManaged`, advised to stay on the host.
  kManaged
};

/// Whose waiting blocks a GPU starts first.
enum class StreamPriority {
  /// CUDA's least, which is also that of a stream that asks for none.
  kBackground,
  /// One above it.
  kNormal,
  /// CUDA's greatest.
  kUrgent
};

class Allocator {
 public:
  virtual ~Allocator() = default;
  /// Aligned to 256 bytes, and ready for use on any stream. Throws EnvironmentError.
  virtual void* allocate(Bytes bytes, MemoryKind kind) = 0;
  virtual void deallocate(void* data, Bytes bytes, MemoryKind kind) noexcept = 0;
};

/// Where a rank computes. A failure throws EnvironmentError.
class Device : public Allocator, public std::enable_shared_from_this<Device> {
 public:
  /// "cpu" or "cuda".
  virtual std::string backend() const = 0;
  /// For people: the model, or the threads and instruction set.
  virtual std::string description() const = 0;
  /// Whether device memory is host memory, and all work is done before a call returns.
  virtual bool is_host() const = 0;
  /// The GPU's number in this process; -1 for the CPU.
  virtual int index() const { return -1; }
  /// The GPU's UUID, on which processes agree even if they number it differently. Empty for the
  /// CPU.
  virtual std::string uuid() const { return {}; }

  /// Makes this the calling thread's current device, for good. No other method changes that.
  virtual void activate() = 0;
  /// For DeviceScope: `enter` returns what was current, and `leave` makes it so again.
  virtual void* enter() noexcept { return nullptr; }
  virtual void leave(void* /*previous*/) noexcept {}
  /// For ProfileRange.
  virtual void begin_range(const char* /*name*/) noexcept {}
  virtual void end_range() noexcept {}
  /// Call it before enqueueing for a caller. Throws InputError if `stream` is being captured into
  /// a graph, or if this thread has an unread CUDA error, which is then cleared.
  virtual void check_caller(Stream /*stream*/) {}

  virtual Stream create_stream(StreamPriority priority) = 0;
  virtual void destroy_stream(Stream stream) noexcept = 0;
  /// `purpose` names the ordering that the event is for.
  virtual Event create_event(const char* purpose) = 0;
  virtual void destroy_event(Event event) noexcept = 0;
  virtual void record(Event event, Stream stream) = 0;
  /// Makes the stream, not the host, wait.
  virtual void wait(Stream stream, Event event) = 0;
  virtual bool is_complete(Event event) = 0;
  /// Makes the host wait.
  virtual void synchronize(Event event) = 0;

  /// Prepares for copies to and from another rank's device in this process.
  virtual void reach(Device& other) = 0;
  /// Between any two kinds of memory, also another rank's in this process.
  virtual void copy_async(void* to, const void* from, Bytes bytes, Stream stream) = 0;
  virtual void zero_async(void* data, Bytes bytes, Stream stream) = 0;
  virtual void launch_async(const ops::Operation& operation, Stream stream) = 0;

  /// Makes the host wait for everything on the stream.
  void finish(Stream stream);
};

/// Makes a device the calling thread's current one, and at its end restores the caller's.
class DeviceScope {
 public:
  explicit DeviceScope(Device& device) : device_(device), previous_(device.enter()) {}
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() { device_.leave(previous_); }

 private:
  Device& device_;
  void* previous_;
};

/// An NVTX range on the calling thread, for a profiler. The `cpu` device has none.
class ProfileRange {
 public:
  ProfileRange(Device& device, const char* name) : device_(device) { device.begin_range(name); }
  ProfileRange(const ProfileRange&) = delete;
  ProfileRange& operator=(const ProfileRange&) = delete;
  ~ProfileRange() { device_.end_range(); }

 private:
  Device& device_;
};

/// Stands for the calling thread's current GPU.
inline constexpr int kCurrentGpu = -1;

/// 0 threads are as many as this process may use.
std::shared_ptr<Device> make_cpu_device(int threads = 0);
/// Throws EnvironmentError if there is no such GPU, or the build has no CUDA.
std::shared_ptr<Device> make_cuda_device(int index = kCurrentGpu);
/// 0 without a driver, a visible GPU or CUDA in the build. Any other fault, such as a driver that
/// is too old, throws EnvironmentError.
int cuda_device_count();
/// The current GPU. If the count is 0 it is the CPU, whose description then says why.
std::shared_ptr<Device> make_default_device(int cpu_threads = 0);

/// Memory that the operating system could give to this process now.
Bytes available_host_memory();

/// One allocation. The allocator must outlive it.
class Buffer {
 public:
  Buffer() = default;
  Buffer(Allocator& allocator, Bytes bytes, MemoryKind kind = MemoryKind::kDevice)
      : data_(bytes > 0 ? allocator.allocate(bytes, kind) : nullptr, {&allocator, bytes, kind}) {}

  void* data() const { return data_.get(); }
  Bytes size() const { return data_.get_deleter().bytes; }

 private:
  struct Release {
    Allocator* allocator;
    Bytes bytes;
    MemoryKind kind;
    void operator()(void* data) const { allocator->deallocate(data, bytes, kind); }
  };
  std::unique_ptr<void, Release> data_{nullptr, Release{}};
};

}  // namespace rowstow
