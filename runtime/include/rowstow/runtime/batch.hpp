#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "rowstow/spec/error.hpp"
#include "rowstow/spec/spec.hpp"

namespace rowstow {

/// A view of 32- or 64-bit integers.
struct Indices {
  Indices() = default;
  Indices(const std::int32_t* values, std::size_t count) : data(values), size(count), width(4) {}
  Indices(const std::int64_t* values, std::size_t count) : data(values), size(count) {}
  template <class Integer>
  Indices(const std::vector<Integer>& values) : Indices(values.data(), values.size()) {}

  const void* data = nullptr;
  std::size_t size = 0;
  /// Bytes per integer.
  int width = 8;
};

/// One rank's ids in TorchRec's jagged layout: all bags of the first feature, then of the second.
/// Bag b holds `ids[offsets[b]]` up to `ids[offsets[b + 1]]`.
struct Batch {
  Indices ids;
  Indices offsets;
  /// One for each id if any table is weighted; the other tables ignore theirs.
  std::span<const float> weights;
  /// None, or one for each id; only tables that keep scores read theirs. Without them an id gets
  /// its feature's constant.
  std::span<const float> scores;
  /// Whether these arrays are in device memory. Device arrays may be reused by later work on
  /// the stream given to `prefetch`, and host arrays as soon as it returns.
  bool on_device = false;
  /// A forward-only batch is finished by `forward`, and dirties no cache line.
  bool training = true;
  /// For a short batch: the samples of each feature that has no batch size of its own.
  std::optional<std::int64_t> samples;
  /// Or the samples of every feature, in the layout's order.
  std::span<const std::int64_t> feature_samples;
};

/// Where a feature's embeddings lie in the output, and their gradients in the gradient.
struct FeatureLayout {
  std::string name;
  /// Index into `spec.tables`.
  std::size_t table = 0;
  /// Bags in a full batch. Those that a short batch lacks give zeros.
  std::int64_t samples = 0;
  /// A pooled feature has one row per sample. A sequence table has one row per id, in the order
  /// of the ids; its features share `offset`, each starting where the one before it ends.
  bool sequence = false;
  DataType data_type = DataType::kFp32;
  std::int64_t columns = 0;
  /// Of the first row, and from one row to the next.
  Bytes offset = 0;
  Bytes stride = 0;
  bool mean = false;
};

/// Pooled features with the same samples and type lie side by side in one row-major matrix.
struct BatchLayout {
  /// In the order of the batch: tables by module and name, then features as listed.
  std::vector<FeatureLayout> features;
  /// The size of the output, and of its gradient.
  Bytes output_bytes = 0;
  /// The most ids of each table in one batch, by index into `spec.tables`.
  std::vector<std::int64_t> id_capacity;
};

BatchLayout batch_layout(const Spec& spec);

/// A batch was refused. It and all later batches changed nothing.
class BatchError : public InputError {
 public:
  BatchError(const std::string& message, std::string hint, std::int64_t batch, std::int64_t step)
      : InputError(message, std::move(hint)), batch_(batch), step_(step) {}

  /// How many batches were handed over before it.
  std::int64_t batch() const noexcept { return batch_; }
  /// The weights, the optimizer state and the step count are this step's.
  std::int64_t last_step() const noexcept { return step_; }

 private:
  std::int64_t batch_;
  std::int64_t step_;
};

}  // namespace rowstow
