#include "trials.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "rowstow/planner/planner.hpp"

namespace rowstow::calibration {
namespace {

using enum ComputeKernel;
using enum ShardingType;

class TrialMaker {
 public:
  TrialMaker(double scale, std::uint64_t seed) : scale_(scale), engine_(seed) {}

  Spec spec_on(const Topology& topology) {
    Spec spec{.topology = topology};
    spec.training.batch_size = std::llround(scale_ * log_uniform(128, 2048));
    spec.training.optimizer.type = one_of({OptimizerType::kSgd, OptimizerType::kAdagrad,
                                           OptimizerType::kRowwiseAdagrad, OptimizerType::kAdam});
    const int tables = one_of({1, 2, 3, 5, 8, 12});
    for (int i = 0; i < tables; ++i) {
      spec.tables.push_back(table(fmt::format("t{}", i), tables));
      constrain(spec, spec.tables.back());
    }
    return spec;
  }

 private:
  double uniform(double low, double high) {
    return std::uniform_real_distribution(low, high)(engine_);
  }
  double log_uniform(double low, double high) {
    return std::exp(uniform(std::log(low), std::log(high)));
  }
  template <class Value>
  Value one_of(std::initializer_list<Value> values) {
    return values.begin()[engine_() % values.size()];
  }

  Table table(std::string name, int tables) {
    constexpr double kWeightsInAll = 24e6;
    Table table{.name = std::move(name), .embedding_dim = one_of({8, 16, 32, 64, 128, 256})};
    const double weights = scale_ * log_uniform(0.1, 1) * kWeightsInAll / tables;
    table.num_embeddings = std::llround(weights / static_cast<double>(table.embedding_dim));
    table.data_type = one_of({DataType::kFp32, DataType::kFp32, DataType::kFp32, DataType::kFp16});
    table.pooling = one_of({Pooling::kSum, Pooling::kSum, Pooling::kMean, Pooling::kNone});
    table.pooling_factor = log_uniform(1, table.pooling == Pooling::kNone ? 6 : 32);
    table.access = Access{.zipf = uniform(0.6, 1.3)};
    return table;
  }

  void constrain(const Spec& spec, Table& table) {
    Constraints& constraints = table.constraints;
    ComputeKernel kernel = one_of({kFused, kFused, kFusedUvm, kFusedUvmCaching, kFusedUvmCaching});
    ShardingType type = kTableWise;
    if (spec.topology.world_size > 1) {
      type = one_of({kTableWise, kTableWise, kRowWise, kRowWise, kColumnWise, kDataParallel});
    }
    if (type == kDataParallel) {
      kernel = kDense;
      table.num_embeddings = 1 + table.num_embeddings / 100;
    }
    if (type == kColumnWise) constraints.min_partition = table.embedding_dim / 2;
    if (kernel == kFusedUvmCaching) {
      const double rows = miss_curve(spec, table).distinct_rows(one_of({3, 5, kWarmupSteps}));
      constraints.cache_load_factor =
          std::min(rows / static_cast<double>(table.num_embeddings), 0.9);
    }
    constraints.sharding_types = {type};
    constraints.compute_kernels = {kernel};
    const bool has_wire = spec.topology.world_size > 1 && type != kDataParallel;
    constraints.exchanges = {has_wire && uniform(0, 3) < 1 ? Exchange::kRows : Exchange::kPooled};
  }

  double scale_;
  std::mt19937_64 engine_;
};

}  // namespace

Observation random_trial(const Topology& topology, double scale, std::uint64_t seed) {
  Spec spec = TrialMaker(scale, seed).spec_on(topology);
  PlanResult result =
      plan(spec,
           {.proposer = make_proposer("greedy"), .search = {.threads = 1}, .suggest_fixes = false});
  if (!result.found()) {
    throw EnvironmentError("too little memory to calibrate: " + result.diagnosis.reason,
                           "lower --scale");
  }
  return {std::move(spec), std::move(result.plan)};
}

}  // namespace rowstow::calibration
