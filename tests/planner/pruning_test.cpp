#include <algorithm>

#include "rowstow/cost_model/miss_curve.hpp"
#include "rowstow/planner/check.hpp"
#include "rowstow/planner/replan.hpp"
#include "rowstow/planner/whatif.hpp"
#include "rowstow/spec/internal/placement_check.hpp"
#include "rowstow/spec/io.hpp"
#include "rowstow/spec/layout.hpp"
#include "support/catch.hpp"

using namespace rowstow;

namespace {

/// 47.7 GiB unpruned, on four devices of 4 GiB.
Spec pruned_users(std::vector<std::string> settings = {}) {
  return parse_spec(R"({
    "topology": {"hardware": "h100-80gb", "world_size": 4, "hbm": "4 GiB", "reserved_hbm": 0},
    "training": {"batch_size": 4096, "optimizer": "sgd"},
    "tables": [{"name": "user", "num_embeddings": 100000000, "embedding_dim": 128,
                "access": {"zipf": 1.05}, "pruning": {"physical_rows": 10000000},
                "constraints": {"compute_kernels": ["fused"]}}]})",
                    {std::move(settings)});
}

Plan users_cut_at(std::int64_t row) {
  return {
      .tables = {{.name = "user",
                  .sharding_type = ShardingType::kRowWise,
                  .shards = {{0, {0, 0}, {row, 128}}, {1, {row, 0}, {10'000'000 - row, 128}}}}}};
}

}  // namespace

TEST_CASE("a pruning block is written as it was read, and checked") {
  const Spec spec =
      pruned_users({"tables[user].pruning.evict_by=scores", "tables[user].pruning.decay=0.25"});
  CHECK(spec.tables[0].pruning == Pruning{10'000'000, 1000, 10, 0.25, EvictBy::kScores});
  CHECK(parse_spec(to_json(spec)) == spec);
  for (const std::string setting :
       {"physical_rows=0", "physical_rows=100000001", "interval=0", "sample_interval=1001",
        "decay=1.5", "bucket_rows=257", "evict_by=age"}) {
    CHECK_THROWS_WITH(pruned_users({"tables[user].pruning." + setting}),
                      mentions("pruning." + setting.substr(0, setting.find('='))));
  }
  CHECK_THROWS_WITH(pruned_users({"cost_model=torchrec"}), mentions("only rowstow's own runtime"));
}

TEST_CASE("the planner places physical rows, cut between buckets") {
  const Spec spec = pruned_users({"tables[user].constraints.sharding_types=[\"row_wise\"]"});
  const PlanResult result = plan(spec);
  REQUIRE(result.found());
  std::int64_t rows = 0;
  for (const Shard& shard : result.plan.tables[0].shards) {
    rows += shard.size.rows;
    CHECK(shard.offset.rows % 256 == 0);
  }
  CHECK(rows == 10'000'000);
  CHECK(placement_faults(spec, users_cut_at(5'120'000)).empty());
  CHECK_THAT(placement_faults(spec, users_cut_at(5'000'000)).at(0),
             mentions("multiples of pruning.bucket_rows"));
  CHECK(replan(spec, result.plan).result.found());
}

TEST_CASE("the map, utilities and scores take memory and time") {
  const Plan placed = users_cut_at(5'120'000);
  const Spec counted = pruned_users(),
             scored = pruned_users({"tables[user].pruning.keep_scores=true"});
  constexpr double kIds = 51'200'000, kRows = 5'120'000,
                   kRing = 16.0 * kScoreRingEntries * kScoreRingIds;
  CHECK(rank_bytes(counted, placed, 0).hbm.pruning == Approx(5 * kIds + kRows).margin(2048));
  CHECK(rank_bytes(scored, placed, 0).hbm.pruning ==
        Approx(13 * kIds + kRows + kRing).margin(4096).epsilon(0));
  CHECK(rank_bytes(scored, placed, 0).host.pruning == Approx(kRing).margin(2048));

  const auto work = [&](const Spec& spec) { return check(spec, placed).tables[0].cost.total_ms(); };
  CHECK(work(scored) > work(counted));
  CHECK(work(pruned_users({"tables[user].pruning.interval=10"})) > work(counted));
  CHECK(work(pruned_users({"tables[user].pruning.sample_interval=1"})) > work(counted));
}

TEST_CASE("ids that share a row count as one distinct row") {
  const auto distinct = [](const std::string& rows) {
    const Spec spec = pruned_users({"tables[user].pruning.physical_rows=" + rows});
    return miss_curve(spec, spec.tables[0]).unique_lookups();
  };
  CHECK(distinct("1") == Approx(1));
  CHECK(distinct("1000") <= 1000);
  CHECK(distinct("100000000") ==
        Approx(zipf_miss_curve(100'000'000, 4 * 4096, 1.05).unique_lookups()));
}

TEST_CASE("whatif varies the pruned size, and each size is a model of its own") {
  const Study study =
      whatif(pruned_users(), {.vary = {"tables[user].pruning.physical_rows=x0.5,x2,x10"}});
  REQUIRE(study.scenarios.size() == 3);
  CHECK(physical_rows(study.scenarios[1].spec.tables[0]) == 20'000'000);
  CHECK(study.scenarios[0].pareto);
  CHECK(study.scenarios[1].pareto);
  CHECK_FALSE(study.scenarios[2].feasible());
}
