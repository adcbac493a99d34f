#pragma once

#include <algorithm>

#include "rowstow/runtime/device.hpp"

namespace rowstow::driver {

/// Passes calls on, and keeps the peak of each tier.
class CountingAllocator final : public Allocator {
 public:
  struct Tier {
    Bytes held = 0;
    Bytes peak = 0;
  };

  explicit CountingAllocator(Allocator& inner) : inner_(inner) {}

  void* allocate(Bytes bytes, MemoryKind kind) override {
    void* data = inner_.allocate(bytes, kind);
    Tier& tier = tier_of(kind);
    tier.held += bytes;
    tier.peak = std::max(tier.peak, tier.held);
    return data;
  }
  void deallocate(void* data, Bytes bytes, MemoryKind kind) noexcept override {
    tier_of(kind).held -= bytes;
    inner_.deallocate(data, bytes, kind);
  }

  Tier hbm, host;

 private:
  Tier& tier_of(MemoryKind kind) { return kind == MemoryKind::kDevice ? hbm : host; }

  Allocator& inner_;
};

}  // namespace rowstow::driver
