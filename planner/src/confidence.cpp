// How an answer holds up when the figures that it rests on are wrong.

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "find.hpp"
#include "rowstow/spec/zipf.hpp"

namespace rowstow::internal {
namespace {

using enum Assumption;

/// The sizes of change that are tried.
constexpr std::array kChanges{0.01, 0.02, 0.03, 0.05, 0.07, 0.1,  0.15, 0.2,
                              0.25, 0.3,  0.4,  0.5,  0.6,  0.75, 1.0};
constexpr double kLargestDecrease = 0.75;
constexpr double kLargestSkewChange = 0.5;
/// So many plans are needed that each gets a short search.
constexpr double kProbeEffort = 0.02;
/// The pessimistic answer is looked for at up to this many times the devices or the price.
constexpr double kPessimisticReach = 3;

/// The sign of a change for the worse.
double harm_of(Assumption assumption) { return assumption == kPooling ? 1 : -1; }

double doubt_in(Assumption assumption, const Scenario& scenario) {
  const Timing& timing = scenario.spec.topology.timing;
  switch (assumption) {
    case kIdSkew: return 0.05;
    case kPooling: return 0.1;
    case kHostMemory: return scenario.host_memory_guessed ? 0.25 : 0;
    case kLinkRates: return 0.15;
    case kKernelSpeed: break;
  }
  return timing.calibrated_on.empty() ? 0.15 : std::clamp(timing.fit_error, 0.01, 0.5);
}

/// A measured curve keeps its shape, and moves as the curve of the Zipf law that fits it does.
void shift_skew(const Spec& spec, Table& table, double change) {
  const double exponent = zipf_of(spec, table).exponent();
  const double shifted = std::clamp(exponent + change, 0.0, std::max(exponent, 4.0));
  if (!table.access || table.access->zipf) {
    if (shifted != exponent) table.access = Access{.zipf = shifted};
    return;
  }
  Access& access = *table.access;
  const double lookups = profiled_lookups(spec, table);
  const std::int64_t rows = access.num_embeddings.value_or(id_count(table));
  const MissCurve before = zipf_miss_curve(rows, lookups, exponent);
  const MissCurve after = zipf_miss_curve(rows, lookups, shifted);
  access.unique_lookups =
      std::min({access.unique_lookups * after.unique_lookups() / before.unique_lookups(), lookups,
                static_cast<double>(rows)});
  access.distinct_ids.clear();
  double ceiling = 1;
  for (MissPoint& point : access.miss_curve) {
    const double modelled = before.miss_share(point.load_factor);
    if (modelled > 0) point.miss_share *= after.miss_share(point.load_factor) / modelled;
    point.miss_share = ceiling = std::min(ceiling, point.miss_share);
  }
}

void scale_pooling(Table& table, double factor) {
  const double total = total_pooling_factor(table);
  if (table.access && !table.access->zipf && !table.access->pooling_factor && total > 0) {
    table.access->pooling_factor = total;
  }
  if (table.features.empty()) table.pooling_factor *= factor;
  for (Feature& feature : table.features) feature.pooling_factor *= factor;
  if (auto& most = table.max_pooling_factor) *most *= std::max(factor, 1.0);
}

void change_figure(Spec& spec, Assumption assumption, double change) {
  const double factor = 1 + change;
  Topology& topology = spec.topology;
  const auto scale_size = [&](std::optional<Bytes>& size) {
    if (size) size = std::llround(static_cast<double>(*size) * factor);
  };
  const auto scale_rates = [&](std::initializer_list<BytesPerSecond Bandwidths::*> rates) {
    for (const auto rate : rates) {
      topology.bandwidth.*rate *= factor;
      for (DeviceOverride& device : topology.devices) device.bandwidth.*rate *= factor;
    }
  };
  switch (assumption) {
    case kIdSkew:
      for (Table& table : spec.tables) shift_skew(spec, table, change);
      break;
    case kPooling:
      for (Table& table : spec.tables) scale_pooling(table, factor);
      break;
    case kHostMemory:
      scale_size(topology.ddr_per_host);
      scale_size(topology.ddr_per_rank);
      for (DeviceOverride& device : topology.devices) scale_size(device.ddr_per_rank);
      break;
    case kLinkRates:
      scale_rates({&Bandwidths::host_link, &Bandwidths::intra_host, &Bandwidths::inter_host});
      break;
    case kKernelSpeed:
      scale_rates({&Bandwidths::hbm, &Bandwidths::ddr});
      topology.peak_flops *= factor;
      topology.timing.dense_us /= factor;
      spec.training.dense_ms /= factor;
      break;
  }
}

/// Absent if the changed spec is not valid.
std::optional<bool> passes_with(Scenario scenario, Assumption assumption, double change,
                                const Question& question, const PlanOptions& options) {
  if (!scenario.has_spec) return std::nullopt;
  change_figure(scenario.spec, assumption, change);
  try {
    validate(scenario.spec);
  } catch (const InputError&) {
    return std::nullopt;
  }
  if (is_hopeless(scenario.spec, question)) return false;
  if (scenario.feasible()) {
    if (auto kept = with_plan(scenario, scenario.result.plan, options)) {
      scenario.result = *std::move(kept);
      judge(scenario, question);
      if (scenario.passes()) return true;
    }
  }
  plan_scenario(scenario, question, options);
  return scenario.passes();
}

/// The smallest change with this sign under which `flips` holds. A larger one is taken to flip too.
template <class Flips>
std::optional<double> smallest_change(Assumption assumption, double sign, Flips flips) {
  const double most = assumption == kIdSkew ? kLargestSkewChange : sign < 0 ? kLargestDecrease : 1;
  const auto* const last = std::ranges::find(kChanges, most);
  if (!flips(sign * *last)) return std::nullopt;
  return sign * *std::partition_point(kChanges.begin(), last,
                                      [&](double size) { return !flips(sign * size); });
}

/// In doubts: below 1, the figure alone may well make the answer fail.
double safety_of(const Sensitivity& sensitivity) {
  return sensitivity.worse ? std::abs(*sensitivity.worse) / std::max(sensitivity.doubt, 1e-3)
                           : HUGE_VAL;
}

class Assessor {
 public:
  Assessor(const Findings& findings, const Question& question, const SpecMaker& maker,
           const Scenario& start)
      : findings_(findings),
        question_(question),
        maker_(maker),
        start_(start),
        answer_(outcome_of(question, findings.answer)),
        value_(answer_.value.value_or(0)) {
    result_.least_move = findings.least_move;
    for (Assumption assumption : all_values<Assumption>()) {
      if (assumption == kHostMemory && question.find == Goal::kLeastHostMemory) continue;
      result_.sensitivities.push_back({assumption, doubt_in(assumption, findings.holder)});
    }
  }

  Confidence run(PlanOptions options) {
    options.search.effort = std::min(options.search.effort, kProbeEffort);
    std::vector<Sensitivity>& sensitivities = result_.sensitivities;
    plan_each(2 + 2 * sensitivities.size(), "assumptions", options,
              [&](std::size_t i, const PlanOptions& each) {
                const bool worse = i % 2 == 0;
                if (i < 2) {
                  (worse ? result_.pessimistic : result_.optimistic) = outcome(worse, each);
                } else {
                  probe(sensitivities[i / 2 - 1], worse, each);
                }
              });
    std::ranges::stable_sort(sensitivities, {}, safety_of);
    const double loss = std::abs(result_.pessimistic.value.value_or(HUGE_VAL) - value_);
    result_.level = safety_of(sensitivities.front()) <= 1 ? Level::kLow
                    : loss > 0.05 * value_                ? Level::kMedium
                                                          : Level::kHigh;
    return result_;
  }

 private:
  void probe(Sensitivity& sensitivity, bool worse, const PlanOptions& options) const {
    const Assumption assumption = sensitivity.assumption;
    if (worse) {
      sensitivity.worse = smallest_change(assumption, harm_of(assumption), [&](double change) {
        return passes_with(findings_.holder, assumption, change, question_, options) == false;
      });
      return;
    }
    std::vector<Scenario> rivals = findings_.rivals;
    if (assumption == kLinkRates || assumption == kKernelSpeed) {
      // Speed makes no room. Such a rival could only pass by the luck of the search.
      std::erase_if(rivals, [](const Scenario& rival) {
        return !rival.failure.empty() && !rival.feasible();
      });
      if (!question_.max_cost_ms && !question_.min_samples_per_s) return;
    }
    // A rival that fails under one change is not tried under a smaller one.
    sensitivity.better = smallest_change(assumption, -harm_of(assumption), [&](double change) {
      const auto first = std::ranges::find_if(rivals, [&](const Scenario& rival) {
        return passes_with(rival, assumption, change, question_, options) == true;
      });
      if (first == rivals.end()) return false;
      rivals.erase(rivals.begin(), first);
      return true;
    });
  }

  /// The answer's devices or price, had it filled its host.
  double whole_hosts_value() const {
    const Scenario& best = findings_.holder;
    const double devices = question_.find == Goal::kCheapest ? best.devices_paid_for() : value_;
    return value_ * std::max(1.0, best.spec.topology.host_capacity() / std::max(devices, 1.0));
  }

  Outcome outcome(bool worse, const PlanOptions& options) const {
    const auto change = [&](Scenario& scenario) {
      for (const Sensitivity& each : result_.sensitivities) {
        const double size = (worse ? 1 : -1) * doubt_in(each.assumption, scenario);
        change_figure(scenario.spec, each.assumption, harm_of(each.assumption) * size);
      }
      validate(scenario.spec);
    };
    // What failed will not pass under worse figures, and what passed will pass under better ones.
    double least = value_;
    for (const Scenario& tried : findings_.candidates) {
      const Topology& topology = tried.spec.topology;
      if (question_.find != Goal::kCheapest || !tried.passes()) continue;
      least = std::min(least, topology.price_per_device_hour.value_or(0) * topology.world_size);
    }
    const Retrial retrial{change, worse ? least : 0,
                          worse ? kPessimisticReach * whole_hosts_value() : value_};
    Outcome found = find_again(question_, maker_, start_, options, retrial);
    const bool counts = question_.find == Goal::kCheapest || question_.find == Goal::kFewestDevices;
    if (!found.value) {
      if (question_.find == Goal::kCheapest) {
        found.summary = fmt::format("nothing up to ${:.2f} an hour", retrial.most);
      } else if (counts) {
        found.summary = fmt::format("none of up to {:.0f} devices",
                                    std::min<double>(retrial.most, question_.max_devices));
      }
      return worse ? found : answer_;
    }
    // The short search may land on the wrong side of the answer.
    const bool less_is_better = counts || question_.find == Goal::kLeastHostMemory;
    const double harm = (*found.value - value_) * (less_is_better ? 1 : -1);
    return (worse ? harm > 0 : harm < 0) ? found : answer_;
  }

  const Findings& findings_;
  const Question& question_;
  const SpecMaker& maker_;
  const Scenario& start_;
  Outcome answer_;
  double value_;
  Confidence result_;
};

}  // namespace

Confidence confidence_in(const Findings& findings, const Question& question, const SpecMaker& maker,
                         const Scenario& start, const PlanOptions& options) {
  return Assessor(findings, question, maker, start).run(options);
}

}  // namespace rowstow::internal
