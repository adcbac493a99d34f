#include "rowstow/planner/whatif.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "fixtures.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"
#include "support/specs.hpp"

using namespace rowstow;
using namespace rowstow::testing;

namespace {

/// Three tables of `gib` each that must stay in HBM, on hosts of four 16 GiB devices.
Spec resident_spec(CostModelKind model, Bytes gib) {
  Spec spec = cluster(8, 4, 16 * kGiB);
  spec.cost_model = model;
  for (const char* name : {"a", "b", "c"}) {
    spec.tables.push_back(table_of(name, gib * kGiB));
    spec.tables.back().pooling_factor = 20;
    spec.tables.back().constraints.compute_kernels = {ComputeKernel::kFused};
  }
  return spec;
}

/// 40 GiB of skewed tables on one 16 GiB device.
Spec offloaded_spec(CostModelKind model) {
  Spec spec = cluster(1, 1, 16 * kGiB);
  spec.cost_model = model;
  spec.training.pipeline = Pipeline::kPrefetch;
  for (Bytes gib : {10, 30}) {
    spec.tables.push_back(table_of(fmt::format("t{}", gib), gib * kGiB));
    spec.tables.back().pooling_factor = 10;
    spec.tables.back().access = Access{.zipf = 1.05};
  }
  return spec;
}

/// By the planner alone, at full effort.
bool passes(const Spec& spec, const std::vector<std::string>& settings,
            std::optional<double> max_cost_ms = {}) {
  const PlanResult result = plan(with_settings(spec, settings), {.suggest_fixes = false});
  return result.found() && result.evaluation.cost_ms <= max_cost_ms.value_or(1e300);
}

/// The one answer's scenario, after checking its plan and that the failure beside it fails.
const Scenario& verified_answer(const Study& study) {
  REQUIRE(study.answers.size() == 1);
  const Answer& answer = study.answers[0];
  const Scenario& best = study.scenarios.at(answer.best.value_or(-1));
  const Evaluation evaluation = check(best.spec, best.result.plan);
  CHECK(evaluation.valid());
  CHECK(evaluation.cost_ms <= study.question.max_cost_ms.value_or(1e300));
  CHECK_FALSE(study.scenarios.at(answer.nearest_failure.value_or(-1)).failure.empty());
  return best;
}

std::string world(int devices) { return fmt::format("topology.world_size={}", devices); }

}  // namespace

TEST_CASE("a sweep plans every combination, and goes on past those that do not fit") {
  const Spec spec = resident_spec(each_model(), 15);
  const Study study =
      whatif(spec, {.vary = {"topology.world_size=2,4,8", "tables[*].num_embeddings=x1,x2"}});
  std::vector<bool> fits;
  for (const Scenario& scenario : study.scenarios) {
    fits.push_back(scenario.feasible());
    CHECK(scenario.spec == with_settings(spec, scenario.settings));
    if (scenario.feasible()) {
      const Evaluation evaluation = check(scenario.spec, scenario.result.plan);
      CHECK(evaluation.valid());
      CHECK(scenario.samples_per_s() ==
            Approx(1e3 * global_batch(scenario.spec) / evaluation.cost_ms));
    } else {
      CHECK_THAT(scenario.failure, mentions("short by"));
    }
  }
  CHECK(fits == std::vector{false, false, true, false, true, true});
  CHECK(study.warnings.empty());
}

TEST_CASE("the number of threads changes no scenario") {
  const Spec spec = resident_spec(CostModelKind::kTorchRec, 5);
  const Question question{.vary = {"topology.world_size=2,3,4,8"}};
  const Study one = whatif(spec, question, {.search = {.threads = 1}});
  const Study many = whatif(spec, question, {.search = {.threads = 3}});
  for (std::size_t i = 0; i < 4; ++i)
    CHECK(one.scenarios[i].result.plan == many.scenarios[i].result.plan);
}

TEST_CASE("a bad variation is refused before any planning") {
  const std::vector<std::string> vary = GENERATE(values<std::vector<std::string>>(
      {{"topology.wrld_size=8"},
       {"topology.world_size"},
       {"topology.world_size=4,"},
       {"topology.world_size=4,4"},
       {"topology.world_size=4,8,many"},
       {"topology.world_size=4,6"},
       {"topology.hardware=h100-80gb,h300"},
       {"tables[z*].num_embeddings=x2"},
       {"tables[*].num_embeddings=x2,x0"},
       {"topology.hbm=16GiB,16384MiB"},
       {"defaults.embedding_dim=64,256"},
       {"topology.world_size=4,8", "topology.world_size=12,16"},
       {"training.batch_size=8,16", "training.global_batch_size=64,128"}}));
  INFO(vary.front());
  int models_made = 0;
  const PlanOptions options{.search = {.threads = 1}, .cost_model = [&](const Spec& spec) {
                              ++models_made;
                              return make_cost_model(spec);
                            }};
  CHECK_THROWS_AS(whatif(resident_spec(CostModelKind::kTorchRec, 1), {.vary = vary}, options),
                  InputError);
  CHECK(models_made == 0);
}

TEST_CASE("a variation on which no figure depends is reported") {
  const Spec spec = with_settings(resident_spec(CostModelKind::kTorchRec, 1), {world(4)});
  const Study study = whatif(spec, {.vary = {"topology.inter_host_bandwidth=10GB/s,100GB/s",
                                             "topology.hbm_bandwidth=1000GB/s,2000GB/s"}});
  REQUIRE(study.warnings.size() == 1);
  CHECK_THAT(study.warnings[0], mentions("inter_host_bandwidth changed nothing"));
}

TEST_CASE("varying the hardware replaces the spec's device figures") {
  const Study study =
      whatif(resident_spec(CostModelKind::kTorchRec, 1),
             {.vary = {"topology.hardware=a100-40gb,h100-80gb"}, .prices = {{"A100-40GB", 2}}});
  for (const Scenario& scenario : study.scenarios) {
    const Topology preset = make_topology(scenario.spec.topology.hardware, 8);
    CHECK(scenario.spec.topology.hbm == preset.hbm);
    CHECK(scenario.spec.topology.bandwidth == preset.bandwidth);
  }
  CHECK(study.scenarios[0].usd_per_hour() == 16);
  CHECK_FALSE(study.priced);
}

TEST_CASE("miss curves, dense time and features' batches follow the batch and the rows") {
  Spec spec = offloaded_spec(CostModelKind::kTorchRec);
  spec.training.dense_ms = 3;
  spec.tables[0].features = {{"own", 1, 100}};
  Table& table = spec.tables[1];
  const MissCurve measured = miss_curve(spec, table);
  table.access =
      Access{.unique_lookups = measured.unique_lookups(), .miss_curve = measured.points()};
  const Study study =
      whatif(spec, {.vary = {"training.batch_size=x4", "tables[t30].num_embeddings=x1,x2"}});
  for (const Scenario& scenario : study.scenarios) {
    CHECK(scenario.spec.training.dense_ms == Approx(12));
    CHECK(scenario.spec.tables[0].features[0].batch_size == 400);
    // The curve came from a Zipf law, so the law at the new size is the right answer.
    Table by_law = scenario.spec.tables[1];
    by_law.access = Access{.zipf = 1.05};
    const MissCurve expected = miss_curve(scenario.spec, by_law);
    const MissCurve derived = miss_curve(scenario.spec, scenario.spec.tables[1]);
    CHECK(derived.unique_lookups() == Approx(expected.unique_lookups()).epsilon(0.05));
    CHECK(derived.misses(0.01) == Approx(expected.misses(0.01)).epsilon(0.1));
  }
}

TEST_CASE("scenarios come from JSON, and values may hold commas") {
  const auto variants = parse_variants(R"({"scenarios": [
    {"name": "big", "settings": {"topology.world_size": 16, "tables[a].num_embeddings": "x2"}},
    {"settings": ["training.optimizer=adam"]}]})");
  CHECK(variants == std::vector<Variant>{{"big", {world(16), "tables[a].num_embeddings=x2"}},
                                         {"", {"training.optimizer=adam"}}});
  CHECK_THROWS_WITH(parse_variants(R"([{"setings": {}}])"), mentions("setings"));
  CHECK_THROWS_AS(parse_variants("[]"), InputError);
  const Study study =
      whatif(resident_spec(CostModelKind::kTorchRec, 1),
             {.vary = {"tables[b].constraints.ranks=[0,1],[2]"}, .variants = variants});
  REQUIRE(study.scenarios.size() == 4);
  CHECK(study.scenarios[0].spec.tables[1].constraints.ranks == std::vector{0, 1});
  CHECK(study.scenarios[3].spec.training.optimizer.type == OptimizerType::kAdam);
}

TEST_CASE("a varied optimizer key is said to miss only the tables that set that key") {
  const SpecSource source{R"({"topology": {"hardware": "h100-80gb", "world_size": 2},
    "training": {"batch_size": 64, "optimizer": {"type": "sgd"}},
    "defaults": {"num_embeddings": 1000, "embedding_dim": 8},
    "tables": [{"name": "plain"}, {"name": "typed", "optimizer": "adagrad"},
               {"name": "rated", "optimizer": {"learning_rate": 0.5}}]})"};
  const Study study = whatif(source, {.vary = {"training.optimizer.type=sgd,adam"}});
  REQUIRE(study.warnings.size() == 1);
  CHECK(study.warnings[0].ends_with("themselves: typed"));
  SpecSource untyped = source;
  untyped.settings = {"tables[typed].optimizer=null"};
  CHECK(whatif(untyped, {.vary = {"training.optimizer.type=sgd,adam"}}).warnings.empty());
}

TEST_CASE("a study sees the sheet and the preset as they were first read") {
  const ScratchFolder folder;
  folder.write("t.csv", "name,rows,dim\na,1000,8\n");
  folder.write("own.json", read_text(source_path("configs/hardware/h100-80gb.json")));
  const SpecSource source = read_source(folder.write("spec.json", R"({"tables": "t.csv",
    "topology": {"hardware": "own.json", "world_size": 1},
    "training": {"batch_size": 64, "optimizer": "sgd"}})"));
  PlanOptions options;
  options.search.progress = [&](std::string_view, double) {
    folder.write("t.csv", "name,rows,dim\na,7,8\n");
    std::filesystem::remove(folder.path("own.json"));
    return true;
  };
  const Study study = whatif(source, {.find = Goal::kLargestBatch}, options);
  REQUIRE_FALSE(std::filesystem::exists(folder.path("own.json")));
  const Spec& found = study.scenarios.at(study.answers.at(0).best.value_or(-1)).spec;
  CHECK(batch_per_rank(found) > 64);
  CHECK(found.tables.at(0).num_embeddings == 1000);
}

TEST_CASE("the Pareto front holds what nothing of the same model beats") {
  const Study study = whatif(
      resident_spec(CostModelKind::kTorchRec, 1),
      {.vary = {"topology.hbm_bandwidth=500GB/s,2000GB/s", "tables[*].pooling_factor=x1,x2"}});
  std::vector<bool> front;
  for (const Scenario& scenario : study.scenarios) front.push_back(scenario.pareto);
  CHECK(front == std::vector{false, false, true, true});
}

TEST_CASE("a sweep reports progress, and can be cancelled") {
  PlanOptions options;
  options.search.progress = [](std::string_view, double) { return false; };
  CHECK_THROWS_AS(whatif(resident_spec(CostModelKind::kTorchRec, 1),
                         {.vary = {"topology.world_size=2,4"}}, options),
                  Cancelled);
}

TEST_CASE("fewest-devices counts single devices in the first host, and then whole hosts") {
  const auto [gib, devices] = GENERATE(table<Bytes, int>({{7, 2}, {15, 3}, {25, 8}, {45, 12}}));
  const Spec spec = resident_spec(each_model(), gib);
  const Study study = whatif(spec, {.find = Goal::kFewestDevices});
  CHECK(verified_answer(study).spec.topology.world_size == devices);
  for (int fewer : {1, 2, 3, 4, 8}) {
    if (fewer < devices) CHECK_FALSE(passes(spec, {world(fewer)}));
  }
}

TEST_CASE("a lone host of a preset fills up before a second is added") {
  Spec spec = resident_spec(CostModelKind::kTorchRec, 60);
  spec.topology = make_topology("h100-80gb", 1);
  const Study study = whatif(spec, {.find = Goal::kFewestDevices});
  CHECK(verified_answer(study).spec.topology.local_world_size == 3);
}

TEST_CASE("fewest-devices finds a count whose neighbours on both sides are too slow", "[long]") {
  Spec spec = with_settings(
      resident_spec(each_model(), 1),
      {"training.global_batch_size=49152", "topology.inter_host_bandwidth=1GB/s",
       "tables[*].constraints.sharding_types=row_wise", "tables[*].pooling_factor=200"});
  const double limit = 1.01 * plan(with_settings(spec, {world(4)})).evaluation.cost_ms;
  for (int devices : {1, 2, 3, 8, 12, 16}) REQUIRE_FALSE(passes(spec, {world(devices)}, limit));
  const Study study =
      whatif(spec, {.find = Goal::kFewestDevices, .max_cost_ms = limit, .confidence = false});
  CHECK(verified_answer(study).spec.topology.world_size == 4);

  const Study none =
      whatif(spec, {.find = Goal::kFewestDevices, .max_cost_ms = limit / 2, .max_devices = 16});
  CHECK_FALSE(none.any_passes());
  CHECK(none.scenarios.at(none.answers[0].nearest_failure.value_or(-1)).spec.topology.world_size ==
        4);
}

TEST_CASE("cheapest beats every cheaper cluster of every priced preset") {
  const Spec spec = resident_spec(each_model(), 50);
  const double h100 = GENERATE(2.0, 9.0);
  const std::map<std::string, double> prices{
      {"a10-24gb", 1}, {"a100-40gb", 1.9}, {"h100-80gb", h100}};
  const Study study =
      whatif(spec, {.find = Goal::kCheapest, .prices = prices, .confidence = false});
  const Scenario& best = verified_answer(study);
  CHECK((best.spec.topology.hardware == "h100-80gb") == (h100 == 2));
  for (const auto& [preset, price] : prices) {
    for (int devices : {1, 2, 3, 4, 8, 12, 16}) {
      if (devices * price >= best.usd_per_hour()) continue;
      CHECK_FALSE(passes(spec, {"topology.hardware=" + preset, world(devices)}));
    }
  }
  CHECK_THROWS_WITH(whatif(spec, {.find = Goal::kCheapest}), mentions("needs a price"));
}

TEST_CASE("least-host-memory fits, and no fewer GiB do") {
  const Spec spec = offloaded_spec(each_model());
  const Study study = whatif(spec, {.find = Goal::kLeastHostMemory});
  const Topology& found = verified_answer(study).spec.topology;
  const Bytes gib = found.ddr_per_host.value_or(found.ddr_per_rank.value_or(0)) / kGiB;
  CHECK((gib == 30 || gib == 31));  // the larger table, and under `native` a few buffers
  for (Bytes less = 0; less < gib; ++less) {
    CHECK_FALSE(passes(spec, {fmt::format("topology.ddr_per_host={}GiB", less)}));
  }
}

TEST_CASE("largest-batch fits, and no larger one does", "[long]") {
  const Spec spec = with_settings(resident_spec(each_model(), 15), {world(4)});
  const std::optional<double> limit = GENERATE(std::optional<double>(), std::optional(2.0));
  const Study study =
      whatif(spec, {.find = Goal::kLargestBatch, .max_cost_ms = limit, .confidence = false});
  const std::int64_t batch = batch_per_rank(verified_answer(study).spec);
  for (std::int64_t larger : {batch + 1, batch + 2, batch + batch / 10, 2 * batch}) {
    CHECK_FALSE(passes(spec, {fmt::format("training.batch_size={}", larger)}, limit));
  }
  const Scenario& impossible = study.scenarios.at(study.answers[0].nearest_impossible.value_or(-1));
  CHECK(impossible.failure_proved);
  CHECK(batch_per_rank(impossible.spec) > batch);
  CHECK(batch_per_rank(impossible.spec) < batch + batch / (limit ? 10 : 100));
}

TEST_CASE("a bisection goes on past a size at which the search missed a plan") {
  struct BlindToOneBatch : Proposer {
    std::string name() const override { return "blind"; }
    Proposal propose(const Search& search) const override {
      const bool blind = batch_per_rank(search.space.spec()) == missed;
      return blind ? Proposal{} : make_proposer("greedy")->propose(search);
    }
    std::int64_t missed = 0;
  };
  const Spec spec = with_settings(resident_spec(CostModelKind::kTorchRec, 15), {world(4)});
  const auto proposer = std::make_shared<BlindToOneBatch>();
  const auto largest = [&] {
    const Question question{.find = Goal::kLargestBatch, .confidence = false};
    return batch_per_rank(verified_answer(whatif(spec, question, {.proposer = proposer})).spec);
  };
  const std::int64_t batch = largest();
  proposer->missed = GENERATE(512, 2048);  // the spec's own, and the next that is tried
  REQUIRE(batch > proposer->missed);
  CHECK(largest() == batch);
}

TEST_CASE("max-growth fits, and no more does") {
  const Bytes gib = GENERATE(4, 40);
  const Spec spec = with_settings(resident_spec(each_model(), gib), {world(4)});
  const Study study = whatif(spec, {.find = Goal::kMaxGrowth, .effort = 0.1, .confidence = false});
  const double growth = static_cast<double>(verified_answer(study).spec.tables[0].num_embeddings) /
                        static_cast<double>(spec.tables[0].num_embeddings);
  CHECK(growth == Approx(64.0 / 3 / gib).epsilon(0.05));
  for (double more : {0.01, 0.02, 0.1, 1.0}) {
    CHECK_FALSE(passes(spec, {fmt::format("tables[*].num_embeddings=x{:.2f}", growth + more)}));
  }
}

TEST_CASE("a goal is answered for each combination, but its own field cannot be varied") {
  const Spec spec = resident_spec(CostModelKind::kTorchRec, 7);
  const Study study =
      whatif(spec, {.vary = {"tables[*].num_embeddings=x1,x4"}, .find = Goal::kFewestDevices});
  std::vector<int> devices;
  for (const Answer& answer : study.answers) {
    devices.push_back(study.scenarios.at(answer.best.value_or(-1)).spec.topology.world_size);
  }
  CHECK(devices == std::vector{2, 8});
  CHECK_THROWS_AS(whatif(spec, {.vary = {"topology.world_size=4,8"}, .find = Goal::kFewestDevices}),
                  InputError);
}
