#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

namespace rowstow::profiler {

/// A bijection (SplitMix64's), so the hash stands for the row.
constexpr std::uint64_t hash_of(std::int64_t row) {
  auto x = static_cast<std::uint64_t>(row) + 0x9e3779b97f4a7c15U;
  x = (x ^ (x >> 30U)) * 0xbf58476d1ce4e5b9U;
  x = (x ^ (x >> 27U)) * 0x94d049bb133111ebU;
  return x ^ (x >> 31U);
}

/// From a row's hash to a number, by linear probing. Unlike the standard maps it can be prefetched,
/// and filtered in one sequential pass. A slot is chosen by the hash's high bits, which leaves the
/// low ones for sampling.
class RowTable {
 public:
  static constexpr std::uint32_t kEmpty = std::numeric_limits<std::uint32_t>::max();

#pragma pack(push, 4)
  struct Slot {
    std::uint64_t hash = 0;
    std::uint32_t value = kEmpty;
  };
#pragma pack(pop)

  std::size_t size() const { return size_; }
  std::size_t slots() const { return slots_.size(); }

  void prefetch(std::uint64_t hash) const { __builtin_prefetch(&slots_[hash >> shift_], 1); }

  /// The row's slot, or the empty one to `insert` it in.
  Slot& find(std::uint64_t hash) {
    std::size_t at = hash >> shift_;
    while (slots_[at].value != kEmpty && slots_[at].hash != hash) at = next(at);
    return slots_[at];
  }

  void insert(Slot& slot, std::uint64_t hash, std::uint32_t value) {
    slot = {hash, value};
    if (++size_ * 8 > slots_.size() * 5) grow();
  }

  /// Replaces each value by `update(hash, value)`; kEmpty removes the row.
  template <class Update>
  void rewrite(Update update) {
    // From an empty slot on, so that each run of slots is laid again in its own order.
    std::size_t at = 0;
    while (slots_[at].value != kEmpty) ++at;
    for (std::size_t left = slots_.size(); left > 0; --left, at = next(at)) {
      const Slot old = slots_[at];
      if (old.value == kEmpty) continue;
      slots_[at].value = kEmpty;
      const std::uint32_t value = update(old.hash, old.value);
      if (value == kEmpty) {
        --size_;
      } else {
        find(old.hash) = {old.hash, value};
      }
    }
  }

 private:
  static constexpr unsigned kFirstBits = 4;

  std::size_t next(std::size_t at) const { return (at + 1) & (slots_.size() - 1); }

  void grow() {
    std::vector<Slot> old(2 * slots_.size());
    old.swap(slots_);
    --shift_;
    for (const Slot& slot : old) {
      if (slot.value != kEmpty) find(slot.hash) = slot;
    }
  }

  std::vector<Slot> slots_ = std::vector<Slot>(std::size_t{1} << kFirstBits);
  unsigned shift_ = 64 - kFirstBits;
  std::size_t size_ = 0;
};

}  // namespace rowstow::profiler
