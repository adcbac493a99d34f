#pragma once

#include <vector>

#include "rowstow/cost_model/cost_model.hpp"

namespace rowstow::calibration {

/// The time that the slowest rank spent on some terms. Without terms, the whole step's.
struct Measurement {
  std::vector<TimeTerm> terms;
  double ms = 0;
};

/// A valid plan under the `native` model, and what it took. The spec's own `timing` is not used.
struct Observation {
  Spec spec;
  Plan plan;
  std::vector<Measurement> measurements;
};

using Coefficient = double Timing::*;

struct Fit {
  Timing timing;
  /// Predicted over measured, less 1, for each measurement in order.
  std::vector<double> errors;
};

/// The non-negative coefficients with the least relative error, heeding outliers little. Only the
/// `free` ones change, all if none is named, and those that the observations leave open stay near
/// `start`.
Fit fit_timing(const std::vector<Observation>& observations, const Timing& start,
               const std::vector<Coefficient>& free = {});

}  // namespace rowstow::calibration
