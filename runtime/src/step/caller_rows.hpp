#pragma once

#include "step/slot.hpp"

namespace rowstow::runtime {

/// A pass's outputs or gradients as the caller gives them: in one matrix, or by feature.
struct CallerRows {
  void* matrix = nullptr;
  std::span<const FeatureRows> features;
  bool by_feature = false;

  /// Throws InputError. `name` is "output" or "gradient".
  void check(const RankPlan& plan, const char* name) const;
  /// Whether every feature that shards read or write themselves starts its rows at whole Vec4s.
  bool aligned(const RankPlan& plan) const;
  /// Enqueues the writing of `rows`, and of `present` unless it is null, both by feature.
  void place(Context& context, const Slot& slot, ops::Rows absent, ops::Rows* rows,
             std::uint8_t* present, Stream stream) const;
};

}  // namespace rowstow::runtime
