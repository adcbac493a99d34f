#pragma once

// The optimizers' arithmetic on one element. Nothing is fused or reassociated.

#include <cfloat>
#include <cmath>

#include "ops/numbers.hpp"
#include "ops/views.hpp"

namespace rowstow::ops {

/// Only the benchmark that measures the guards' cost builds without them.
#if defined(ROWSTOW_UNGUARDED)
inline constexpr bool kGuarded = false;
#else
inline constexpr bool kGuarded = true;
#endif

ROWSTOW_SHARED float largest_of(DataType type) {
  return type == DataType::kFp32 ? FLT_MAX : type == DataType::kFp16 ? 65504.0F : 0x1.FEp127F;
}

/// False for NaN.
ROWSTOW_SHARED bool within(float value, float largest = FLT_MAX) { return fabsf(value) <= largest; }

/// What is done to a row's summed gradient before the optimizer sees it.
struct Scaling {
  float factor;
  /// Infinite if there is no clipping.
  float limit;

  ROWSTOW_SHARED float operator()(float sum) const {
    const float gradient = sum * factor;
    const float capped = gradient > limit ? limit : gradient;
    return capped < -limit ? -limit : capped;
  }
};

// Each optimizer leaves an element and its state as they are if either would not be finite in its
// type, and returns whether it did so.

ROWSTOW_SHARED bool rejects(float& weight, float next, const Rule& rule, bool sound_state = true) {
  const bool sound = !kGuarded || (within(next, rule.largest) & sound_state);
  weight = sound ? next : weight;
  return !sound;
}

ROWSTOW_SHARED bool sgd(float& weight, float gradient, const Rule& rule, const Rates& rates) {
  return rejects(weight, weight - rates.learning_rate * gradient, rule);
}

ROWSTOW_SHARED bool adagrad(float& weight, float gradient, float& squares, const Rule& rule,
                            const Rates& rates) {
  const float sum = squares + gradient * gradient;
  const float change = rates.learning_rate * gradient / (sqrtf(sum) + rule.epsilon);
  const bool rejected = rejects(weight, weight - change, rule, sum <= FLT_MAX);
  squares = rejected ? squares : sum;
  return rejected;
}

ROWSTOW_SHARED bool adam(float& weight, float gradient, float& first, float& second,
                         const Rule& rule, const Rates& rates) {
  const float mean = rates.beta1 * first + rates.rest1 * gradient;
  const float square = rates.beta2 * second + rates.rest2 * (gradient * gradient);
  const float direction = mean * rates.unbias1 / (sqrtf(square * rates.unbias2) + rule.epsilon);
  const float change = rates.learning_rate * (direction + rule.decay * weight);
  // The mean is finite if the square is.
  const bool rejected = rejects(weight, weight - change, rule, square <= FLT_MAX);
  first = rejected ? first : mean;
  second = rejected ? second : square;
  return rejected;
}

/// This times the weight is added to the gradient, before the optimizer sees it.
ROWSTOW_SHARED float l2_decay(const Rule& rule) {
  const bool decoupled =
      rule.type == OptimizerType::kAdam || (rule.type == OptimizerType::kRowwiseAdagrad &&
                                            rule.decay_mode == WeightDecayMode::kDecoupled);
  return decoupled ? 0.0F : rule.decay;
}

/// Row-wise Adagrad, once the row's state is known.
struct RowStep {
  float keep, rate;

  ROWSTOW_SHARED bool operator()(float& weight, float gradient, const Rule& rule) const {
    return rejects(weight, keep * weight - rate * gradient, rule);
  }
};

/// If the state is not finite, the step rejects every element.
ROWSTOW_SHARED RowStep row_step(float state, const Rule& rule, const Rates& rates) {
  const bool decoupled = rule.decay_mode == WeightDecayMode::kDecoupled;
  return {decoupled ? 1 - rates.learning_rate * rule.decay : 1.0F,
          state <= FLT_MAX ? rates.learning_rate / (sqrtf(state) + rule.epsilon) : INFINITY};
}

/// What loss scaling has skipped.
struct Skips {
  int64_t steps;
  /// Whether the last step under loss scaling is one of them.
  uint32_t last;
};

/// Once: skips the step if a gradient has overflowed on any rank.
struct DecideSkip {
  Grid grid;
  /// By rank. This rank's is cleared for the next step.
  int32_t* overflows;
  int rank, ranks;
  const Fault* fault;
  Skips* skips;
  /// The caller's, or null.
  float* found;

  template <class Lane>
  ROWSTOW_SHARED void operator()(int, int64_t, Lane) const {
    bool any = false;
    for (int r = 0; r < ranks; ++r) any |= overflows[r] != 0;
    overflows[rank] = 0;
    if (found != nullptr) *found = any ? 1.0F : 0.0F;
    skips->last = any && fault->kind == FaultKind::kNone;
    skips->steps += skips->last;
  }
};

/// Once: takes over an overflow that the caller has found in its own gradients.
struct AdoptOverflow {
  Grid grid;
  const float* found;
  int32_t* overflow;

  template <class Lane>
  ROWSTOW_SHARED void operator()(int, int64_t, Lane) const {
    if (*found != 0) *overflow = 1;
  }
};

/// By shard.
struct PrepareRates {
  Grid grid;
  const ShardView* shards;
  Rates* rates;
  /// Negative to keep each table's own.
  double learning_rate;
  double factor;
  int64_t step;
  /// The gradients are divided by the first, and by the second unless it is null.
  double divisor;
  const float* loss_scale;
  const Skips* skips;
  bool may_skip;

  template <class Lane>
  ROWSTOW_SHARED void operator()(int, int64_t s, Lane) const {
    const Rule& rule = shards[s].rule;
    const double rate = factor * (learning_rate < 0 ? rule.learning_rate : learning_rate);
    rates[s] = {static_cast<float>(rate),
                static_cast<float>(rule.beta1),
                static_cast<float>(rule.beta2),
                static_cast<float>(1 - rule.beta1),
                static_cast<float>(1 - rule.beta2),
                unbias(rule.beta1),
                unbias(rule.beta2),
                static_cast<float>(1 / (divisor * (loss_scale != nullptr ? *loss_scale : 1.0F))),
                may_skip && skips->last != 0};
  }

 private:
  /// By squaring, because `pow` differs between devices.
  ROWSTOW_SHARED float unbias(double beta) const {
    double power = 1;
    for (int64_t rest = step - skips->steps; rest > 0; rest /= 2, beta *= beta) {
      if (rest % 2 == 1) power *= beta;
    }
    return static_cast<float>(1 / (1 - power));
  }
};

}  // namespace rowstow::ops
