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

/// One feature's part of a batch, in arrays of its own.
struct FeatureIds {
  Indices ids;
  /// One for each sample and one more, from `first_offset` to that plus the number of ids. If there
  /// are none, each id is a sample.
  Indices offsets;
  std::int64_t first_offset = 0;
  /// Null, or one for each id. Without them an id weighs 1, and has its feature's constant score.
  const float *weights = nullptr, *scores = nullptr;

  std::int64_t samples() const {
    return static_cast<std::int64_t>(offsets.size > 0 ? offsets.size - 1 : ids.size);
  }
};

/// One feature's output or gradient in device memory: a row for each sample that the batch has, or
/// for each id of a sequence. Null stands for an output that is not wanted, or for no gradient.
struct FeatureRows {
  void* data = nullptr;
  Bytes stride = 0;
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
  /// Instead of the arrays and counts above: every feature, in the layout's order. A GPU takes
  /// these only in its own memory.
  std::span<const FeatureIds> features;
  /// Stands in for a batch that this rank cannot give, so that all ranks refuse it and none waits.
  bool withheld = false;
  /// Its ids were looked up before, so hashed tables neither count nor admit its keys.
  bool repeats = false;
};

/// Where a feature's embeddings lie in the output, and their gradients in the gradient.
struct FeatureLayout {
  std::string name;
  /// Index into `spec.tables`.
  std::size_t table = 0;
  /// Bags in a full batch. Those that a short batch lacks give zeros.
  std::int64_t samples = 0;
  /// A pooled feature has one row per sample, and a sequence one per id, in the order of the ids.
  /// A table's sequence features share `offset`, each starting where the one before it ends.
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
  BatchError(const std::string& message, std::string hint, std::int64_t batch, std::int64_t step,
             bool too_large = false)
      : InputError(message, std::move(hint)), batch_(batch), step_(step), too_large_(too_large) {}

  /// How many batches were handed over before it.
  std::int64_t batch() const noexcept { return batch_; }
  /// The weights, the optimizer state and the step count are this step's.
  std::int64_t last_step() const noexcept { return step_; }
  /// Whether it only outgrew the planned buffers, so that `Runtime::prepend` would take it.
  bool too_large() const noexcept { return too_large_; }

 private:
  std::int64_t batch_;
  std::int64_t step_;
  bool too_large_;
};

}  // namespace rowstow
