// Plans that hold up, the cache trade-off of a large model, and sweeps in which upgrades help.

#include "rowstow/cost_model/stress.hpp"

#include <algorithm>
#include <cmath>
#include <span>

#include "fixtures.hpp"
#include "rowstow/planner/explain.hpp"
#include "rowstow/planner/whatif.hpp"

using namespace rowstow;
using namespace rowstow::testing;

namespace {

/// 3 TB on 16 devices, behind a dense model that hides the prefetching of the smallest caches.
Spec large_model() {
  return parse_spec(R"({"topology": {"hardware": "h100-80gb", "world_size": 16},
    "training": {"global_batch_size": 32768, "optimizer": "rowwise_adagrad", "dense_ms": 12},
    "defaults": {"embedding_dim": 128, "access": {"zipf": 1.05}},
    "tables": [{"name": "history", "num_embeddings": "1500M", "pooling_factor": 60},
      {"name": "cross", "num_embeddings": "2500M", "pooling_factor": 8},
      {"name": "user", "num_embeddings": "1500M"},
      {"name": "shop", "num_embeddings": "300M", "pooling_factor": 20},
      {"name": "country", "num_embeddings": 200, "embedding_dim": 16}]})");
}

PlanResult planned_without(const Spec& spec, std::vector<Technique> disabled = {}) {
  PlanResult result = plan(spec, {.search = {.effort = 0.1, .disabled = std::move(disabled)}});
  REQUIRE(result.found());
  return result;
}

}  // namespace

TEST_CASE("spare HBM goes to the caches, so that flatter ids cost little more than a fresh plan") {
  const Spec spec = large_model();
  const PlanResult result = planned_without(spec);
  const PlanResult lean = planned_without(spec, {Technique::kStress});
  CHECK(result.evaluation.cost_ms <= 1.005 * lean.evaluation.cost_ms * (1 + 1e-9));
  CHECK(result.evaluation.stressed_cost_ms < lean.evaluation.stressed_cost_ms);
  const RankEstimate fullest =
      std::ranges::max(result.evaluation.ranks, {},
                       [](const RankEstimate& rank) { return rank.cost.memory.hbm.total(); });
  CHECK(fullest.cost.memory.hbm.total() > 0.97 * fullest.usable_hbm);

  const Spec flatter = with_settings(spec, {"tables.access.zipf=0.9"});
  CHECK(check(flatter, result.plan).cost_ms < 1.5 * planned_without(flatter).evaluation.cost_ms);
}

TEST_CASE("the stressed cost is that of flatter ids, longer bags and a slower host link") {
  const Spec spec = large_model();
  const PlanResult result = planned_without(spec);
  const Spec stressed =
      with_settings(spec, {"tables.access.zipf=0.9", "tables.pooling_factor=x1.25",
                           "topology.host_link_bandwidth=x0.75"});
  CHECK(result.evaluation.stressed_cost_ms.value_or(0) ==
        Approx(check(stressed, result.plan).cost_ms));

  // A measured curve flattens as the law that it follows does.
  Spec measured = spec;
  const MissCurve curve = miss_curve(spec, spec.tables[0]);
  measured.tables[0].access =
      Access{.unique_lookups = curve.unique_lookups(), .miss_curve = curve.points()};
  measured = under_stress(measured);
  CHECK(miss_curve(measured, measured.tables[0]).misses(0.05) ==
        Approx(miss_curve(stressed, stressed.tables[0]).misses(0.05)).epsilon(0.02));
}

TEST_CASE("at scale every probe packs, and the trade-off passes through the plan") {
  const Spec spec = with_settings(large_model(), {"training.dense_ms=0", "tables.access.zipf=0.9"});
  const PlanResult result = planned_without(spec);
  for (const Plan& own : {result.plan, plan(spec, {make_proposer("scaleup")}).plan}) {
    const std::vector<BudgetProbe> probes = own.search.value_or(SearchRecord{}).probes;
    CHECK(std::ranges::count_if(
              probes, [](const BudgetProbe& probe) { return probe.cost_ms.has_value(); }) == 16);
  }
  const CacheTradeoff tradeoff = explain(spec, result.plan, {}, {.search = {.effort = 0.1}})
                                     .tradeoff.value_or(CacheTradeoff{});
  const auto at_plan =
      std::ranges::find(tradeoff.curve, tradeoff.chosen_budget, &CachePoint::budget);
  REQUIRE(at_plan != tradeoff.curve.end());
  CHECK(at_plan->parts.cost_ms() == Approx(result.evaluation.cost_ms));
  CHECK(tradeoff.curve.front().parts.cost_ms() > 1.05 * result.evaluation.cost_ms);
  CHECK(!tradeoff.curve.back().fits);
  CHECK(tradeoff.curve.back().stressed_ms < at_plan->stressed_ms);
}

TEST_CASE("in a sweep, more memory or a faster link never gives a slower step") {
  const Spec spec = with_settings(large_model(), {"training.dense_ms=0"});
  const Study study = whatif(spec, {.vary = {"topology.hbm=60GiB,61GiB,62GiB,80GiB",
                                             "topology.host_link_bandwidth=x1,x1.01,x2"},
                                    .effort = 0.01});
  const auto cost_at = [&](int hbm, int link) {
    return study.scenarios.at(3 * hbm + link).result.evaluation.cost_ms;
  };
  for (int hbm = 0; hbm < 4; ++hbm) {
    for (int link = 0; link < 3; ++link) {
      CHECK(cost_at(hbm, link) > 0);
      CHECK(cost_at(hbm, link) <=
            std::min(cost_at(std::max(hbm - 1, 0), link), cost_at(hbm, std::max(link - 1, 0))));
    }
  }
}

TEST_CASE("a long miss curve is searched at few sizes, and the bound holds between them") {
  Spec spec = cluster(1, 1, 10 * kGiB);
  spec.cost_model = each_model();
  spec.training.pipeline = Pipeline::kPrefetch;
  Table& table = spec.tables.emplace_back(table_of("t", 40 * kGiB));
  table.pooling_factor = 200;
  Access& access = table.access.emplace(Access{.unique_lookups = 1e5});
  for (int i = 0; i < 4000; ++i)
    access.miss_curve.push_back({i / 4000.0, std::exp(-(i - i % 7) / 900.0)});
  CHECK(make_cost_model(spec)->cache_sizes(0).valid_factors.size() < 100);
  const PlanResult result = planned_without(spec);
  const Estimate estimate = result.plan.estimate.value_or(Estimate{});
  CHECK(estimate.gap() < 0.05);
  Plan other = result.plan;
  for (const MissPoint& point : std::span(access.miss_curve).subspan(900, 100)) {
    other.tables.at(0).cache_load_factor = point.load_factor;
    const Evaluation rated = check(spec, other);
    CHECK((!rated.valid() || rated.cost_ms >= estimate.lower_bound_ms));
  }
}
