#pragma once

// The whole training step: embedding work and the dense model. docs/cost-models.md has the
// formulas.

#include "rowstow/spec/spec.hpp"

namespace rowstow {

/// The dense model's forward and backward time on one device, from `dense_ms` or `dense`.
double dense_ms_of(const Spec& spec);
/// The all-reduce of the dense gradients. A plain `dense_ms` is taken to include it.
double all_reduce_ms_of(const Spec& spec);

/// A plan's embedding work, from the slowest rank of each phase.
struct EmbeddingTimes {
  double cost_ms = 0;
  /// The phases that follow each other, and the part of them that is exchange.
  double exposed_ms = 0;
  double exchange_ms = 0;
  /// Prefetch, where it runs beside them.
  double overlapped_ms = 0;
};

/// At least `cost_ms`, and at most that plus the dense model and its all-reduce.
double step_ms_of(const Spec& spec, const EmbeddingTimes& times);
/// No plan that costs this much or more has a shorter step.
double least_step_ms(const Spec& spec, double cost_ms);

}  // namespace rowstow
