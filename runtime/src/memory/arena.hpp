#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "rowstow/runtime/device.hpp"
#include "rowstow/spec/layout.hpp"

namespace rowstow::runtime {

/// One line of the layout.
using Item = Bytes TierBytes::*;

/// All of a rank's memory: exactly what the layout says, in at most three allocations, from which
/// arrays are carved item by item. An array that its item has no room for is a logic_error.
class Arena {
 public:
  /// With `host_only`, arrays meant for the device come from the host tier.
  Arena(Allocator& allocator, const MemoryBytes& planned, bool host_only, bool managed_tables);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  template <class Value>
  Value* on_device(Item item, std::int64_t count) {
    return static_cast<Value*>(carve(host_only_ ? host_ : hbm_, item, count * kSize<Value>));
  }
  template <class Value>
  Value* on_host(Item item, std::int64_t count) {
    return static_cast<Value*>(carve(host_, item, count * kSize<Value>));
  }

  /// What the arrays take so far.
  MemoryBytes used() const { return {hbm_.used, host_.used}; }

 private:
  template <class Value>
  static constexpr Bytes kSize = sizeof(Value);  // NOLINT(bugprone-sizeof-expression)

  struct Tier {
    TierBytes planned, used;
    /// Each item's offset in `base`, or in `tables` for weights and optimizer state.
    TierBytes start;
    std::byte* base = nullptr;
    std::byte* tables = nullptr;
  };
  static void* carve(Tier& tier, Item item, Bytes bytes);

  bool host_only_;
  Tier hbm_, host_;
  std::array<Buffer, 3> buffers_;
};

}  // namespace rowstow::runtime
