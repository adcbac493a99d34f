#include <fmt/format.h>

#include <functional>

#include "rowstow/spec/internal/placement_check.hpp"
#include "support/catch.hpp"
#include "support/specs.hpp"

using namespace rowstow;
using enum ShardingType;

namespace {

/// One table of 10 by 8, as a grid on two hosts of two ranks.
struct Grid {
  Spec spec = testing::cluster(4, 2, kGiB);
  Plan plan{.tables = {{.name = "t",
                        .sharding_type = kGridShard,
                        .shards = {{0, {0, 0}, {5, 4}},
                                   {1, {5, 0}, {5, 4}},
                                   {2, {0, 4}, {5, 4}},
                                   {3, {5, 4}, {5, 4}}}}}};
  Constraints& constraints =
      spec.tables
          .emplace_back(Table{.name = "t",
                              .num_embeddings = 10,
                              .embedding_dim = 8,
                              .constraints = {.sharding_types = {kGridShard, kDataParallel,
                                                                 kTableColumnWise, kRowWise},
                                              .min_partition = 4}})
          .constraints;
  TablePlan& table = plan.tables[0];

  std::string faults() const {
    return fmt::to_string(fmt::join(placement_faults(spec, plan), "; "));
  }
};

}  // namespace

TEST_CASE("the checker finds each kind of fault") {
  REQUIRE(Grid().faults().empty());
  const std::vector<std::pair<std::function<void(Grid&)>, std::string>> cases{
      {[](Grid& g) { g.table.name = "u"; }, "t: is missing from the plan; u: is not in the spec"},
      {[](Grid& g) { g.plan.tables.push_back(TablePlan(g.table)); }, "twice"},
      {[](Grid& g) { g.table.shards.clear(); }, "has no shards"},
      {[](Grid& g) { g.table.shards.pop_back(); }, "exactly once"},
      {[](Grid& g) { g.table.shards[3] = g.table.shards[1]; }, "exactly once"},
      {[](Grid& g) { g.table.shards[0].size.rows = 6; }, "exactly once"},
      {[](Grid& g) { g.table.shards[1].size.rows = INT64_MAX; }, "not a rectangle inside"},
      {[](Grid& g) { g.table.shards[0].rank = 4; }, "rank 4 is outside"},
      {[](Grid& g) { g.table.shards[1].rank = 3; }, "whole hosts"},
      {[](Grid& g) { g.table.sharding_type = kRowWise; }, "must not split columns"},
      {[](Grid& g) { g.table.sharding_type = kTableColumnWise; }, "must not split rows"},
      {[](Grid& g) { g.table.sharding_type = kDataParallel; }, "one whole copy on every rank"},
      {[](Grid& g) { g.table.compute_kernel = ComputeKernel::kDense; },
       "dense needs sharding type data_parallel"},
      {[](Grid& g) { g.table.compute_kernel = ComputeKernel::kFusedUvmCaching; },
       "needs a cache_load_factor"},
      {[](Grid& g) { g.table.row_order = RowOrder::kScrambled; }, "only row_order identity"},
      {[](Grid& g) { g.constraints.sharding_types = {kTableWise}; },
       "not among its sharding_types"},
      {[](Grid& g) { g.constraints.compute_kernels = {ComputeKernel::kFusedUvm}; },
       "not among its compute_kernels"},
      {[](Grid& g) { g.constraints.min_partition = 8; }, "narrower than min_partition"},
      {[](Grid& g) {
         g.constraints.ranks = {0, 1, 2};
       },
       "rank 3 is not among its ranks"},
      {[](Grid& g) { g.constraints.colocate = "x"; }, "on 4 ranks"},
      {[](Grid& g) {
         g.table.sharding_type = kTableColumnWise;
         g.table.shards = {{1, {0, 0}, {10, 4}}, {2, {0, 4}, {10, 4}}};
       },
       "one host"},
      {[](Grid& g) {
         g.table.compute_kernel = ComputeKernel::kFusedUvmCaching;
         g.table.cache_load_factor = 0.1;
         g.constraints.min_cache_load_factor = 0.2;
       },
       "below the floor"}};
  for (const auto& [damage, expected] : cases) {
    Grid grid;
    damage(grid);
    CHECK_THAT(grid.faults(), mentions(expected));
  }
}

TEST_CASE("an uneven split on some ranks is for the native model only") {
  Grid grid;
  grid.table.sharding_type = kRowWise;
  grid.table.shards = {{3, {7, 0}, {3, 8}}, {1, {0, 0}, {7, 8}}, {0, {10, 0}, {0, 8}}};
  CHECK_THAT(grid.faults(), mentions("even split"));
  grid.spec.cost_model = CostModelKind::kNative;
  CHECK(grid.faults().empty());
}
