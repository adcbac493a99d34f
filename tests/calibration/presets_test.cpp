// Derives the GPU presets' timing from published measurements. A change to the native model that
// moves a coefficient fails here, and the failure shows the value to write.

#include <algorithm>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "rowstow/calibration/fit.hpp"
#include "rowstow/planner/planner.hpp"
#include "rowstow/spec/internal/device_fields.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"

using namespace rowstow;
using namespace rowstow::calibration;
using enum TimeTerm;

namespace {

const nlohmann::json& published() {
  static const auto document = nlohmann::json::parse(
      testing::read_text(testing::source_path("tests/data/published_timings.json")));
  return document;
}

/// Where the fit starts. Eleven kernel times cannot settle every coefficient, so the ratios between
/// those that always act together are assumptions.
Timing assumed() {
  return {.step_us = 60,
          .shard_us = 1,
          .collective_us = 8,
          .message_us = 0.2,
          .network_us = 40,
          .routed_id_bytes = 32,
          .bag_bytes = 16,
          .sorted_id_bytes = 400,
          .sorted_row_bytes = 0,
          .lookup_id_bytes = 16,
          .gradient_id_bytes = 16,
          .updated_row_bytes = 32,
          .rounding_bytes = 1,
          .cached_id_bytes = 300,
          .probe_bytes = 10000,
          .miss_bytes = 256,
          .first_read = 1,
          .repeat_read = 0.4,
          .output = 1,
          .gradient = 1,
          .repeat_gradient = 0.4,
          .update = 1,
          .merge = 1.2,
          .host_read = 0.7,
          .host_repeat = 0.3,
          .host_write = 0.1,
          .wire = 1};
}

/// Table `i` whole on rank `i`, modulo the ranks.
Observation with_tables(Spec spec, const Table& pattern, int count, ComputeKernel kernel) {
  Plan plan;
  for (int i = 0; i < count; ++i) {
    Table& table = spec.tables.emplace_back(pattern);
    table.name = "t" + std::to_string(i);
    const Shard whole{
        i % spec.topology.world_size, {}, {table.num_embeddings, table.embedding_dim}};
    plan.tables.push_back({.name = table.name, .compute_kernel = kernel, .shards = {whole}});
    if (kernel == ComputeKernel::kFusedUvmCaching) plan.tables.back().cache_load_factor = 0.1;
  }
  return {spec, plan};
}

Observation kernel_run(const nlohmann::json& run) {
  const auto kernel =
      from_name<ComputeKernel>(run["kernel"].get<std::string>()).value_or(ComputeKernel{});
  const bool adam = run["optimizer"] == "adam";
  // The cache held every row that the benchmark touched.
  const Access access{.unique_lookups = run["distinct"].get<double>() / 10,
                      .miss_curve = {{0, 1}, {0.1, 0}}};
  Observation observation =
      with_tables({.topology = make_topology("h100-80gb", 1),
                   .training = {.batch_size = 104857,
                                .optimizer = {adam ? OptimizerType::kAdam : OptimizerType::kSgd}}},
                  {.num_embeddings = run["rows"],
                   .embedding_dim = 128,
                   .pooling = Pooling::kNone,
                   .access = access},
                  10, kernel);
  observation.measurements = {{{kPrefetch, kLookup}, run["forward"]}};
  // FBGEMM sorts the ids in its backward pass. It leaves a cached table's Adam state in host
  // memory, so that one time says nothing about a cache whose lines hold the state.
  if (!adam || kernel != ComputeKernel::kFusedUvmCaching) {
    observation.measurements.push_back({{kInput, kUpdate}, run["backward"]});
  }
  return observation;
}

/// Each rank sends the pooled output of a table of these columns, `bytes` in all.
Observation all_to_all(const std::string& preset, int gpus, Bytes bytes, double us,
                       int columns = 4) {
  Observation observation =
      with_tables({.topology = make_topology(preset, gpus),
                   .training = {.batch_size = bytes / 4 / columns / gpus}},
                  {.num_embeddings = 1, .embedding_dim = columns}, gpus, ComputeKernel::kFused);
  observation.measurements = {{{kForwardComms}, us / 1000}};
  return observation;
}

double median_size(std::vector<double> errors) {
  for (double& error : errors) error = std::abs(error);
  std::ranges::sort(errors);
  return errors[errors.size() / 2];
}

}  // namespace

TEST_CASE("the presets' timing is the fit to the published measurements") {
  std::vector<Observation> runs;
  for (const auto& run : published()["kernels"]) runs.push_back(kernel_run(run));
  const Fit kernels = fit_timing(runs, assumed());
  CHECK(median_size(kernels.errors) < 0.02);
  for (double error : kernels.errors) CHECK(std::abs(error) < 0.15);

  for (const std::string& preset : preset_names()) {
    Timing expected = kernels.timing;
    const std::string model = preset.substr(0, preset.find('-'));
    if (published()["all_to_all"].contains(model)) {
      std::vector<Observation> messages;
      for (const auto& curve : published()["all_to_all"][model].items()) {
        for (std::size_t i = 0; i < curve.value().size(); ++i) {
          messages.push_back(all_to_all(preset, std::stoi(curve.key()), published()["bytes"][i],
                                        curve.value()[i]));
        }
      }
      Timing bare = expected;
      bare.merge = 0;  // nccl-tests only moves the bytes
      const Fit links =
          fit_timing(messages, bare, {&Timing::collective_us, &Timing::message_us, &Timing::wire});
      INFO(preset << " is off by " << median_size(links.errors) << " at the median");
      CHECK(median_size(links.errors) < 0.2);
      expected = links.timing;
      expected.merge = kernels.timing.merge;
    } else {
      // Borrowed from the nearest card. The GB200's rate is itself that of an all-to-all.
      const Timing like = make_topology(model == "gb200" ? "b200-180gb" : "h100-80gb", 1).timing;
      expected.collective_us = like.collective_us;
      expected.message_us = like.message_us;
      expected.wire = model == "gb200" ? 1 : like.wire;
    }
    const Timing shipped = make_topology(preset, 1).timing;
    for (const auto& field : internal::kTimingFields) {
      INFO(preset << ": " << field.key);
      CHECK(shipped.*field.coefficient ==
            Approx(expected.*field.coefficient).epsilon(0.01).margin(0.001));
    }
  }
}

TEST_CASE("the network terms predict published all-to-alls across hosts and racks", "[network]") {
  const auto document = nlohmann::json::parse(
      testing::read_text(testing::source_path("tests/data/all_to_all_multihost.json")));
  std::vector<double> errors;
  for (const auto& point : document["points"]) {
    Observation sent = all_to_all(point[0], point[1], point[2], point[3], /*columns=*/64);
    sent.spec.topology.timing.merge = 0;  // these benchmarks only move the bytes
    const double ms = check(sent.spec, sent.plan).ranks.at(0).cost[kForwardComms];
    errors.push_back(ms / sent.measurements[0].ms - 1);
    std::printf("%s: %+.0f%%\n", point.dump().c_str(), 100 * errors.back());
    CHECK(std::abs(errors.back()) < (point[2] < 16 * kMiB ? 0.35 : 0.15));
  }
  std::printf("median error: %.1f%%\n", 100 * median_size(errors));
  CHECK(median_size(errors) < 0.1);
}
