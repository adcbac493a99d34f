#pragma once

// The optimizers' arithmetic on one element. Nothing is fused or reassociated.

#include <cmath>

#include "ops/numbers.hpp"
#include "ops/views.hpp"

namespace rowstow::ops {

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

ROWSTOW_SHARED float sgd(float weight, float gradient, const Rates& rates) {
  return weight - rates.learning_rate * gradient;
}

ROWSTOW_SHARED float adagrad(float weight, float gradient, float& squares, const Rule& rule,
                             const Rates& rates) {
  squares += gradient * gradient;
  return weight - rates.learning_rate * gradient / (sqrtf(squares) + rule.epsilon);
}

ROWSTOW_SHARED float adam(float weight, float gradient, float& first, float& second,
                          const Rule& rule, const Rates& rates) {
  first = rates.beta1 * first + rates.rest1 * gradient;
  second = rates.beta2 * second + rates.rest2 * (gradient * gradient);
  const float direction = first * rates.unbias1 / (sqrtf(second * rates.unbias2) + rule.epsilon);
  return weight - rates.learning_rate * (direction + rule.decay * weight);
}

/// Row-wise Adagrad adds this times the weight to the gradient, before squaring it.
ROWSTOW_SHARED float l2_decay(const Rule& rule) {
  const bool applies =
      rule.type == OptimizerType::kRowwiseAdagrad && rule.decay_mode == WeightDecayMode::kL2;
  return applies ? rule.decay : 0.0F;
}

/// Row-wise Adagrad, once the row's state is known.
struct RowStep {
  float keep, rate;

  ROWSTOW_SHARED float operator()(float weight, float gradient) const {
    return keep * weight - rate * gradient;
  }
};

ROWSTOW_SHARED RowStep row_step(float state, const Rule& rule, const Rates& rates) {
  const bool decoupled = rule.decay_mode == WeightDecayMode::kDecoupled;
  return {decoupled ? 1 - rates.learning_rate * rule.decay : 1.0F,
          rates.learning_rate / (sqrtf(state) + rule.epsilon)};
}

/// By shard.
struct PrepareRates {
  Grid grid;
  const ShardView* shards;
  Rates* rates;
  /// Negative to keep each table's own.
  double learning_rate;
  double factor;
  int64_t step;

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
                unbias(rule.beta2)};
  }

 private:
  /// By squaring, because `pow` differs between devices.
  ROWSTOW_SHARED float unbias(double beta) const {
    double power = 1;
    for (int64_t rest = step; rest > 0; rest /= 2, beta *= beta) {
      if (rest % 2 == 1) power *= beta;
    }
    return static_cast<float>(1 / (1 - power));
  }
};

}  // namespace rowstow::ops
