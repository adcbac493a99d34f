// Diffs, re-planning and explanations: all that starts from a plan.

#include <fmt/format.h>

#include <algorithm>

#include "fixtures.hpp"
#include "rowstow/planner/explain.hpp"
#include "rowstow/planner/replan.hpp"
#include "support/catch.hpp"
#include "support/specs.hpp"

using namespace rowstow;
using namespace rowstow::testing;

namespace {

const PlanOptions kQuick{.search = {.effort = 0.1}, .suggest_fixes = false};

TablePlan whole_on(const Table& table, int rank) {
  return {.name = table.name, .shards = {{rank, {}, {table.num_embeddings, table.embedding_dim}}}};
}

TablePlan halved(const Table& table) {
  const Extent half{table.num_embeddings / 2, table.embedding_dim};
  return {.name = table.name,
          .sharding_type = ShardingType::kRowWise,
          .shards = {{0, {}, half}, {1, {half.rows, 0}, half}}};
}

Spec cached_spec(CostModelKind model) {
  Spec spec = cluster(2, 2, 8 * kGiB);
  spec.cost_model = model;
  spec.training.pipeline = Pipeline::kPrefetch;
  spec.topology.bandwidth.host_link = 2e9;
  for (int i = 0; i < 4; ++i) {
    spec.tables.push_back(table_of(fmt::format("t{}", i), (20 + i) * kGiB));
    spec.tables.back().pooling_factor = 20;
    spec.tables.back().access = Access{.zipf = 1.0};
    spec.tables.back().constraints.compute_kernels = {ComputeKernel::kFusedUvmCaching};
  }
  return spec;
}

}  // namespace

TEST_CASE("a diff counts the bytes that reach a new rank") {
  Spec spec = cluster(2, 2, 64 * kGiB);
  spec.tables = {table_of("t", 8 * kGiB)};
  const Table table = spec.tables[0];
  const auto movement = [&](const TablePlan& from, const TablePlan& to) {
    const PlanDiff changes = diff(spec, {.tables = {from}}, spec, {.tables = {to}});
    REQUIRE(changes.after.valid());
    return changes.movement;
  };
  CHECK(movement(whole_on(table, 0), whole_on(table, 0)).moved == 0);
  CHECK(movement(whole_on(table, 0), whole_on(table, 1)).moved == 8 * kGiB);
  CHECK(movement(whole_on(table, 0), halved(table)).moved == 4 * kGiB);

  TablePlan replicas = whole_on(table, 0);
  replicas.sharding_type = ShardingType::kDataParallel;
  replicas.compute_kernel = ComputeKernel::kDense;
  replicas.shards.push_back(whole_on(table, 1).shards[0]);
  CHECK(movement(replicas, halved(table)).moved == 0);
  CHECK(movement(halved(table), replicas).moved == 8 * kGiB);

  TablePlan on_host = whole_on(table, 0);
  on_host.compute_kernel = ComputeKernel::kFusedUvm;
  CHECK(movement(whole_on(table, 0), on_host).moved == 0);
  CHECK(movement(whole_on(table, 0), on_host).retiered == 8 * kGiB);

  TablePlan scrambled = halved(table);
  scrambled.row_order = RowOrder::kScrambled;
  CHECK(movement(scrambled, halved(table)).moved == 4 * kGiB);
  CHECK(movement(scrambled, halved(table)).estimated);

  spec.training.optimizer.type = OptimizerType::kAdam;
  CHECK(movement(whole_on(table, 0), whole_on(table, 1)).moved == 24 * kGiB);
}

TEST_CASE("new rows and tables are created, not moved") {
  Spec before = cluster(2, 2, 64 * kGiB);
  before.tables = {table_of("grows", 8 * kGiB), table_of("goes", kGiB)};
  Spec after = before;
  after.tables = {table_of("grows", 16 * kGiB), table_of("comes", 2 * kGiB)};
  const Plan old_plan{.tables = {halved(before.tables[0]), whole_on(before.tables[1], 0)}};
  const Plan new_plan{.tables = {halved(after.tables[0]), whole_on(after.tables[1], 0)}};
  const PlanDiff changes = diff(before, old_plan, after, new_plan);
  CHECK(changes.movement.moved == 4 * kGiB);  // rank 1's old half is now in rank 0's
  CHECK(changes.movement.created == 10 * kGiB);
  CHECK(changes.total_bytes == 18 * kGiB);
  CHECK(changes.tables.size() == 3);
  CHECK(changes.before.cost_ms == check(before, old_plan).cost_ms);
  CHECK(diff(after, old_plan, after, new_plan).movement.moved == 4 * kGiB);
}

TEST_CASE("re-planning moves the smallest table that makes room") {
  const Spec before = whole_tables(2, 21 * kGiB, {8, 6, 3, 1, 9});
  Plan old_plan;
  for (const Table& table : before.tables) {
    old_plan.tables.push_back(whole_on(table, table.name == "t4" ? 1 : 0));
  }
  const Spec after = whole_tables(2, 21 * kGiB, {13, 6, 3, 1, 9, 2});
  const ReplanResult replanned = replan(after, old_plan, /*tolerance=*/1);
  REQUIRE(replanned.result.found());
  CHECK(replanned.movement.moved == 3 * kGiB);
  CHECK(replanned.movement.created == 7 * kGiB);
  CHECK(diff(before, old_plan, after, replanned.result.plan).movement.moved == 3 * kGiB);
}

TEST_CASE("the tolerance decides whether a slow plan may stay") {
  const Spec spec = whole_tables(2, 64 * kGiB, {1, 2, 3, 4});
  Plan crowded;
  for (const Table& table : spec.tables) crowded.tables.push_back(whole_on(table, 0));
  CHECK(replan(spec, crowded, 1.5).result.plan.tables == crowded.tables);
  CHECK(replan(spec, crowded, 0.05).movement.moved == 3 * kGiB);
  CHECK_THROWS_AS(replan(spec, crowded, -0.1), InputError);
}

TEST_CASE(
    "a re-plan of any spec is valid, within the tolerance, and moves no more than a fresh one") {
  const CostModelKind model = each_model();
  Bytes moved = 0;
  Bytes fresh_moved = 0;
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    INFO(seed);
    const Spec before = random_spec(seed, {.most_tables = 8, .cost_model = model});
    const PlanResult old_plan = plan(before, kQuick);
    if (!old_plan.found()) continue;
    CHECK(replan(before, old_plan.plan, 0, kQuick).result.plan.tables == old_plan.plan.tables);
    Spec after = with_settings(before, {"tables[0].num_embeddings=x1.5"});
    after.tables.push_back(table_of("added", 64 * kMiB));
    const ReplanResult replanned = replan(after, old_plan.plan, 0.1, kQuick);
    if (!replanned.result.found()) continue;
    const PlanDiff changes = diff(before, old_plan.plan, after, replanned.result.plan);
    CHECK(changes.after.valid());
    CHECK(changes.after.cost_ms <= replanned.fresh_cost_ms * 1.100001);
    CHECK(changes.movement.moved == replanned.movement.moved);
    CHECK(replanned.movement.moved <= replanned.fresh_movement.moved);
    moved += replanned.movement.moved;
    fresh_moved += replanned.fresh_movement.moved;
  }
  CHECK(moved < fresh_moved);
}

TEST_CASE("each runner-up costs what the checker says of the plan with it") {
  const CostModelKind model = each_model();
  int fitting = 0;
  int overfull = 0;
  for (std::uint64_t seed = 0; seed < 15; ++seed) {
    INFO(seed);
    const Spec spec = random_spec(seed, {.most_tables = 6, .cost_model = model});
    const PlanResult result = plan(spec, kQuick);
    if (!result.found()) continue;
    const TablePlan& first = result.plan.tables[0];
    const Explanation explanation =
        explain(spec, result.plan, qualified_name(first.module, first.name));
    CHECK(explanation.bottleneck.parts.cost_ms() == Approx(result.evaluation.cost_ms));
    const TableExplanation table = explanation.table.value_or(TableExplanation{});
    CHECK(table.chosen.table == first);
    for (const Alternative& option : table.runners_up) {
      Plan changed = result.plan;
      changed.tables[0] = option.table;
      const Evaluation evaluation = check(spec, changed);
      CHECK(evaluation.valid() == option.fits);
      CHECK(evaluation.cost_ms == Approx(option.cost_ms));
      CHECK(option.reason.starts_with("does not fit") != option.fits);
      ++(option.fits ? fitting : overfull);
    }
  }
  CHECK(fitting > 0);
  CHECK(overfull > 0);
}

TEST_CASE("an explanation names the slow link, the imbalance and an unknown table") {
  Spec spec = whole_tables(2, 64 * kGiB, {1, 1});
  spec.topology.bandwidth.intra_host = 1e8;
  const Plan crowded{.tables = {whole_on(spec.tables[0], 1), whole_on(spec.tables[1], 1)}};
  const Explanation explanation = explain(spec, crowded);
  CHECK(explanation.evaluation.slowest_rank == 1);
  CHECK_THAT(explanation.bottleneck.reason, mentions("within the host"));
  CHECK(explanation.bottleneck.parts.imbalance_ms == Approx(explanation.evaluation.cost_ms / 2));
  CHECK_FALSE(explanation.tradeoff);
  CHECK_THROWS_WITH(explain(spec, crowded, "t9"), mentions("no table \"t9\""));
}

TEST_CASE("on one rank, an option loses by its work and never by balance") {
  const CostModelKind model = each_model();
  int slower = 0;
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    const Spec spec = random_spec(
        seed, {.most_tables = 3, .most_hosts = 1, .most_ranks_per_host = 1, .cost_model = model});
    const PlanResult result = plan(spec, kQuick);
    if (!result.found()) continue;
    const auto table = explain(spec, result.plan, qualified_name(spec.tables[0])).table;
    for (const Alternative& option : table.value_or(TableExplanation{}).runners_up) {
      CHECK_THAT(option.reason, !mentions("ranks"));
      slower += option.reason.find("slow") != std::string::npos ? 1 : 0;
    }
  }
  CHECK(slower > 0);
}

TEST_CASE("the cache trade-off holds the probes, and prices a GiB as planning with one does") {
  const Spec spec = cached_spec(each_model());
  const PlanResult result = plan(spec);
  const CacheTradeoff tradeoff = explain(spec, result.plan).tradeoff.value_or(CacheTradeoff{});
  REQUIRE(tradeoff.curve.size() >= 24);
  CHECK(tradeoff.probes == result.plan.search.value_or(SearchRecord{}).probes);
  double least_delay = 1e300;
  for (const CachePoint& point : tradeoff.curve) {
    if (!point.fits) continue;
    CHECK(point.parts.cost_ms() >= result.evaluation.cost_ms * 0.999);
    least_delay = std::min(least_delay, point.parts.prefetch_delay_ms);
    for (const BudgetProbe& probe : tradeoff.probes) {
      if (probe.budget == point.budget)
        CHECK(probe.cost_ms.value_or(0) == Approx(point.parts.cost_ms()));
    }
  }
  CHECK(least_delay < 0.8 * tradeoff.curve[0].parts.prefetch_delay_ms);
  const double larger = plan(with_settings(spec, {"topology.hbm=9GiB"})).evaluation.cost_ms;
  CHECK(tradeoff.saving_per_gib_ms == Approx(result.evaluation.cost_ms - larger).epsilon(0.25));
}
