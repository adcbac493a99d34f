#pragma once

#include <functional>
#include <map>
#include <set>
#include <vector>

#include "rowstow/runtime/collectives.hpp"
#include "rowstow/spec/enums.hpp"

namespace rowstow::testing {

enum class Machine { kCpu, kEmulator, kCuda };
constexpr auto names_of(Machine) { return name_list("cpu", "emulator", "cuda"); }

/// The emulator, or a GPU if ROWSTOW_TEST_DEVICE is "cuda".
Machine gpu_machine();
std::vector<Machine> machines();
std::shared_ptr<Device> make_device(Machine machine, int rank = 0, int threads = 1);

/// This many seeds, or a share of them where the sanitizers make each slow.
int seeds(int count);

/// Watches a device, and may leave out one kind of wait.
class SpyDevice final : public Device {
 public:
  explicit SpyDevice(std::shared_ptr<Device> inner) : inner_(std::move(inner)) {}

  /// Whether this thread is inside a call to a watched GPU, or its emulator.
  static bool is_inside_gpu();

  std::string backend() const override { return inner_->backend(); }
  std::string description() const override { return inner_->description(); }
  bool is_host() const override { return inner_->is_host(); }
  int index() const override { return inner_->index(); }
  std::string uuid() const override { return inner_->uuid(); }
  void activate() override;
  void* enter() noexcept override { return inner_->enter(); }
  void leave(void* previous) noexcept override { inner_->leave(previous); }
  void begin_range(const char* name) noexcept override { inner_->begin_range(name); }
  void end_range() noexcept override { inner_->end_range(); }
  void check_caller(Stream stream) override;
  void* allocate(Bytes bytes, MemoryKind kind) override;
  void deallocate(void* data, Bytes bytes, MemoryKind kind) noexcept override;
  Stream create_stream(StreamPriority priority) override;
  void destroy_stream(Stream stream) noexcept override { inner_->destroy_stream(stream); }
  Event create_event(const char* purpose) override;
  void destroy_event(Event event) noexcept override { inner_->destroy_event(event); }
  void record(Event event, Stream stream) override;
  void wait(Stream stream, Event event) override;
  bool is_complete(Event event) override;
  void synchronize(Event event) override;
  void reach(Device& other) override;
  void copy_async(void* to, const void* from, Bytes bytes, Stream stream) override;
  void zero_async(void* data, Bytes bytes, Stream stream) override;
  void launch_async(const ops::Operation& operation, Stream stream) override;

  /// Each is an event's purpose and who waits for it, such as "batch routed/host".
  std::set<std::string> waits;
  /// The purposes of the events that each stream of a GPU has recorded.
  std::map<Stream, std::set<std::string>> recorded;
  std::string dropped_wait;
  std::function<void()> before_launch;
  bool drops_launches = false, drops_zeroing = false;
  int launches = 0, allocations = 0;
  /// Host waits for an event that was recorded since `start_step`.
  int waits_for_this_step = 0;
  void start_step() { ++step_; }

 private:
  struct Watched {
    const char* purpose;
    int step;
  };
  static Watched& watched(Event event);
  bool drops(Event event, const std::string& waiter);

  std::shared_ptr<Device> inner_;
  /// Named in the order of their making.
  std::map<Stream, std::string> streams_;
  int plain_streams_ = 0, step_ = 0;
  Event incomplete_ = nullptr;
};

}  // namespace rowstow::testing
