// The kinds of trouble that people report with sharding planners.

#include <algorithm>
#include <set>

#include "rowstow/planner/planner.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"

using namespace rowstow;

namespace {

Spec load_case(const std::string& name, const std::vector<std::string>& settings = {}) {
  return load_spec(testing::source_path("tests/data/cases/" + name + ".json"), {settings});
}

PlanResult planned(const std::string& name, const std::vector<std::string>& settings = {}) {
  PlanResult result = plan(load_case(name, settings), {.search = {.effort = 0.2}});
  REQUIRE(result.found());
  return result;
}

int rank_of(const PlanResult& result, std::size_t table) {
  return result.plan.tables.at(table).shards.at(0).rank;
}

}  // namespace

TEST_CASE("Adam's state counts, and offloading is the fix") {
  const PlanResult result = plan(load_case("adam_state"));
  CHECK(result.status == Status::kInfeasible);
  CHECK(format_bytes(result.diagnosis.needed) == "143.05 GiB");
  CHECK(result.diagnosis.available == 80 * kGiB);
  CHECK_THAT(result.diagnosis.fixes.at(0).description, mentions("offloading"));
  CHECK(planned("adam_state", {"training.optimizer=none"})
            .evaluation.ranks[0]
            .cost.memory.hbm.optimizer_state == 0);
}

TEST_CASE("a tight packing is found") {
  const PlanResult result = planned("tight_packing");
  CHECK(result.status == Status::kOptimal);
  for (const RankEstimate& rank : result.evaluation.ranks)
    CHECK(rank.cost.memory.hbm.weights == 60 * kGiB);
}

TEST_CASE("three into two is proved infeasible as a packing, and row_wise is the fix") {
  const PlanResult result = plan(load_case("three_into_two"));
  CHECK(result.status == Status::kInfeasible);
  CHECK_THAT(result.diagnosis.reason, mentions("no packing"));
  CHECK(format_bytes(result.diagnosis.shortfall()) == "20.00 GiB");
  CHECK(result.diagnosis.tables.size() == 3);
  CHECK_THAT(result.diagnosis.fixes.at(0).description, mentions("row_wise"));
}

TEST_CASE("specs that cannot be honoured are refused with the reason") {
  CHECK_THROWS_WITH(load_case("misspelt_type"),
                    mentions(R"(tables[0].constraints.sharding_types[0] = "rowwise")"));
  CHECK_THROWS_WITH(load_case("replica_in_cache"), mentions("sharding_types") &&
                                                       mentions("compute_kernels") &&
                                                       mentions("only with dense"));
  CHECK_THROWS_WITH(load_case("width_130_torchrec"), mentions("multiple of 4"));
}

TEST_CASE("host memory is a pool") {
  const PlanResult result = planned("host_pool");
  CHECK(rank_of(result, 0) / 8 != rank_of(result, 1) / 8);
  CHECK(plan(load_case("host_pool", {"topology.ddr_per_rank=64GiB"})).status ==
        Status::kInfeasible);
}

TEST_CASE("colocated tables share a rank, and the rest are balanced") {
  const PlanResult result = planned("colocate");
  CHECK(std::set{rank_of(result, 0), rank_of(result, 1), rank_of(result, 2)}.size() == 1);
  CHECK(result.evaluation.ranks[rank_of(result, 0)].shards == 3);
  CHECK(result.status == Status::kOptimal);
  CHECK(std::ranges::count(result.evaluation.ranks, 0, &RankEstimate::shards) == 0);
}

TEST_CASE("a table's constraints merge with the defaults") {
  const TablePlan table = planned("defaults_merge").plan.tables.at(0);
  CHECK(table.sharding_type == ShardingType::kRowWise);
  CHECK(table.compute_kernel == ComputeKernel::kFused);
}

TEST_CASE("fewer rows than ranks") {
  CHECK(planned("fewer_rows_than_ranks").plan.tables.at(0).shards ==
        std::vector<Shard>{{0, {0, 0}, {1, 128}},
                           {1, {1, 0}, {1, 128}},
                           {2, {2, 0}, {0, 128}},
                           {3, {2, 0}, {0, 128}}});
}

TEST_CASE("ranks, an exact cache size and unequal devices are honoured") {
  const PlanResult result =
      planned("colocate", {"tables[t0].constraints.ranks=[5]",
                           "tables[t1].constraints.compute_kernels=fused_uvm_caching",
                           "tables[t1].constraints.cache_load_factor=0.37",
                           R"(topology.devices=[{"ranks": [0, 1], "hbm": "1 MiB"}])"});
  CHECK(rank_of(result, 3) == 5);
  CHECK(result.plan.tables.at(4).cache_load_factor == 0.37);
  CHECK(result.evaluation.ranks[0].cost.memory.hbm.total() <= kMiB);
  CHECK_THAT(result.evaluation.notes.at(0), mentions("uniformly accessed") && mentions("t1"));
}

TEST_CASE("the native model takes any width") {
  const PlanResult result = planned("width_130_native");
  for (const Shard& shard : result.plan.tables.at(0).shards) {
    CHECK(130 % shard.size.columns == 0);
  }
}

TEST_CASE("unequal devices get an uneven split") {
  const PlanResult result = planned("unequal_devices");
  const std::vector<Shard>& shards = result.plan.tables.at(0).shards;
  REQUIRE(shards.size() == 2);
  CHECK(result.evaluation.ranks[0].cost.memory.hbm.weights > 60 * kGiB);
  CHECK(result.evaluation.ranks[0].cost.memory.hbm.total() <= 80 * kGiB);
  CHECK(result.evaluation.ranks[1].cost.memory.hbm.total() <= 40 * kGiB);
}

TEST_CASE("a narrow table's cache takes HBM by its lines, not by the table's rows") {
  const PlanResult result = planned("narrow_cached");
  CHECK(result.plan.tables.at(0).compute_kernel == ComputeKernel::kFusedUvmCaching);
  CHECK(result.evaluation.ranks[0].cost.memory.hbm.total() <= kGiB);
}
