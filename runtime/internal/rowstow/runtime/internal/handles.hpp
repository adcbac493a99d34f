#pragma once

#include <memory>

#include "rowstow/runtime/device.hpp"

namespace rowstow::runtime {

/// Owns a stream or an event. The device must outlive it.
template <void (Device::*kDestroy)(void*) noexcept>
class Handle {
 public:
  Handle() = default;
  Handle(Device& device, void* handle) : handle_(handle, Release{&device}) {}

  operator void*() const { return handle_.get(); }

 private:
  struct Release {
    Device* device;
    void operator()(void* handle) const { (device->*kDestroy)(handle); }
  };
  std::unique_ptr<void, Release> handle_{nullptr, Release{}};
};

using OwnedStream = Handle<&Device::destroy_stream>;
using OwnedEvent = Handle<&Device::destroy_event>;

inline OwnedStream make_stream(Device& device, StreamPriority priority = StreamPriority::kNormal) {
  return {device, device.create_stream(priority)};
}
inline OwnedEvent make_event(Device& device, const char* purpose) {
  return {device, device.create_event(purpose)};
}

}  // namespace rowstow::runtime
