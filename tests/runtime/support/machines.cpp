#include "machines.hpp"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <utility>

#include "../emulator/emulator.hpp"

namespace rowstow::testing {
namespace {

thread_local int depth = 0;

struct Inside {
  explicit Inside(const Device& device) : change(device.is_host() ? 0 : 1) { depth += change; }
  Inside(const Inside&) = delete;
  Inside& operator=(const Inside&) = delete;
  ~Inside() { depth -= change; }

  int change;
};

}  // namespace

Machine gpu_machine() {
  const char* chosen = std::getenv("ROWSTOW_TEST_DEVICE");
  return chosen != nullptr && chosen == name_of(Machine::kCuda) ? Machine::kCuda
                                                                : Machine::kEmulator;
}

std::vector<Machine> machines() { return {Machine::kCpu, gpu_machine()}; }

std::shared_ptr<Device> make_device(Machine machine, int rank, int threads) {
  if (machine == Machine::kCpu) return make_cpu_device(threads);
  if (machine == Machine::kEmulator) return emulated::make_device(rank);
  return make_cuda_device(rank % std::max(cuda_device_count(), 1));
}

int seeds(int count) {
  if (const char* factor = std::getenv("ROWSTOW_TEST_SEEDS")) {
    return std::max(static_cast<int>(count * std::atof(factor)), 1);
  }
  return std::max(count / (emulator::checks_races() ? 8 : ROWSTOW_SANITIZED ? 3 : 1), 1);
}

bool SpyDevice::is_inside_gpu() { return depth > 0; }

SpyDevice::Watched& SpyDevice::watched(Event event) {
  // Shared, because ranks in one process wait for each other's events.
  static std::mutex mutex;
  static std::map<Event, Watched> events;
  const std::lock_guard lock(mutex);
  return events[event];
}

bool SpyDevice::drops(Event event, const std::string& waiter) {
  if (is_host()) return false;
  const std::string wait = std::string(watched(event).purpose) + "/" + waiter;
  waits.insert(wait);
  return wait == dropped_wait;
}

void SpyDevice::activate() {
  const Inside inside(*this);
  inner_->activate();
}

void SpyDevice::check_caller(Stream stream) {
  const Inside inside(*this);
  inner_->check_caller(stream);
}

void* SpyDevice::allocate(Bytes bytes, MemoryKind kind) {
  ++allocations;
  return inner_->allocate(bytes, kind);
}

void SpyDevice::deallocate(void* data, Bytes bytes, MemoryKind kind) noexcept {
  inner_->deallocate(data, bytes, kind);
}

Stream SpyDevice::create_stream(StreamPriority priority) {
  ++allocations;
  Stream stream = inner_->create_stream(priority);
  const bool urgent = priority == StreamPriority::kUrgent;
  streams_[stream] = urgent ? "urgent stream" : "stream " + std::to_string(plain_streams_++);
  return stream;
}

Event SpyDevice::create_event(const char* purpose) {
  ++allocations;
  Event event = inner_->create_event(purpose);
  watched(event) = {purpose, -1};
  return event;
}

void SpyDevice::record(Event event, Stream stream) {
  const Inside inside(*this);
  if (!is_host()) {
    watched(event).step = step_;
    recorded[stream].insert(watched(event).purpose);
  }
  inner_->record(event, stream);
}

void SpyDevice::wait(Stream stream, Event event) {
  const Inside inside(*this);
  if (!drops(event, streams_[stream])) inner_->wait(stream, event);
}

bool SpyDevice::is_complete(Event event) {
  const Inside inside(*this);
  if (drops(event, "host")) return true;
  const bool complete = inner_->is_complete(event);
  // Asking once does not wait; asking again does.
  const bool again = std::exchange(incomplete_, complete ? nullptr : event) == event;
  if (again && watched(event).step == step_) ++waits_for_this_step;
  return complete;
}

void SpyDevice::synchronize(Event event) {
  const Inside inside(*this);
  if (drops(event, "host")) return;
  const bool known_complete = incomplete_ != event && inner_->is_complete(event);
  if (!known_complete && watched(event).step == step_) ++waits_for_this_step;
  inner_->synchronize(event);
}

void SpyDevice::reach(Device& other) { inner_->reach(*dynamic_cast<SpyDevice&>(other).inner_); }

void SpyDevice::copy_async(void* to, const void* from, Bytes bytes, Stream stream) {
  const Inside inside(*this);
  inner_->copy_async(to, from, bytes, stream);
}

void SpyDevice::zero_async(void* data, Bytes bytes, Stream stream) {
  const Inside inside(*this);
  if (!drops_zeroing) inner_->zero_async(data, bytes, stream);
}

void SpyDevice::launch_async(const ops::Operation& operation, Stream stream) {
  ++launches;
  if (before_launch) before_launch();
  const Inside inside(*this);
  if (!drops_launches) inner_->launch_async(operation, stream);
}

}  // namespace rowstow::testing
