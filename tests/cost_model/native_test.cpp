#include <algorithm>
#include <cmath>

#include "rowstow/planner/planner.hpp"
#include "support/catch.hpp"
#include "support/specs.hpp"

using namespace rowstow;
using namespace rowstow::testing;
using enum ComputeKernel;
using enum ShardingType;
using enum TimeTerm;

namespace {

Table zipf_table(const std::string& name, Bytes weights, double pooling_factor,
                 double zipf = 1.05) {
  Table table = table_of(name, weights);
  table.pooling_factor = pooling_factor;
  table.access = Access{.zipf = zipf};
  return table;
}

Spec native(int world_size, int local_world_size, std::vector<Table> tables) {
  Spec spec = cluster(world_size, local_world_size, 80 * kGiB);
  spec.cost_model = CostModelKind::kNative;
  spec.training.batch_size = 4096;
  spec.tables = std::move(tables);
  return spec;
}

TablePlan whole(const Table& table, int rank, ComputeKernel kernel = kFused) {
  return {.name = table.name,
          .compute_kernel = kernel,
          .shards = {{rank, {}, {table.num_embeddings, table.embedding_dim}}}};
}

Evaluation rated(const Spec& spec, std::vector<TablePlan> tables) {
  Evaluation evaluation = check(spec, {.tables = std::move(tables)});
  REQUIRE(evaluation.faults == kNoFaults);
  return evaluation;
}

Evaluation cached(const Spec& spec, double load_factor) {
  TablePlan table = whole(spec.tables[0], 0, kFusedUvmCaching);
  table.cache_load_factor = load_factor;
  return rated(spec, {table});
}

PlanResult planned(const Spec& spec) {
  PlanResult result = plan(spec, {.search = {.effort = 0.05}});
  REQUIRE(result.found());
  return result;
}

}  // namespace

TEST_CASE("the native model's memory is the runtime's layout") {
  int plans = 0;
  for (int seed = 0; seed < 30; ++seed) {
    const Spec spec = random_spec(seed, {.cost_model = CostModelKind::kNative});
    const PlanResult result =
        plan(spec, {make_proposer("greedy"), {}, {}, /*suggest_fixes=*/false});
    if (!result.found()) continue;
    ++plans;
    const std::vector<MemoryBytes> layout = plan_bytes(spec, result.plan);
    for (std::size_t rank = 0; rank < layout.size(); ++rank) {
      CHECK(result.evaluation.ranks[rank].cost.memory == layout[rank]);
    }
  }
  CHECK(plans > 8);
}

TEST_CASE("a step is the sum of each phase's slowest rank") {
  Table wide = zipf_table("wide", kGiB, 1);
  wide.embedding_dim = 1024;
  const Spec spec = native(2, 2, {zipf_table("busy", kGiB, 200), wide});
  const Evaluation step = rated(spec, {whole(spec.tables[0], 0), whole(wide, 1)});
  const Cost& computes = step.ranks[0].cost;
  const Cost& sends = step.ranks[1].cost;
  CHECK(step.cost_ms == Approx(computes[kInput] + computes[kLookup] + computes[kUpdate] +
                               sends[kForwardComms] + sends[kBackwardComms]));
  CHECK(step.cost_ms > 1.05 * std::max(step.ranks[0].ms, step.ranks[1].ms));
}

TEST_CASE("a message costs latency plus bytes, at the rate of the link that it takes") {
  Spec spec = native(4, 2, {zipf_table("t", kGiB, 1)});
  Timing& timing = spec.topology.timing;
  timing.merge = 0;
  const Bandwidths& rate = spec.topology.bandwidth;
  const double bytes_per_peer = 4096 * 128 * 4;
  const double latency_us = timing.collective_us + 3 * timing.message_us + timing.network_us;
  const Evaluation step = rated(spec, {whole(spec.tables[0], 0)});
  CHECK(step.ranks[0].cost[kForwardComms] ==
        Approx(latency_us / 1e3 +
               1e3 * bytes_per_peer *
                   (timing.wire / rate.intra_host + 2 * timing.network_wire / rate.inter_host)));
  CHECK(step.ranks[1].cost[kForwardComms] == Approx(latency_us / 1e3));
}

TEST_CASE("splitting is not free, and row-wise Adagrad over column shards adds messages") {
  Spec spec = native(2, 2, {zipf_table("t", kGiB, 10)});
  const std::int64_t rows = spec.tables[0].num_embeddings;
  const TablePlan halves{.name = "t",
                         .sharding_type = kColumnWise,
                         .shards = {{0, {0, 0}, {rows, 64}}, {1, {0, 64}, {rows, 64}}}};
  const Cost split = rated(spec, {halves}).tables[0].cost;
  CHECK(split.total_ms() > 1.1 * rated(spec, {whole(spec.tables[0], 0)}).tables[0].cost.total_ms());
  spec.training.optimizer.type = OptimizerType::kRowwiseAdagrad;
  CHECK(rated(spec, {halves}).tables[0].cost[kBackwardComms] > split[kBackwardComms]);
}

TEST_CASE("updates and host traffic follow distinct rows, not ids") {
  Spec spec = native(1, 1, {zipf_table("t", kGiB, 10)});
  Timing& timing = spec.topology.timing;
  timing.gradient_id_bytes = timing.gradient = timing.repeat_gradient = 0;
  const auto cost_with = [&](double distinct) {
    spec.tables[0].access = Access{.unique_lookups = distinct, .miss_curve = {{0, 0.5}, {1, 0.5}}};
    return cached(spec, 0.2).ranks[0].cost;
  };
  const Cost few = cost_with(1000);
  const Cost many = cost_with(3000);
  CHECK(many[kUpdate] == Approx(3 * few[kUpdate]));
  CHECK(many[kPrefetch] == Approx(3 * few[kPrefetch]));
}

TEST_CASE("a cached lookup costs more than one in HBM, even on a hit") {
  const Spec spec = native(1, 1, {zipf_table("t", kGiB, 10)});
  CHECK(cached(spec, 0.99).ranks[0].cost[kLookup] >
        rated(spec, {whole(spec.tables[0], 0)}).ranks[0].cost[kLookup]);
}

TEST_CASE("prefetch delay is what neither the step nor the dense model hides") {
  Spec spec = native(1, 1, {zipf_table("t", 20 * kGiB, 50, 0.8)});
  const Evaluation bare = cached(spec, 0.05);
  const double fetch = bare.ranks[0].cost[kPrefetch];
  const double rest = bare.ranks[0].cost.total_ms() - fetch;
  REQUIRE(fetch > rest);
  CHECK(bare.prefetch_delay_ms == Approx(fetch - rest));
  spec.training.dense_ms = (fetch - rest) / 4;
  CHECK(cached(spec, 0.05).prefetch_delay_ms == Approx(0.75 * (fetch - rest)));
  spec.training.dense_ms = fetch;
  CHECK(cached(spec, 0.05).cost_ms == Approx(rest));
  spec.training.pipeline = Pipeline::kNone;
  CHECK(cached(spec, 0.05).prefetch_delay_ms == Approx(fetch));
}

TEST_CASE("a hot row loads its shard, and scrambling spreads the rest") {
  Spec spec = native(8, 8, {zipf_table("t", 8 * kGiB, 100, 1.2)});
  spec.tables[0].constraints = {{kRowWise}, {kFused}};
  spec.tables[0].constraints.exchanges = {Exchange::kPooled};
  const PlanResult result = plan(spec, {make_proposer("greedy")});
  TablePlan table = result.plan.tables.at(0);
  CHECK(table.row_order == RowOrder::kScrambled);
  std::vector<double> lookups;
  for (const RankEstimate& rank : result.evaluation.ranks) lookups.push_back(rank.cost[kLookup]);
  CHECK(std::ranges::max(lookups) > 1.5 * std::ranges::min(lookups));
  table.row_order = RowOrder::kIdentity;
  CHECK(rated(spec, {table}).cost_ms > 1.5 * result.evaluation.cost_ms);
}

TEST_CASE("row shards may take some of the hosts") {
  Spec spec = native(8, 2, {zipf_table("t", 250 * kGiB, 1)});
  spec.tables[0].constraints = {{kRowWise}, {kFused}};
  CHECK(planned(spec).plan.tables.at(0).shards.size() >= 4);
  spec.tables[0].constraints.ranks = {2, 3, 4, 5};
  CHECK(planned(spec).plan.tables.at(0).shards.size() == 4);
}

TEST_CASE("a table of pooled and sequence features exchanges what the two would apart") {
  const auto rated_with = [](std::vector<Feature> features) {
    Table table = table_of("t", kGiB);
    table.features = std::move(features);
    return rated(native(2, 2, {table}), {whole(table, 0)}).ranks[0].cost[kForwardComms];
  };
  const Feature bag{.name = "bag", .pooling_factor = 3};
  const Feature history{.name = "history", .pooling_factor = 20, .pooling = Pooling::kNone};
  const Feature unused{.name = "unused", .pooling_factor = 0, .pooling = Pooling::kNone};
  const double fixed = rated_with({unused});
  CHECK(rated_with({history}) - fixed == Approx(20 * (rated_with({bag}) - fixed)));
  CHECK(rated_with({bag, history}) == Approx(rated_with({bag}) + rated_with({history}) - fixed));
}

TEST_CASE("a table with no lookups is planned, and leaves the HBM to the others") {
  Spec spec = native(1, 1, {zipf_table("idle", 50 * kGiB, 0), zipf_table("used", 50 * kGiB, 10)});
  spec.cost_model = GENERATE(CostModelKind::kNative, CostModelKind::kTorchRec);
  if (GENERATE(false, true)) {
    spec.tables[0].access =
        Access{.unique_lookups = 9, .miss_curve = {{0, 1}}, .pooling_factor = 2};
  }
  const Plan plan = planned(spec).plan;
  REQUIRE(plan.tables.size() == 2);
  const Evaluation evaluation = check(spec, plan);
  CHECK(evaluation.tables[0].cost.memory.host.weights > 0);
  CHECK(evaluation.tables[1].cost.memory.host.weights == 0);
  CHECK(std::isfinite(evaluation.cost_ms));
}

TEST_CASE("no cut of a pruned table takes less memory than the bound assumes") {
  Table table = zipf_table("t", kGiB, 50);
  table.num_embeddings = 1'000'000;
  const std::int64_t rows = GENERATE(513, 600, 768, 1025);
  table.pruning = {.physical_rows = rows};
  table.access->zipf = GENERATE(0.0, 1.05);
  const Spec spec = native(2, 2, {table});
  const auto model = make_cost_model(spec);
  const Split split{.sharding_type = kRowWise, .row_parts = 2};
  const auto block = [&](std::int64_t first, std::int64_t end) {
    return ShardQuery{
        .split = split, .first_row = first, .size = {end - first, table.embedding_dim}};
  };
  const auto hbm_of = [&](const ShardQuery& shard) {
    return model->shard_cost(shard).memory.hbm.total();
  };
  const Bytes least = model->least_cost(block(0, rows)).parts.front().memory.hbm.total();
  for (std::int64_t cut = row_unit(table); cut < rows; cut += row_unit(table)) {
    CAPTURE(rows, cut);
    CHECK(least <= hbm_of(block(0, cut)) + hbm_of(block(cut, rows)));
  }
}
