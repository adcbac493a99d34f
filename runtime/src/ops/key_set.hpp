#pragma once

#include "rowstow/runtime/internal/numbers.hpp"

namespace rowstow::ops {

/// Finds equal 64-bit keys in a list without sorting it. A cell holds the complement of an index
/// into the list, or 0.
struct KeySet {
  /// Two for each key of the list, all 0 at first.
  uint32_t* cells;
  uint32_t keys;

  struct Claim {
    uint32_t cell;
    /// The index that the cell holds: the caller's own, if its key was new.
    uint32_t holder;
  };

  /// The cell of a key of some shard. `is_same(other)` compares it with another index's.
  template <class Same>
  ROWSTOW_HOST_DEVICE Claim claim(uint32_t index, int64_t key, int shard, Same is_same) const {
    const uint32_t size = 2 * keys;
    const uint64_t hash = mix(static_cast<uint64_t>(key) + shard * 0x9E3779B97F4A7C15);
    for (auto cell = static_cast<uint32_t>(high_product(hash, size));;
         cell = cell + 1 < size ? cell + 1 : 0) {
      uint32_t held = load_shared(cells + cell);
      if (held == 0) held = atomic_claim(cells + cell, ~index);
      if (held == 0) return {cell, index};
      if (is_same(~held)) return {cell, ~held};
    }
  }
};

}  // namespace rowstow::ops
