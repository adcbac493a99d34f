#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace rowstow::profiler {

/// A Fenwick tree that grows at its end.
class PrefixSums {
 public:
  std::int64_t total() const { return total_; }

  /// The sum of the first `count` values.
  std::int64_t sum(std::size_t count) const {
    std::int64_t result = 0;
    for (; count > 0; count &= count - 1) result += nodes_[count - 1];
    return result;
  }

  void add(std::size_t index, std::int64_t change) {
    total_ += change;
    for (; index < nodes_.size(); index |= index + 1) nodes_[index] += change;
  }

  void push_back(std::int64_t value) {
    total_ += value;
    const std::size_t index = nodes_.size();
    for (std::size_t bit = 1; (index & bit) != 0; bit *= 2) value += nodes_[index - bit];
    nodes_.push_back(value);
  }

  void clear() {
    nodes_.clear();
    total_ = 0;
  }

 private:
  std::vector<std::int64_t> nodes_;
  std::int64_t total_ = 0;
};

}  // namespace rowstow::profiler
