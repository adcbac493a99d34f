#pragma once

// The optimizers' arithmetic on one element. Nothing is fused or reassociated.

#include <cfloat>
#include <cmath>

#include "ops/views.hpp"
#include "rowstow/runtime/internal/numbers.hpp"

namespace rowstow::ops {

/// Only the benchmark that measures the guards' cost builds without them.
#if defined(ROWSTOW_UNGUARDED)
inline constexpr bool kGuarded = false;
#else
inline constexpr bool kGuarded = true;
#endif

/// False for NaN.
ROWSTOW_HOST_DEVICE bool within(float value, float largest = FLT_MAX) {
  return fabsf(value) <= largest;
}

/// What is done to a row's summed gradient before the optimizer sees it.
struct Scaling {
  float factor;
  /// Infinite if there is no clipping.
  float limit;

  ROWSTOW_HOST_DEVICE float operator()(float sum) const {
    const float gradient = sum * factor;
    const float capped = gradient > limit ? limit : gradient;
    return capped < -limit ? -limit : capped;
  }
};

// Each optimizer leaves an element and its state as they are if either would not be finite in its
// type, and returns whether it did so.

ROWSTOW_HOST_DEVICE bool rejects(float& weight, float next, const OptimizerConfig& config,
                                 bool sound_state = true) {
  const bool sound = !kGuarded || (within(next, config.largest) & sound_state);
  weight = sound ? next : weight;
  return !sound;
}

ROWSTOW_HOST_DEVICE bool sgd(float& weight, float gradient, const OptimizerConfig& config,
                             const Rates& rates) {
  return rejects(weight, weight - rates.learning_rate * gradient, config);
}

ROWSTOW_HOST_DEVICE bool adagrad(float& weight, float gradient, float& squares,
                                 const OptimizerConfig& config, const Rates& rates) {
  const float sum = squares + gradient * gradient;
  const float change = rates.learning_rate * gradient / (sqrtf(sum) + config.epsilon);
  const bool rejected = rejects(weight, weight - change, config, sum <= FLT_MAX);
  squares = rejected ? squares : sum;
  return rejected;
}

ROWSTOW_HOST_DEVICE bool adam(float& weight, float gradient, float& first, float& second,
                              const OptimizerConfig& config, const Rates& rates) {
  const float mean = rates.beta1 * first + rates.rest1 * gradient;
  const float square = rates.beta2 * second + rates.rest2 * (gradient * gradient);
  const float direction = mean * rates.unbias1 / (sqrtf(square * rates.unbias2) + config.epsilon);
  const float change = rates.learning_rate * (direction + config.decay * weight);
  // The mean is finite if the square is.
  const bool rejected = rejects(weight, weight - change, config, square <= FLT_MAX);
  first = rejected ? first : mean;
  second = rejected ? second : square;
  return rejected;
}

/// This times the weight is added to the gradient, before the optimizer sees it.
ROWSTOW_HOST_DEVICE float l2_decay(const OptimizerConfig& config) {
  const bool decoupled =
      config.type == OptimizerType::kAdam || (config.type == OptimizerType::kRowwiseAdagrad &&
                                              config.decay_mode == WeightDecayMode::kDecoupled);
  return decoupled ? 0.0F : config.decay;
}

/// Row-wise Adagrad, once the row's state is known.
struct RowStep {
  float keep, rate;

  ROWSTOW_HOST_DEVICE bool operator()(float& weight, float gradient,
                                      const OptimizerConfig& config) const {
    return rejects(weight, keep * weight - rate * gradient, config);
  }
};

/// If the state is not finite, the step rejects every element.
ROWSTOW_HOST_DEVICE RowStep row_step(float state, const OptimizerConfig& config,
                                     const Rates& rates) {
  const bool decoupled = config.decay_mode == WeightDecayMode::kDecoupled;
  return {decoupled ? 1 - rates.learning_rate * config.decay : 1.0F,
          state <= FLT_MAX ? rates.learning_rate / (sqrtf(state) + config.epsilon) : INFINITY};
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
  uint32_t* overflows;
  int rank, ranks;
  const Fault* fault;
  Skips* skips;
  /// The caller's, or null.
  float* found;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t, Lane) const {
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
  uint32_t* overflow;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t, Lane) const {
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
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t s, Lane) const {
    const OptimizerConfig& config = shards[s].config;
    const double rate = factor * (learning_rate < 0 ? config.learning_rate : learning_rate);
    rates[s] = {static_cast<float>(rate),
                static_cast<float>(config.beta1),
                static_cast<float>(config.beta2),
                static_cast<float>(1 - config.beta1),
                static_cast<float>(1 - config.beta2),
                unbias(config.beta1),
                unbias(config.beta2),
                static_cast<float>(1 / (divisor * (loss_scale != nullptr ? *loss_scale : 1.0F))),
                may_skip && skips->last != 0};
  }

 private:
  /// By squaring, because `pow` differs between devices.
  ROWSTOW_HOST_DEVICE float unbias(double beta) const {
    double power = 1;
    for (int64_t rest = step - skips->steps; rest > 0; rest /= 2, beta *= beta) {
      if (rest % 2 == 1) power *= beta;
    }
    return static_cast<float>(1 / (1 - power));
  }
};

}  // namespace rowstow::ops
