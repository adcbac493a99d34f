// Each rank's times are linear in the coefficients, but which rank is the slowest depends on them.
// So the fit alternates between finding those ranks and a weighted least-squares solve. The
// three figures of the memory's pace multiply the others, and are searched for around that.

#include "rowstow/calibration/fit.hpp"

#include <Eigen/Core>
#include <algorithm>
#include <cmath>

#include "rowstow/cost_model/internal/memory_slowdown.hpp"
#include "rowstow/planner/check.hpp"
#include "rowstow/spec/error.hpp"
#include "rowstow/spec/internal/device_fields.hpp"

namespace rowstow::calibration {
namespace {

using internal::kTimingFields;

constexpr int kFields = kTimingFields.size();
using Vector = Eigen::Matrix<double, kFields, 1>;
using Matrix = Eigen::Matrix<double, kFields, kFields>;

constexpr int kRounds = 12;
constexpr int kSweeps = 4000;
/// A relative error above this weighs in by its size, not by its square.
constexpr double kOutlier = 0.05;
/// Doubling a coefficient is penalised like this relative error in one measurement.
constexpr double kPull = 0.01;

/// An observation's milliseconds for one unit of each coefficient.
class Slopes {
 public:
  Slopes(const Observation& observation, bool overlaps)
      : touched_bytes_(internal::touched_bytes(observation.spec)),
        local_world_size_(observation.spec.topology.local_world_size) {
    Spec spec = observation.spec;
    Timing& timing = spec.topology.timing = {.overlaps = overlaps};
    for (const auto& field : kTimingFields) timing.*field.coefficient = 0;
    ranks_.resize(spec.topology.world_size);
    for (int i = 0; i < kFields; ++i) {
      timing.*kTimingFields[i].coefficient = 1;
      const auto model = make_cost_model(spec);
      const Evaluation rated = check(spec, observation.plan, *model);
      if (rated.ranks.empty()) throw InputError("cannot fit to this plan: " + rated.faults.front());
      for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
        for (std::size_t term = 0; term < kTimeTerms; ++term) {
          ranks_[rank][term][i] = rated.ranks[rank].cost.ms[term];
        }
      }
      phases_ = model->phases();
      timing.*kTimingFields[i].coefficient = 0;
    }
  }

  /// The measurement's slopes near the coefficients `at`, under the pace that `timing` has.
  Vector of(const Measurement& measurement, const Vector& at, const Timing& timing) const {
    const double slowdown = internal::memory_slowdown(timing, touched_bytes_, local_world_size_);
    Vector factors;
    for (int i = 0; i < kFields; ++i) {
      factors[i] = std::string_view(kTimingFields[i].key).ends_with("_us") ? 1 : slowdown;
    }
    return unpaced(measurement, at.cwiseProduct(factors)).cwiseProduct(factors);
  }

 private:
  Vector unpaced(const Measurement& measurement, const Vector& at) const {
    if (!measurement.terms.empty()) return slowest(measurement.terms, at);
    std::array<std::vector<TimeTerm>, kPhases> terms;
    for (TimeTerm term : all_values<TimeTerm>()) {
      terms[phases_[static_cast<std::size_t>(term)]].push_back(term);
    }
    Vector exposed = Vector::Zero();
    for (std::size_t phase = 0; phase < kOverlappedPhase; ++phase) {
      exposed += slowest(terms[phase], at);
    }
    const Vector overlapped = slowest(terms[kOverlappedPhase], at);
    return overlapped.dot(at) > exposed.dot(at) ? overlapped : exposed;
  }

  Vector slowest(const std::vector<TimeTerm>& terms, const Vector& at) const {
    Vector slowest = Vector::Zero();
    for (const auto& rank : ranks_) {
      Vector sum = Vector::Zero();
      for (TimeTerm term : terms) sum += rank[static_cast<std::size_t>(term)];
      if (sum.dot(at) >= slowest.dot(at)) slowest = sum;
    }
    return slowest;
  }

  double touched_bytes_;
  int local_world_size_;
  std::vector<std::array<Vector, kTimeTerms>> ranks_;
  std::array<std::size_t, kTimeTerms> phases_{};
};

/// A stage that is a sliver of its step may be far off without harm, so errors are taken relative
/// to the geometric mean of the two.
double scale_of(const Observation& observation, const Measurement& measurement) {
  for (const Measurement& whole : observation.measurements) {
    if (whole.terms.empty()) return std::sqrt(whole.ms * std::max(measurement.ms, whole.ms / 20));
  }
  return measurement.ms;
}

/// Minimises x'Ax/2 - b'x over the movable x >= 0, one coordinate at a time.
void descend(const Matrix& a, const Vector& b, const std::vector<int>& movable, Vector& x) {
  for (int sweep = 0; sweep < kSweeps; ++sweep) {
    for (int i : movable) x[i] = std::max(0.0, x[i] + (b[i] - a.col(i).dot(x)) / a(i, i));
  }
}

struct RatedFit {
  Fit fit;
  /// The sum of the errors' sizes, each relative to `scale_of`.
  double loss = 0;
};

RatedFit fit_linear(const std::vector<Observation>& observations, const std::vector<Slopes>& slopes,
                    const Timing& start, const std::vector<Coefficient>& free) {
  Vector prior;
  std::vector<int> movable;
  for (int i = 0; i < kFields; ++i) {
    const Coefficient coefficient = kTimingFields[i].coefficient;
    prior[i] = start.*coefficient;
    if (free.empty() || std::ranges::count(free, coefficient) > 0) movable.push_back(i);
  }
  const Vector pull = (kPull / prior.cwiseMax(0.1).array()).square();

  Vector x = prior;
  Fit fit{start};
  double loss = 0;
  for (int round = 0; round <= kRounds; ++round) {
    Matrix a = pull.asDiagonal();
    Vector b = pull.cwiseProduct(prior);
    fit.errors.clear();
    loss = 0;
    for (std::size_t i = 0; i < observations.size(); ++i) {
      for (const Measurement& measurement : observations[i].measurements) {
        const double scale = scale_of(observations[i], measurement);
        const Vector row = slopes[i].of(measurement, x, start) / scale;
        const double target = measurement.ms / scale;
        const double weight =
            round == 0 ? 1 : std::min(1.0, kOutlier / std::abs(row.dot(x) - target));
        a.noalias() += weight * row * row.transpose();
        b += weight * target * row;
        loss += std::abs(row.dot(x) - target);
        fit.errors.push_back(row.dot(x) / target - 1);
      }
    }
    if (round < kRounds) descend(a, b, movable, x);
  }
  for (int i : movable) fit.timing.*kTimingFields[i].coefficient = x[i];
  return {fit, loss};
}

}  // namespace

Fit fit_timing(const std::vector<Observation>& observations, const Timing& start,
               const std::vector<Coefficient>& free) {
  std::vector<Slopes> slopes;
  slopes.reserve(observations.size());
  for (const Observation& observation : observations) {
    slopes.emplace_back(observation, start.overlaps);
  }
  RatedFit best = fit_linear(observations, slopes, start, free);
  if (!free.empty()) return best.fit;

  Timing paced = start;
  if (paced.on_chip_bytes == 0) paced.on_chip_bytes = 16e6;
  const auto search = [&](Coefficient figure, std::initializer_list<double> values) {
    for (double value : values) {
      Timing trial = paced;
      trial.*figure = value;
      RatedFit rated = fit_linear(observations, slopes, trial, free);
      // A gain within the noise is no reason to believe in the effect.
      if (rated.loss >= 0.995 * best.loss) continue;
      best = std::move(rated);
      paced = trial;
    }
  };
  for (int pass = 0; pass < 2; ++pass) {
    search(&Timing::on_chip_saving, {0.2, 0.35, 0.5, 0.65});
    search(&Timing::crowding, {0, 0.01, 0.03, 0.07, 0.12, 0.2, 0.3});
    search(&Timing::on_chip_bytes, {2e6, 6e6, 16e6, 50e6, 150e6});
  }
  return best.fit;
}

}  // namespace rowstow::calibration
