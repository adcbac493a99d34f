// Fits the dense model's three coefficients to MLPerf's steps, and prints the error on each kind of
// system when it is left out of the fit.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <map>
#include <nlohmann/json.hpp>

#include "rowstow/cost_model/step_time.hpp"
#include "rowstow/planner/check.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"

using namespace rowstow;

namespace {

/// The weights of the bottom MLP, three cross layers of rank 512, and the top MLP.
constexpr std::int64_t kDcnParameters = 13 * 512 + 512 * 256 + 256 * 128 + 3 * 2 * 3456 * 512 +
                                        3456 * 1024 + 1024 * 1024 + 1024 * 512 + 512 * 256 + 256;

/// A card without a preset takes the nearest one, with its own nominal peak and HBM rate.
Topology mlperf_cluster(const std::string& card, int hosts, int gpus_per_host) {
  const std::map<std::string, std::string> presets{
      {"A100", "a100-80gb"},      {"H100", "h100-80gb"},   {"H100 PCIe", "h100-80gb"},
      {"H200", "h200-141gb"},     {"B200", "b200-180gb"},  {"B300", "b200-180gb"},
      {"H200 NVL", "h200-141gb"}, {"GB200", "gb200-nvl72"}};
  Topology topology = make_topology(presets.at(card), hosts * gpus_per_host);
  if (card == "H200 NVL") topology.peak_flops = 835e12;
  if (card == "H100 PCIe") {
    topology.peak_flops = 756e12;
    topology.bandwidth.hbm = 0.8 * 2000e9;
    topology.bandwidth.intra_host = make_topology("a10-24gb", 1).bandwidth.intra_host;
  }
  return topology;
}

/// As the published plan has it. No plan for 2 or 4 hosts is known, so that for 8 is folded.
TablePlan mlperf_table_plan(const Table& table, const nlohmann::json& plan,
                            const Topology& topology) {
  TablePlan result{.name = table.name};
  if (!plan["model_parallel"].contains(table.name)) {
    result.sharding_type = ShardingType::kDataParallel;
    result.compute_kernel = ComputeKernel::kDense;
    for (int rank = 0; rank < topology.world_size; ++rank) {
      result.shards.push_back({rank, {}, {table.num_embeddings, table.embedding_dim}});
    }
    return result;
  }
  const int bucket = plan["bucket"] == "host" ? topology.local_world_size : 1;
  const auto buckets = plan["model_parallel"][table.name].get<std::vector<int>>();
  for (int rank = 0; rank < topology.world_size; ++rank) {
    const auto holds = [&](int b) {
      return b * bucket % topology.world_size == rank / bucket * bucket;
    };
    if (std::ranges::any_of(buckets, holds)) result.shards.push_back({rank});
  }
  const std::int64_t parts = std::ssize(result.shards);
  const std::int64_t block = (table.num_embeddings + parts - 1) / parts;
  for (std::int64_t i = 0; i < parts; ++i) {
    const std::int64_t first = std::min(i * block, table.num_embeddings);
    result.shards[i].offset.rows = first;
    result.shards[i].size = {std::min(block, table.num_embeddings - first), table.embedding_dim};
  }
  if (parts > 1) {
    result.sharding_type = ShardingType::kRowWise;
    result.row_order = RowOrder::kScrambled;
  }
  return result;
}

struct MlperfRun {
  Spec spec;
  EmbeddingTimes times;
  double measured_ms = 0;
};
/// By card and number of GPUs.
using Kinds = std::map<std::string, std::vector<MlperfRun>>;

Kinds mlperf_kinds() {
  const auto data = nlohmann::json::parse(
      testing::read_text(testing::source_path("tests/data/mlperf_dlrm_dcnv2.json")));
  Kinds kinds;
  for (const auto& run : data["runs"]) {
    Spec spec{.topology = mlperf_cluster(run[2], run[3], run[4]),
              .training = {.global_batch_size = run[5].get<std::int64_t>(),
                           .optimizer = {OptimizerType::kAdagrad},
                           .dense = Dense{6.0 * kDcnParameters, kDcnParameters}}};
    const std::string layout = run[3].dump() + "x" + run[4].dump();
    const auto& published_plan = data["plans"][data["plans"].contains(layout) ? layout : "8x8"];
    Plan plan;
    for (std::size_t i = 0; i < data["rows"].size(); ++i) {
      Table& table = spec.tables.emplace_back(Table{
          .name = std::to_string(i), .num_embeddings = data["rows"][i], .embedding_dim = 128});
      table.output_data_type = DataType::kFp16;
      table.pooling_factor = data["ids_per_sample"][i];
      table.access = Access{.zipf = 1.05};
      plan.tables.push_back(mlperf_table_plan(table, published_plan, spec.topology));
    }
    const Evaluation rated = check(spec, plan);
    REQUIRE(rated.valid());
    EmbeddingTimes times{rated.cost_ms, rated.cost_ms};
    for (const RankEstimate& rank : rated.ranks) {
      times.exchange_ms = std::max(times.exchange_ms, rank.cost[TimeTerm::kForwardComms] +
                                                          rank.cost[TimeTerm::kBackwardComms]);
    }
    REQUIRE(step_ms_of(spec, times) == Approx(rated.step_ms));
    kinds[std::to_string(spec.topology.world_size) + " x " + run[2].get<std::string>()].push_back(
        {spec, times, run[6]});
  }
  return kinds;
}

struct DenseFit {
  double efficiency, us, overlap;
  /// For each kind, each run's predicted step over the measured one.
  std::map<std::string, std::vector<double>> ratios;
};

std::vector<DenseFit> dense_grid(Kinds& kinds) {
  std::vector<DenseFit> grid;
  for (int efficiency = 25; efficiency <= 80; efficiency += 5) {
    for (int us = 0; us <= 1200; us += 100) {
      for (int overlap = 0; overlap <= 100; overlap += 5) {
        DenseFit& fit = grid.emplace_back(DenseFit{efficiency / 100.0, 1.0 * us, overlap / 100.0});
        for (auto& [kind, runs] : kinds) {
          for (MlperfRun& run : runs) {
            Timing& timing = run.spec.topology.timing;
            timing.dense_efficiency = fit.efficiency;
            timing.dense_us = fit.us;
            timing.dense_overlap = fit.overlap;
            fit.ratios[kind].push_back(step_ms_of(run.spec, run.times) / run.measured_ms);
          }
        }
      }
    }
  }
  return grid;
}

/// Each kind weighs the same, however often it was submitted.
double misfit(const DenseFit& fit, const std::string& left_out) {
  double sum = 0;
  for (const auto& [kind, ratios] : fit.ratios) {
    if (kind == left_out) continue;
    for (double ratio : ratios)
      sum += std::abs(std::log(ratio)) / static_cast<double>(ratios.size());
  }
  return sum;
}

}  // namespace

TEST_CASE("the whole step predicts kinds of MLPerf system that the fit has not seen", "[mlperf]") {
  Kinds kinds = mlperf_kinds();
  const std::vector<DenseFit> grid = dense_grid(kinds);
  const auto best_without = [&](const std::string& kind) {
    return *std::ranges::min_element(grid, {},
                                     [&](const DenseFit& fit) { return misfit(fit, kind); });
  };
  std::vector<double> errors;
  for (const auto& [kind, runs] : kinds) {
    const std::vector<double> ratios = best_without(kind).ratios.at(kind);
    const auto [low, high] = std::ranges::minmax(ratios);
    std::printf("%-14s %2zu runs: %+.0f%% to %+.0f%%\n", kind.c_str(), runs.size(), 100 * (low - 1),
                100 * (high - 1));
    errors.push_back(std::max(1 - low, high - 1));
    INFO(kind);
    // A missed target, as docs/whatif.md states: that machine's link rate is not published.
    if (!kind.ends_with("PCIe")) CHECK(errors.back() < 0.25);
  }
  std::ranges::sort(errors);
  const DenseFit all = best_without({});
  std::printf("median %.1f%%; fitted to all: efficiency %g, %g us, overlap %g\n",
              100 * errors[errors.size() / 2], all.efficiency, all.us, all.overlap);
  CHECK(errors[errors.size() / 2] < 0.1);
  CHECK(Timing{}.dense_efficiency == Approx(all.efficiency).margin(0.051));
  CHECK(Timing{}.dense_us == Approx(all.us).margin(101));
  CHECK(Timing{}.dense_overlap == Approx(all.overlap).margin(0.101));
}
