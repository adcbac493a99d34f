#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <utility>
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

  /// A search often runs on into the next cache line, so that too. Forced inline: GCC takes a
  /// function that only prefetches for one without effect, and drops the call.
  [[gnu::always_inline]] void prefetch(std::uint64_t hash) const {
    constexpr std::size_t kUsualRun = 3;
    __builtin_prefetch(&slots_[hash >> shift_], 1);
    __builtin_prefetch(&slots_[wrapped((hash >> shift_) + kUsualRun)], 1);
  }

  /// The row's slot, or the empty one to `insert` it in.
  Slot& find(std::uint64_t hash) {
    std::size_t at = hash >> shift_;
    while (slots_[at].value != kEmpty && slots_[at].hash != hash) at = wrapped(at + 1);
    return slots_[at];
  }

  void insert(Slot& slot, std::uint64_t hash, std::uint32_t value) {
    slot = {hash, value};
    if (++size_ * 8 > slots_.size() * 5) grow();
  }

  /// Replaces each value by `update(hash, value)`; kEmpty removes the row.
  template <class Update>
  void rewrite(Update update) {
    // Blocks run from one empty slot to another, so the rows of each go back into it. The two
    // filters do not branch: neither outcome could be predicted.
    constexpr std::size_t kSlotsAtOnce = 1024;
    std::vector<Slot> taken;
    const std::size_t start = next_empty(0);
    size_ = 0;
    for (std::size_t at = start; at < start + slots_.size();) {
      const std::size_t end = next_empty(std::min(at + kSlotsAtOnce, start + slots_.size()));
      taken.resize(end - at);
      std::size_t rows = 0;
      for (; at < end; ++at) {
        taken[rows] = std::exchange(slots_[wrapped(at)], Slot{});
        rows += taken[rows].value != kEmpty;
      }
      std::size_t kept = 0;
      for (std::size_t i = 0; i < rows; ++i) {
        taken[kept] = {taken[i].hash, update(taken[i].hash, taken[i].value)};
        kept += taken[kept].value != kEmpty;
      }
      for (std::size_t i = 0; i < kept; ++i) find(taken[i].hash) = taken[i];
      size_ += kept;
    }
  }

 private:
  static constexpr unsigned kFirstBits = 4;

  std::size_t wrapped(std::size_t at) const { return at & (~std::uint64_t{0} >> shift_); }

  std::size_t next_empty(std::size_t at) const {
    while (slots_[wrapped(at)].value != kEmpty) ++at;
    return at;
  }

  void grow();

  std::vector<Slot> slots_ = std::vector<Slot>(std::size_t{1} << kFirstBits);
  unsigned shift_ = 64 - kFirstBits;
  std::size_t size_ = 0;
};

}  // namespace rowstow::profiler
