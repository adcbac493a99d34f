#pragma once

#include "step/output_dist.hpp"

namespace rowstow::runtime {

/// Whether a gradient that is not finite skips the whole step.
inline bool scales_loss(const StepOptions& options) {
  return options.loss_scale != 1 || options.device_loss_scale != nullptr ||
         options.found_overflow != nullptr;
}

/// Adds up each row's gradients and applies the optimizer, on the caller's stream.
class Updater {
 public:
  Updater(Context& context, const Shards& shards, const OutputDist& output_dist);

  /// After the gradients are distributed. `step` counts this update, and `skips` is device memory.
  void update(const Slot& slot, const StepOptions& options, std::int64_t step, ops::Skips* skips,
              Stream stream);

 private:
  void decide_skip(const Slot& slot, float* found, ops::Skips* skips, Stream stream);
  void prepare_rates(const StepOptions& options, std::int64_t step, const ops::Skips* skips,
                     Stream stream);
  void share_between_shards(const Slot& slot, Stream stream);

  Context& context_;
  const Shards& shards_;
  const OutputDist& output_dist_;
  ops::Rates* rates_;
  /// By rank: whether it found an overflow.
  std::uint32_t* overflows_;
  /// Whether any shards need each other's gradients or squares. The same on all ranks.
  bool shares_;
};

}  // namespace rowstow::runtime
