// usage: example_drift FOLDER
// Follows a workload that drifts. HBM has room for one of two pruned tables and a cache for the
// other, and the traffic moves from one to the other. After each period the runtime says what it
// saw; the tables are planned again from that, and a checkpoint carries them into the new plan.

#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>

#include "rowstow/planner/replan.hpp"
#include "rowstow/runtime/runtime.hpp"
#include "rowstow/spec/io.hpp"

namespace {

constexpr int kBatch = 2048, kIds = 400'000, kSteps = 150;

constexpr const char* kSpec = R"({
  "topology": {"hardware": "a10-24gb", "world_size": 1, "hbm": "48 MiB", "reserved_hbm": 0},
  "training": {"batch_size": 2048, "optimizer": "sgd"},
  "defaults": {"num_embeddings": 400000, "embedding_dim": 64, "max_pooling_factor": 8,
               "pruning": {"physical_rows": 100000, "interval": 25, "sample_interval": 1}},
  "tables": [{"name": "music", "pooling_factor": 8, "access": {"zipf": 0.8}},
             {"name": "video", "pooling_factor": 1, "access": {"zipf": 1.3}}]})";

struct Traffic {
  int ids_per_sample;
  double exponent;
};
constexpr Traffic kBusy{8, 0.8}, kQuiet{1, 1.3};

/// Trains for one period, and prints and returns the bytes that a step read from host memory.
double train(rowstow::Runtime& runtime, const std::array<Traffic, 2>& tables) {
  std::vector<std::int64_t> ids, offsets;
  std::mt19937_64 random(runtime.step());
  const rowstow::Buffer matrix(runtime.device(), runtime.layout().output_bytes);
  for (int step = 0, sent = 0; step < kSteps; ++step) {
    for (; sent < kSteps && runtime.in_flight() < runtime.window(); ++sent) {
      ids.clear();
      offsets = {0};
      for (const Traffic table : tables) {
        const double power = 1 - table.exponent;
        std::uniform_real_distribution<double> area(1, std::pow(kIds, power));
        for (int i = 1; i <= kBatch * table.ids_per_sample; ++i) {
          ids.push_back(static_cast<std::int64_t>(std::pow(area(random), 1 / power)) - 1);
          if (i % table.ids_per_sample == 0) offsets.push_back(std::ssize(ids));
        }
      }
      runtime.prefetch({.ids = ids, .offsets = offsets});
    }
    // The embeddings are their own gradient: the loss is half their squared length.
    runtime.forward(matrix.data());
    runtime.backward(matrix.data(), {.learning_rate = 1e-4});
  }
  runtime.synchronize();
  rowstow::TableCounters sum;
  for (const rowstow::TableCounters& table : runtime.counters().tables) sum += table;
  const double bytes = static_cast<double>(sum.bytes_from_host) / kSteps;
  std::printf(
      "  trained to step %lld: %.0f%% of lookups had their own row, and a step read %.0f KiB from "
      "host memory\n",
      static_cast<long long>(runtime.step()), 100 - 100.0 * sum.shared_lookups / sum.lookups,
      bytes / 1024);
  return bytes;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) return std::fputs("usage: example_drift FOLDER\n", stderr), 2;
  const std::filesystem::path folder = argv[1];
  rowstow::Spec spec = rowstow::parse_spec(kSpec);
  rowstow::Plan plan = rowstow::plan(spec).plan;
  std::vector<double> host_bytes;
  for (int period = 0; period < 3; ++period) {
    std::printf("Period %d: %s is busy\n", period + 1, period == 0 ? "music" : "video");
    for (std::size_t t = 0; t < plan.tables.size(); ++t) {
      const rowstow::Table& table = spec.tables[t];
      std::printf("  %s, planned for %.1f ids a sample at Zipf %.2f: %s", table.name.c_str(),
                  table.pooling_factor, *table.access->zipf,
                  std::string(name_of(plan.tables[t].compute_kernel)).c_str());
      if (const auto factor = plan.tables[t].cache_load_factor) std::printf(" at %.2f", *factor);
      std::printf("\n");
    }
    rowstow::Runtime runtime(spec, plan);
    if (period > 0) runtime.load(folder / "checkpoint");
    host_bytes.push_back(
        train(runtime, period == 0 ? std::array{kBusy, kQuiet} : std::array{kQuiet, kBusy}));
    // The first period starts afresh, and replaces what an earlier run of this example left.
    runtime.save(folder / "checkpoint", {}, {.overwrite = period == 0});

    // The same as `rowstow plan observed.json --from plan.json`.
    spec = runtime.observed_spec();
    rowstow::save_spec(spec, folder / "observed.json");
    rowstow::save_plan(plan, folder / "plan.json");
    plan = rowstow::replan(spec, plan).result.plan;
  }
  const double saving = host_bytes[1] / host_bytes[2];
  std::printf("For the same traffic, the new plan reads %.0f times less from host memory\n",
              saving);
  return saving > 2 ? 0 : 1;
}
