#pragma once

// Batches, outputs and gradients in host memory, for `rowstow run`, tests and benchmarks.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "rowstow/runtime/batch.hpp"
#include "rowstow/runtime/options.hpp"

namespace rowstow::driver {

struct HostBatch {
  std::vector<std::int64_t> ids;
  std::vector<std::int64_t> offsets{0};
  std::vector<float> weights;
  /// By feature.
  std::vector<std::int64_t> samples;
  std::vector<float> scores;

  Batch view() const {
    return {.ids = ids,
            .offsets = offsets,
            .weights = weights,
            .scores = scores,
            .feature_samples = samples};
  }
};

/// An output or a gradient, laid out as the runtime's.
class HostMatrix {
 public:
  /// The layout must outlive it.
  explicit HostMatrix(const BatchLayout& layout) : layout_(&layout), bytes_(layout.output_bytes) {}

  /// The row of a sequence feature counts from its table's first id.
  float get(std::size_t feature, std::int64_t row, std::int64_t column) const;
  void set(std::size_t feature, std::int64_t row, std::int64_t column, float value);

  std::byte* data() { return bytes_.data(); }
  Bytes size() const { return std::ssize(bytes_); }

 private:
  const BatchLayout* layout_;
  std::vector<std::byte> bytes_;
};

/// Values from 1/4 to 1 that every type holds exactly. A column has one sign, so sums do not
/// cancel, and comparing weights "to rounding" has a meaning under Adagrad and Adam too.
HostMatrix made_up_gradient(const BatchLayout& layout, std::uint64_t seed);

}  // namespace rowstow::driver
