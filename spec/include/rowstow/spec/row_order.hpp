#pragma once

#include <cstdint>
#include <string_view>

#include "rowstow/spec/enums.hpp"

namespace rowstow {

/// Plans and checkpoints depend on the scrambled order, so a change to it is a new version.
inline constexpr int kScrambleVersion = 1;

/// The bijection between a table's ids and the positions in which its rectangles lie. Trivially
/// copyable and constexpr, so that kernels can use it.
class RowMap {
 public:
  constexpr RowMap() = default;
  /// The table's qualified name salts the order, so that tables of one size do not all have their
  /// hottest rows on one rank.
  constexpr RowMap(RowOrder order, std::int64_t rows, std::string_view table = {})
      : rows_(static_cast<std::uint64_t>(rows)) {
    if (order == RowOrder::kIdentity) return;
    for (const char letter : table) {
      addend_ = (addend_ ^ static_cast<unsigned char>(letter)) * kFactor;
      addend_ ^= addend_ >> 32;
    }
    int bits = 1;
    while ((std::uint64_t{1} << bits) < rows_) ++bits;
    mask_ = (std::uint64_t{1} << bits) - 1;
    shift_ = (bits + 1) / 2;
  }

  /// For an id in [0, rows). A permutation of the next power of two is repeated until it lands
  /// inside the table, which takes fewer than two turns on average.
  constexpr std::int64_t position_of(std::int64_t id) const {
    if (mask_ == 0) return id;
    auto x = static_cast<std::uint64_t>(id);
    do {
      for (int round = 0; round < kRounds; ++round) x = fold((x * kFactor + addend_) & mask_);
    } while (x >= rows_);
    return static_cast<std::int64_t>(x);
  }

  constexpr std::int64_t id_at(std::int64_t position) const {
    if (mask_ == 0) return position;
    auto x = static_cast<std::uint64_t>(position);
    do {
      for (int round = 0; round < kRounds; ++round) x = ((fold(x) - addend_) * kInverse) & mask_;
    } while (x >= rows_);
    return static_cast<std::int64_t>(x);
  }

  /// Of a scrambled order: a hash of the table's name.
  constexpr std::uint64_t salt() const { return addend_; }

 private:
  static constexpr int kRounds = 3;
  static constexpr std::uint64_t kFactor = 0x9E3779B97F4A7C15;
  static constexpr std::uint64_t kInverse = 0xF1DE83E19937733D;
  static_assert(kFactor * kInverse == 1);

  /// Its own inverse, because the shift is at least half the bits.
  constexpr std::uint64_t fold(std::uint64_t x) const { return x ^ (x >> shift_); }

  std::uint64_t rows_ = 0;
  /// 0 for the identity.
  std::uint64_t mask_ = 0;
  std::uint64_t addend_ = 0xD1B54A32D192ED03;
  int shift_ = 0;
};

}  // namespace rowstow
