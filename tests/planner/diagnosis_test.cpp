#include <algorithm>

#include "fixtures.hpp"
#include "rowstow/planner/planner.hpp"
#include "support/catch.hpp"
#include "support/specs.hpp"

using namespace rowstow;
using namespace rowstow::testing;

namespace {

bool offers(const Diagnosis& diagnosis, const std::string& words) {
  return std::ranges::any_of(diagnosis.fixes, [&](const Fix& fix) {
    return fix.description.find(words) != std::string::npos;
  });
}

}  // namespace

TEST_CASE("a fix puts no more devices in a host than its preset has") {
  const Spec spec = parse_spec(R"({"topology": {"hardware": "a10-24gb", "world_size": 2},
    "training": {"batch_size": 64, "optimizer": "sgd"},
    "tables": [{"name": "t", "num_embeddings": "200M", "embedding_dim": 128,
                "constraints": {"compute_kernels": "fused"}}]})");
  CHECK(offers(plan(spec).diagnosis, "use 8 devices"));
}

TEST_CASE("each memory would do alone, but both together are too small") {
  Spec spec = cluster(2, 2, 40 * kGiB);
  spec.topology.ddr_per_host = 60 * kGiB;
  for (const char* name : {"a", "b", "c", "d", "e"})
    spec.tables.push_back(table_of(name, 30 * kGiB));
  const PlanResult result = plan(spec);
  CHECK(result.status == Status::kInfeasible);
  CHECK(static_cast<double>(result.diagnosis.shortfall()) == Approx(10.0 * kGiB).epsilon(0.01));
  CHECK(offers(result.diagnosis, "host memory per host"));
  CHECK(offers(result.diagnosis, "use 3 devices"));
  CHECK(offers(result.diagnosis, "fp16"));
}

TEST_CASE("the constraint in conflict is named, with its tables") {
  Spec spec = whole_tables(4, 40 * kGiB, {30, 25, 1});
  const bool by_label = GENERATE(true, false);
  for (int i : {0, 1}) {
    if (by_label) spec.tables[i].constraints.colocate = "pair";
    if (!by_label) spec.tables[i].constraints.ranks = {2};
  }
  const PlanResult result = plan(spec);
  CHECK(result.status == Status::kInfeasible);
  CHECK_THAT(result.diagnosis.reason, mentions(by_label ? "colocate \"pair\"" : "ranks [2]"));
  CHECK(result.diagnosis.tables == std::vector<std::string>{"t0", "t1"});
  CHECK(format_bytes(result.diagnosis.shortfall()) == "15.00 GiB");
  CHECK(offers(result.diagnosis, by_label ? "lift colocate" : "lift ranks"));
}

TEST_CASE("a packing that the partitioners miss is not found by greedy, and found by auto") {
  const Spec spec = whole_tables(3, 100 * kGiB + 64 * kMiB, {46, 31, 23, 43, 38, 19, 36, 35, 29});
  const PlanResult greedy = plan(spec, {make_proposer("greedy")});
  CHECK(greedy.status == Status::kNotFound);
  CHECK(offers(greedy.diagnosis, "default search"));
  CHECK(plan(spec, {.search = {.effort = 0}}).found());
}

TEST_CASE("a search that runs out of work proves nothing") {
  // Three tables are too many for a rank, and their sizes all differ, which defeats symmetry.
  std::vector<double> sizes(41);
  for (std::size_t i = 0; i < sizes.size(); ++i) sizes[i] = 34 + 0.01 * static_cast<double>(i);
  const PlanResult result = plan(whole_tables(20, 100 * kGiB, sizes),
                                 {.search = {.effort = 0.01}, .suggest_fixes = false});
  CHECK(result.status == Status::kNotFound);
  CHECK(result.diagnosis.shortfall() > 0);
}

TEST_CASE("the shortfall of a failed packing is that of the nearest one") {
  // The device holds one table whole, and the host is 1 GiB short of the other four.
  Spec spec = whole_tables(1, 15 * kGiB, {10, 10, 10, 10, 10});
  spec.topology.ddr_per_host = 39 * kGiB;
  for (Table& table : spec.tables)
    table.constraints.compute_kernels.push_back(ComputeKernel::kFusedUvm);
  const PlanResult result = plan(spec, {.search = {.effort = 0.01}, .suggest_fixes = false});
  CHECK(result.diagnosis.resource == Resource::kHostMemory);
  CHECK(result.diagnosis.shortfall() == kGiB);
}

TEST_CASE("every fix that is offered gives a plan") {
  int fixes = 0;
  for (int seed = 0; seed < 40; ++seed) {
    INFO("seed " << seed);
    Spec spec = random_spec(seed, {.most_tables = 4, .most_hosts = 2, .most_ranks_per_host = 2});
    spec.topology.hbm /= 4;
    const PlanOptions options{.search = {.effort = 0.01}};
    const PlanResult result = plan(spec, options);
    CHECK(result.diagnosis.fixes.size() <= 3);
    for (const Fix& fix : result.diagnosis.fixes) {
      CHECK(plan(with_settings(spec, fix.settings), options).found());
      ++fixes;
    }
  }
  CHECK(fixes > 20);
}

TEST_CASE("the checker rates a plan that is over memory, and says by how much") {
  Spec spec = whole_tables(2, 40 * kGiB, {30, 30});
  Plan overfull = plan(spec).plan;
  overfull.tables.at(0).shards = overfull.tables.at(1).shards;
  CHECK_THAT(check(spec, overfull).faults.at(0),
             mentions("of HBM and has 40 GiB, short by 20.00 GiB"));

  spec.topology.ddr_per_host = 50 * kGiB;
  for (Table& table : spec.tables) table.constraints = {};
  for (TablePlan& table : overfull.tables) table.compute_kernel = ComputeKernel::kFusedUvm;
  const Evaluation rated = check(spec, overfull);
  CHECK_THAT(rated.faults.at(0), mentions("host 0: needs 60 GiB of host memory"));
  CHECK(rated.cost_ms > 0);
}
