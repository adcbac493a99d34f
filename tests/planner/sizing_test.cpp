// Answers that hardware is bought from: one for each cluster, fairly priced, with their margins.

#include <fmt/format.h>

#include <algorithm>

#include "rowstow/cost_model/step_time.hpp"
#include "rowstow/planner/whatif.hpp"
#include "support/catch.hpp"
#include "support/specs.hpp"

using namespace rowstow;
using namespace rowstow::testing;

namespace {

constexpr const char* kSizedDense = R"("dense": {"flops_per_sample": 2e9, "parameters": "50M"})";

/// 763 GiB of weights, nearly all in one table.
SpecSource ranker(const std::string& dense = R"("dense_ms": 8)", int devices = 8) {
  return {fmt::format(R"({{"topology": {{"hardware": "h100-80gb", "world_size": {}}},
    "training": {{"global_batch_size": 24576, "optimizer": "sgd", {}}},
    "tables": [{{"name": "viewer", "num_embeddings": "3.2B", "embedding_dim": 64,
                "pooling_factor": 12, "access": {{"zipf": 1.1}}}},
               {{"name": "page", "num_embeddings": "1M", "embedding_dim": 32}}]}})",
                      devices, dense)};
}

SpecSource with(SpecSource source, std::vector<std::string> settings) {
  source.settings = std::move(settings);
  return source;
}

Scenario alone(const SpecSource& source, const Question& question = {}) {
  return whatif(source, question).scenarios.at(0);
}

const Scenario& best_of(const Study& study) {
  return study.scenarios.at(study.answers.at(0).best.value_or(-1));
}

Confidence confidence_of(const Study& study) {
  REQUIRE(study.answers.at(0).confidence);
  return study.answers[0].confidence.value_or(Confidence{});
}

Sensitivity sensitivity_to(Assumption assumption, const Confidence& confidence) {
  return *std::ranges::find(confidence.sensitivities, assumption, &Sensitivity::assumption);
}

}  // namespace

TEST_CASE("one cluster has one answer, however it is reached", "[long]") {
  const bool sized = GENERATE(false, true);
  const SpecSource source = sized ? ranker(kSizedDense) : ranker();
  const Scenario set = alone(with(source, {"topology.world_size=3"}));
  const double rate = set.samples_per_s();
  CHECK(whatif(source, {.vary = {"topology.world_size=2,3,4"}}).scenarios[1].samples_per_s() ==
        rate);
  const Study found =
      whatif(source,
             {.find = Goal::kFewestDevices, .min_samples_per_s = 0.99 * rate, .confidence = false});
  CHECK(best_of(found).spec == set.spec);
  CHECK(best_of(found).samples_per_s() == rate);
  CHECK(alone({to_stated_json(set.spec)}).samples_per_s() == rate);
  CHECK(plan(set.spec).plan == set.result.plan);
  if (sized) CHECK(alone(ranker(kSizedDense, 3)).samples_per_s() == rate);
}

TEST_CASE("the dense model follows the card, and the step holds it") {
  const bool sized = GENERATE(false, true);
  const Study study =
      whatif(sized ? ranker(kSizedDense) : ranker(),
             {.vary = {"topology.hardware=a100-80gb,h100-80gb,b200-180gb"}, .effort = 0});
  const auto dense_ms = [&](int i) { return dense_ms_of(study.scenarios[i].spec); };
  CHECK(dense_ms(0) > 2.5 * dense_ms(1));
  CHECK(dense_ms(1) > 1.8 * dense_ms(2));
  CHECK(dense_ms(1) == Approx(sized ? 0.8 + 2e9 * 3072 / (0.45 * 989e9) : 8));
  for (const Scenario& scenario : study.scenarios) {
    const Evaluation& rated = scenario.result.evaluation;
    const double serial =
        rated.cost_ms + dense_ms_of(scenario.spec) + all_reduce_ms_of(scenario.spec);
    CHECK((sized ? rated.step_ms < serial : rated.step_ms == serial));
    CHECK(rated.step_ms >= least_step_ms(scenario.spec, rated.cost_ms) * (1 - 1e-12));
    CHECK(scenario.samples_per_s() == Approx(24576e3 / rated.step_ms));
  }
}

TEST_CASE("the all-reduce crosses the network only between NVLink domains") {
  const auto all_reduce_ms = [](int devices, const char* network) {
    return all_reduce_ms_of(
        parse_spec(ranker(kSizedDense, devices).text,
                   {{"topology.hardware=gb200-nvl72",
                     fmt::format("topology.inter_host_bandwidth={}", network)}}));
  };
  CHECK(all_reduce_ms(1, "1GB/s") == 0);
  CHECK(all_reduce_ms(64, "1GB/s") == all_reduce_ms(64, "2GB/s"));
  // Each GPU sends half of its 64th of 100 MB, twice.
  CHECK(all_reduce_ms(128, "1GB/s") - all_reduce_ms(128, "2GB/s") == Approx(100.0 / 64 / 2));
}

TEST_CASE("part of a host is charged by devices or by memory, whichever is more") {
  const Study study =
      whatif(ranker(),
             {.vary = {"topology.world_size=1,6,16"}, .prices = {{"h100-80gb", 2}}, .effort = 0});
  const double share = 3.2e9 * 256 / (0.95 * 2048 * kGiB);
  CHECK(study.scenarios[0].usd_per_hour().value_or(0) == Approx(share * 8 * 2).epsilon(0.01));
  CHECK(study.scenarios[1].usd_per_hour() == 12);
  CHECK(study.scenarios[2].usd_per_hour() == 32);

  // One H100 would be the cheapest if its host's memory were free. The A10s need two hosts.
  const Study found = whatif(ranker(), {.find = Goal::kCheapest,
                                        .prices = {{"h100-80gb", 2}, {"a10-24gb", 0.5}},
                                        .effort = 0,
                                        .confidence = false});
  CHECK(found.answers[0].summary == "8 x a10-24gb on 2 hosts, $4.00 an hour");
  std::vector<std::string> others;
  for (std::size_t i : found.answers[0].runners_up)
    others.push_back(found.scenarios[i].spec.topology.hardware);
  CHECK(std::ranges::count(others, "h100-80gb") == 1);
}

TEST_CASE("the planner leaves the host's reserve free") {
  const SpecSource source = with(ranker(R"("dense_ms": 0)", 1), {"topology.ddr_per_host=780GiB"});
  const Study study = whatif(source, {.vary = {"topology.reserved_ddr=0,5%"}, .effort = 0});
  REQUIRE(study.scenarios[0].feasible());
  CHECK_FALSE(study.scenarios[1].feasible());
  CHECK_THAT(check(study.scenarios[1].spec, study.scenarios[0].result.plan).faults.at(0),
             mentions("host memory"));
}

TEST_CASE("more memory or a faster link never gives a slower step", "[long]") {
  // The greedy proposer often does worse with more.
  const PlanOptions options{.proposer = make_proposer("greedy")};
  int borrowed = 0;
  for (std::uint64_t seed = 0; seed < 30; ++seed) {
    const Spec spec =
        testing::random_spec(seed, {.most_tables = 8, .cost_model = CostModelKind::kNative});
    if (!spec.topology.devices.empty() || spec.topology.compute_device == ComputeDevice::kCpu)
      continue;
    const Study study = whatif(
        spec, {.vary = {"topology.hbm=x1,x1.1,x1.5", "topology.host_link_bandwidth=x1,x1.2,x2"}},
        options);
    for (std::size_t i = 0; i < 9; ++i) {
      const Scenario& scenario = study.scenarios[i];
      INFO("seed " << seed << ", scenario " << i);
      if (i >= 3) CHECK(scenario.samples_per_s() >= study.scenarios[i - 3].samples_per_s());
      if (i % 3 > 0) CHECK(scenario.samples_per_s() >= study.scenarios[i - 1].samples_per_s());
      if (!scenario.feasible()) continue;
      CHECK(check(scenario.spec, scenario.result.plan).valid());
      CHECK((scenario.result.plan.tables == plan(scenario.spec, options).plan.tables) ==
            !scenario.plan_from);
      borrowed += scenario.plan_from ? 1 : 0;
    }
  }
  CHECK(borrowed > 0);
}

TEST_CASE("a scenario that has only another's plan still has its own lower bound") {
  struct BlindToLargeCards : Proposer {
    std::string name() const override { return "blind"; }
    Proposal propose(const Search& search) const override {
      const bool large = search.space.spec().topology.hbm > 50 * kGiB;
      return large ? Proposal{} : make_proposer("greedy")->propose(search);
    }
  };
  const Study study = whatif(ranker(), {.vary = {"topology.hbm=40GiB,60GiB"}},
                             {.proposer = std::make_shared<BlindToLargeCards>()});
  const Scenario& taker = study.scenarios.at(1);
  REQUIRE(taker.plan_from == 0U);
  CHECK(taker.result.plan.estimate.value_or(Estimate{}).lower_bound_ms ==
        Approx(plan(taker.spec, {.search = {.effort = 0}})
                   .plan.estimate.value_or(Estimate{})
                   .lower_bound_ms));
}

TEST_CASE("an answer names the smallest change that overturns it, and has a range") {
  // 1,908 GiB of weights, and hosts with 1,946 GiB to spare.
  const SpecSource source =
      with(ranker(), {"tables[viewer].num_embeddings=8e9",
                      "tables[viewer].constraints.compute_kernels=fused_uvm"});
  const Question question{.find = Goal::kFewestDevices, .effort = 0};
  const Study study = whatif(source, question);
  REQUIRE(study.answers[0].value == 1);
  const Confidence confidence = confidence_of(study);
  CHECK(confidence.level == Level::kLow);
  CHECK(confidence.sensitivities.at(0).assumption == Assumption::kHostMemory);
  CHECK(confidence.sensitivities[0].worse == -0.02);
  CHECK_FALSE(sensitivity_to(Assumption::kLinkRates, confidence).worse);
  CHECK(confidence.optimistic.value == 1);
  CHECK(confidence.pessimistic.value == 16);

  // The user's own figure is not doubted.
  SpecSource stated = source;
  stated.settings.emplace_back("topology.ddr_per_host=2TiB");
  CHECK(confidence_of(whatif(stated, question)).level == Level::kHigh);
}

TEST_CASE("a limit on throughput makes an answer rest on the kernels' speed") {
  const SpecSource source = with(ranker(kSizedDense), {"tables[viewer].num_embeddings=1e6"});
  const double rate = alone(with(ranker(kSizedDense, 4), source.settings)).samples_per_s();
  const Study study =
      whatif(source, {.find = Goal::kFewestDevices, .min_samples_per_s = 0.94 * rate});
  REQUIRE(study.answers[0].value == 4);
  CHECK_THAT(study.scenarios[2].failure, mentions("short of"));
  const Confidence confidence = confidence_of(study);
  const Sensitivity kernels = sensitivity_to(Assumption::kKernelSpeed, confidence);
  CHECK(kernels.worse == -0.07);
  CHECK(kernels.better == 0.25);  // four devices are nearly 4/3 as fast as three
  CHECK(confidence.pessimistic.value == 5);
}

TEST_CASE("a measured curve's skew is doubted as a law's is") {
  Spec spec = parse_spec(ranker(R"("dense_ms": 0)", 1).text);
  const Question question{.find = Goal::kFewestDevices,
                          .max_cost_ms = 1.1 * plan(spec).evaluation.cost_ms,
                          .effort = 0};
  const auto skew_margin = [&] {
    return sensitivity_to(Assumption::kIdSkew, confidence_of(whatif(spec, question)))
        .worse.value_or(0);
  };
  const double by_law = skew_margin();
  REQUIRE(by_law < 0);
  const MissCurve curve = miss_curve(spec, spec.tables[0]);
  spec.tables[0].access =
      Access{.unique_lookups = curve.unique_lookups(), .miss_curve = curve.points()};
  CHECK(skew_margin() == Approx(by_law).margin(0.011));
}

TEST_CASE("the largest batch is not lost to a limit on throughput that small batches miss") {
  const SpecSource source = with(ranker(kSizedDense, 1), {"training.batch_size=1"});
  Question question{
      .find = Goal::kLargestBatch, .max_cost_ms = 2, .effort = 0, .confidence = false};
  const Study unlimited = whatif(source, question);
  question.min_samples_per_s = 0.9 * best_of(unlimited).samples_per_s();
  CHECK(whatif(source, question).answers[0].value == unlimited.answers[0].value);
  question.min_samples_per_s = 2 * best_of(unlimited).samples_per_s();
  CHECK_FALSE(whatif(source, question).answers[0].best);
}

TEST_CASE("yearly growth compounds, and is put in plain words") {
  const Study study = whatif(ranker(), {.effort = 0, .yearly_growth = 60, .years = 2});
  REQUIRE(study.scenarios.size() == 3);
  CHECK(study.scenarios[2].name == "in 2 years");
  CHECK(study.scenarios[2].spec.tables[1].num_embeddings == 2'560'000);
  CHECK(setting_in_words(study.scenarios[1].settings.at(0)) == "tables 1.6 times as large");
  CHECK(setting_in_words("tables[user*].embedding_dim=64") == "embeddings 64 wide (user* only)");
  CHECK(setting_in_words("training.id_headroom=x2") == "id headroom 2 times as high");
}

TEST_CASE("the room for growth follows host memory, and counts as changed from 5%") {
  const SpecSource source =
      with(ranker(), {"tables[viewer].constraints.compute_kernels=fused_uvm"});
  const Study study = whatif(source, {.find = Goal::kMaxGrowth, .effort = 0});
  const double growth = 0.95 * 2048 * kGiB / (3.2e9 * 256);
  CHECK(study.answers[0].value.value_or(0) == Approx(growth).margin(0.011));
  const Confidence confidence = confidence_of(study);
  CHECK(confidence.least_move == 0.05);
  CHECK(sensitivity_to(Assumption::kHostMemory, confidence).worse.value_or(0) ==
        Approx(-0.06).margin(0.011));
  CHECK(confidence.pessimistic.value.value_or(0) == Approx(0.75 * growth).margin(0.011));
  CHECK(confidence.optimistic.value.value_or(0) == Approx(1.25 * growth).margin(0.011));
}

TEST_CASE("a rack's hosts share its links, but not their memory") {
  const SpecSource racks = with(ranker(R"("dense_ms": 0)", 16),
                                {"topology.hardware=gb200-nvl72", "topology.ddr_per_host=256GiB",
                                 "tables[viewer].constraints.compute_kernels=fused_uvm",
                                 "tables[viewer].constraints.sharding_types=table_row_wise"});
  const Study study = whatif(racks, {.vary = {"topology.nvlink_domain_size=4,72"}, .effort = 0});
  CHECK_FALSE(study.scenarios[0].feasible());
  REQUIRE(study.scenarios[1].feasible());
  CHECK(study.scenarios[1].result.plan.tables.at(1).shards.size() == 16);
  CHECK(study.scenarios[1].result.evaluation.pools.size() == 4);
}
