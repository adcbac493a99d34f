#pragma once

#include <cstddef>
#include <cstdint>

namespace rowstow::internal {

/// SplitMix64. The standard's distributions differ between libraries, and plans must not.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) { state_ = next(); }

  std::uint64_t next() {
    std::uint64_t x = state_ += 0x9E3779B97F4A7C15;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
    return x ^ (x >> 31);
  }
  /// In [0, count), for a count below 2^31.
  int below(std::size_t count) { return static_cast<int>(((next() >> 32) * count) >> 32); }
  /// In [0, 1).
  double uniform() {
    return static_cast<double>(static_cast<std::int64_t>(next() >> 11)) * 0x1p-53;
  }

 private:
  std::uint64_t state_;
};

}  // namespace rowstow::internal
