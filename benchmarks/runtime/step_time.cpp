// Calibrates on the CPU, and predicts plans that the fit never saw. Exits 1 if a target is missed.
//
// A shared machine has slow spells, so one of these plans is timed after each of the calibration's
// trials, and a plan's time is the fastest of its runs. They come from a generator of this file's.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <random>

#include "rowstow/calibration/calibrate.hpp"
#include "rowstow/planner/check.hpp"
#include "rowstow/planner/planner.hpp"

using namespace rowstow;

namespace {

constexpr int kModels = 20, kPlansOfModel = 4;

struct Unseen {
  Spec spec;
  Plan plan;
  std::vector<double> runs;
  double predicted = 0;

  double measured() const { return std::ranges::min(runs); }
};

class Generator {
 public:
  Spec model(OptimizerType optimizer) {
    Spec spec{.training = {.global_batch_size = 128 * between(4, 23), .optimizer = {optimizer}}};
    for (int left = between(2, 9); left > 0; --left) {
      spec.tables.push_back({.name = fmt::format("t{}", left),
                             .num_embeddings = between(5'000, 80'000),
                             .embedding_dim = one_of({16, 24, 32, 48, 64, 96, 128}),
                             .pooling = one_of({Pooling::kSum, Pooling::kMean}),
                             .pooling_factor = 1 + std::exponential_distribution(1.0 / 8)(engine_),
                             .access = Access{.zipf = between(70, 125) / 100.0}});
    }
    return spec;
  }

  Unseen plan_of(Spec spec, int ranks) {
    using enum ShardingType;
    spec.topology = make_topology("h100-80gb", ranks);
    const int cached_halves = between(0, 2);
    for (Table& table : spec.tables) {
      const ShardingType type =
          ranks == 1 ? kTableWise : one_of({kTableWise, kRowWise, kColumnWise});
      Constraints& forced = table.constraints;
      forced.sharding_types = {type};
      forced.compute_kernels = {ComputeKernel::kFused};
      forced.exchanges = {ranks > 1 && between(0, 2) == 0 ? Exchange::kRows : Exchange::kPooled};
      if (type == kTableWise) forced.ranks = {between(0, ranks - 1)};
      if (type == kColumnWise) forced.min_partition = table.embedding_dim / 2;
      if (between(0, 1) >= cached_halves) continue;
      forced.compute_kernels = {ComputeKernel::kFusedUvmCaching};
      forced.cache_load_factor = between(20, 60) / 100.0;
    }
    PlanResult result = plan(spec, {.proposer = make_proposer("greedy")});
    if (!result.found()) throw InputError(result.diagnosis.reason);
    return {std::move(spec), std::move(result.plan)};
  }

 private:
  int between(int low, int high) { return std::uniform_int_distribution(low, high)(engine_); }
  template <class Value>
  Value one_of(std::initializer_list<Value> values) {
    return values.begin()[engine_() % values.size()];
  }

  std::mt19937_64 engine_{0};
};

double quantile(std::vector<double> values, double share) {
  std::ranges::sort(values);
  return values[static_cast<std::size_t>(share * static_cast<double>(values.size()))];
}

bool print_target(const std::string& name, double figure, const char* target, bool met) {
  fmt::print("| {} | {:.1f}% | {} |{}\n", name, 100 * figure, target, met ? "" : " MISSED");
  return met;
}

bool report(const std::vector<Unseen>& plans) {
  std::vector<double> errors, noise;
  std::map<std::string, std::vector<double>> signed_errors;
  int pairs = 0, right = 0;
  for (std::size_t i = 0; i < plans.size(); ++i) {
    const Unseen& own = plans[i];
    const double error = own.predicted / own.measured() - 1;
    errors.push_back(std::abs(error));
    noise.push_back(std::abs(own.runs.front() / own.runs.back() - 1));
    signed_errors[fmt::format("on {} ranks", own.spec.topology.world_size)].push_back(error);
    signed_errors[fmt::format("with {}", name_of(own.spec.training.optimizer.type))].push_back(
        error);
    for (const Unseen& other : std::span(plans).subspan(i - i % kPlansOfModel, kPlansOfModel)) {
      if (other.measured() <= 1.1 * own.measured()) continue;
      ++pairs;
      right += own.predicted < other.predicted ? 1 : 0;
    }
  }
  fmt::print(
      "{} unseen plans; nine in ten are within {:.1f}%. Two runs of one plan differ by {:.1f}% at "
      "the median.\n\n| | Measured | Target |\n|---|---|---|\n",
      plans.size(), 100 * quantile(errors, 0.9), 100 * quantile(noise, 0.5));
  const double median = quantile(errors, 0.5), picked = static_cast<double>(right) / pairs;
  bool met = print_target("Median error", median, "10%", median <= 0.1);
  met &= print_target(fmt::format("The faster is picked, of {} pairs over 10% apart", pairs),
                      picked, "90%", picked >= 0.9);
  for (const auto& [group, values] : signed_errors) {
    const double bias = quantile(values, 0.5);
    met &= print_target("Bias " + group, bias, "5%", std::abs(bias) < 0.05);
  }
  return met;
}

bool run() {
  using enum OptimizerType;
  Generator generator;
  std::vector<Unseen> plans;
  for (int m = 0; m < kModels; ++m) {
    const Spec model = generator.model(std::array{kSgd, kAdagrad, kRowwiseAdagrad, kAdam}[m % 4]);
    for (int i = 0; i < kPlansOfModel; ++i) plans.push_back(generator.plan_of(model, 1 + i % 2));
  }

  std::size_t turn = 0;
  const auto time_next = [&](double) {
    Unseen& next = plans[turn++ % plans.size()];
    const driver::RunOptions options{.steps = 15,
                                     .warmup = 20,
                                     .backend = driver::Backend::kCpu,
                                     .threads = 1,
                                     .checksum = false};
    next.runs.push_back(driver::run(next.spec, next.plan, options).step_ms);
  };
  const Topology machine =
      calibration::calibrate(
          {.backend = driver::Backend::kCpu, .ranks = 2, .threads = 1, .progress = time_next})
          .topology;
  fmt::print("Calibrated on {}, with a median error of {:.1f}%.\n", machine.timing.calibrated_on,
             100 * machine.timing.fit_error);
  for (Unseen& own : plans) {
    const int ranks = own.spec.topology.world_size;
    own.spec.topology = machine;
    own.spec.topology.world_size = own.spec.topology.local_world_size = ranks;
    own.predicted = check(own.spec, own.plan, *make_cost_model(own.spec)).cost_ms;
  }
  return report(plans);
}

}  // namespace

int main() {
  try {
    return run() ? 0 : 1;
  } catch (const Error& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return 2;
  }
}
