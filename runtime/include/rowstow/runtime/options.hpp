#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "rowstow/runtime/collectives.hpp"
#include "rowstow/runtime/device.hpp"

namespace rowstow {

/// A table's first weights. A value depends only on the seed, the table's name, the id and the
/// column, never on the plan.
struct Initializer {
  static constexpr Initializer uniform(float low, float high) { return {false, low, high - low}; }
  static constexpr Initializer normal(float mean, float deviation) {
    return {true, mean, deviation};
  }
  static constexpr Initializer constant(float value) { return {false, value, 0}; }

  /// A value is `shift + scale * x`, with x standard normal or uniform in [0, 1).
  bool is_normal = false;
  float shift = 0;
  float scale = 0;
};

struct TableOptions {
  /// If absent, uniform within ±1/√rows, as in TorchRec.
  std::optional<Initializer> initializer;
  /// A frozen table is not pruned either.
  bool frozen = false;
  /// By feature: the score of each id in a batch without scores. It is 1 for the others.
  std::map<std::string, float> feature_scores;
};

enum class BadIds {
  /// An id out of range refuses its batch.
  kRefuse,
  /// It reads zeros, trains nothing and is counted. A mean still divides by the whole length.
  kSkip
};

struct RuntimeOptions {
  /// If null, the current GPU, or the CPU where there is none or the topology is of CPUs.
  std::shared_ptr<Device> device;
  /// Needed for more than one rank, and says which rank this is.
  std::shared_ptr<Collectives> collectives;
  /// If null, the device's. Only the constructor, `prepend` and a batch that spills allocate.
  Allocator* allocator = nullptr;
  /// Keeps offloaded tables in managed memory instead of pinned memory.
  bool managed_memory = false;

  /// Of initial values and of stochastic rounding.
  std::uint64_t seed = 0;
  /// By qualified name.
  std::map<std::string, TableOptions> tables;
  BadIds bad_ids = BadIds::kRefuse;
  /// The ranks' gradients are added, and then divided by the world size unless this is false.
  bool average_gradients = true;
  /// Slices of a batch, so that one's exchange overlaps the next one's lookup.
  int microbatches = 1;
  /// Waits before and after each stage to time it, which undoes the pipelining.
  bool time_stages = false;
  /// Makes a lone rank's `forward` wait until its batch has been checked, as it does on several
  /// ranks, so that a bad batch is never reported a step late.
  bool wait_for_checks = false;
};

/// The settings of one update.
struct StepOptions {
  /// Replaces every table's learning rate.
  std::optional<double> learning_rate;
  /// Multiplies it, so that one schedule serves tables with different rates.
  double learning_rate_factor = 1;
  /// The gradients were multiplied by this, and are divided by it. If it is not 1, or either of
  /// the last two pointers is set, a gradient that is not finite skips the step on all ranks.
  double loss_scale = 1;
  /// Clamps each element of a row's summed and scaled gradient to ± this.
  std::optional<double> max_gradient;
  /// Device memory that receives the gradient of each id's weight, 0 for unweighted tables, and
  /// with the loss scale still in it. Either all ranks ask for it or none does.
  float* weight_gradients = nullptr;
  /// Device memory with a further loss scale, which the host then need not know.
  const float* device_loss_scale = nullptr;
  /// Device memory. If it is not 0, the step is skipped; it is set to whether the step was.
  float* found_overflow = nullptr;
  /// None, or a rate for each of `spec.tables`, instead of `learning_rate`.
  std::span<const double> table_learning_rates;
};

}  // namespace rowstow
