#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "rowstow/runtime/internal/numbers.hpp"
#include "rowstow/spec/spec.hpp"

namespace rowstow::driver {

/// SplitMix64: the same numbers under every standard library.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(ops::mix(seed)) {}

  /// `go_to(place())` makes another generator go on as this one will.
  std::uint64_t place() const { return state_; }
  void go_to(std::uint64_t place) { state_ = place; }

  std::uint64_t bits() { return ops::mix(state_ += 0x9E3779B97F4A7C15); }
  /// In [0, 1).
  double unit() { return static_cast<double>(bits() >> 11) * 0x1p-53; }
  std::int64_t below(std::int64_t count) {
    return static_cast<std::int64_t>(bits() % static_cast<std::uint64_t>(count));
  }

 private:
  std::uint64_t state_;
};

/// How one table's ids are drawn.
class IdLaw {
 public:
  virtual ~IdLaw() = default;
  /// One global batch.
  virtual void draw(std::span<std::int64_t> ids, Random& random) = 0;
  /// What later draws depend on, beside the generator. It is no longer than the table's ids.
  virtual std::vector<std::int64_t> memory() const { return {}; }
  virtual void remember(std::span<const std::int64_t> /*memory*/) {}
};

std::unique_ptr<IdLaw> make_id_law(const Spec& spec, const Table& table, bool sorted_ids);

}  // namespace rowstow::driver
