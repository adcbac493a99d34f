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
  /// Makes this the calling thread's current device.
  virtual void activate() = 0;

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

/// 0 threads are as many as this process may use.
std::shared_ptr<Device> make_cpu_device(int threads = 0);
/// Throws EnvironmentError if there is no such GPU, or the build has no CUDA.
std::shared_ptr<Device> make_cuda_device(int index = 0);
/// 0 without a driver or without CUDA.
int cuda_device_count();
/// The first GPU if there is one, else the CPU.
std::shared_ptr<Device> make_default_device();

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
