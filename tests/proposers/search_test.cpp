// What each proposer and partitioner promises beyond the common contract.

#include <algorithm>

#include "rowstow/planner/planner.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"
#include "support/specs.hpp"

using namespace rowstow;
using namespace rowstow::testing;
using enum ComputeKernel;

namespace {

Table skewed_table(const std::string& name, Bytes weights, double pooling_factor) {
  Table table = table_of(name, weights);
  table.pooling_factor = pooling_factor;
  table.access = Access{.zipf = 1.05};
  return table;
}

Spec prefetching(int world_size, Bytes hbm, std::vector<Table> tables) {
  Spec spec = cluster(world_size, world_size, hbm);
  spec.training.pipeline = Pipeline::kPrefetch;
  spec.tables = std::move(tables);
  return spec;
}

std::vector<BudgetProbe> probes_of(const PlanResult& result) {
  return result.plan.search.value_or(SearchRecord{}).probes;
}

/// Puts every table's first candidate on one rank.
class AllOnRank final : public Proposer {
 public:
  explicit AllOnRank(int rank) : rank_(rank) {}
  std::string name() const override { return "mine"; }
  Proposal propose(const Search& search) const override {
    return {Assignment(search.space.table_count(), {.ranks = {rank_}})};
  }

 private:
  int rank_;
};

}  // namespace

TEST_CASE("binary search stops in the wrong valley, and Luus-Jaakola does not") {
  const Spec spec = load_spec(source_path("tests/data/two_valleys.json"));
  const auto scale_up = [&](LineSearch method, std::uint64_t seed) {
    return plan(spec, {make_proposer("scaleup"), {.seed = seed, .budget_search = method}});
  };
  const auto cost_of = [](const BudgetProbe& probe) { return probe.cost_ms.value_or(1e9); };
  const PlanResult binary = scale_up(LineSearch::kBinary, 0);
  const BudgetProbe shallow = std::ranges::min(probes_of(binary), {}, cost_of);
  for (std::uint64_t seed = 0; seed < 5; ++seed) {
    const PlanResult result = scale_up(LineSearch::kLuusJaakola, seed);
    CHECK(probes_of(result).size() == 16);
    CHECK(result.evaluation.cost_ms < 0.95 * binary.evaluation.cost_ms);
    // Between the two lies the ridge at which binary search turned back.
    const BudgetProbe deep = std::ranges::min(probes_of(result), {}, cost_of);
    CHECK(std::ranges::any_of(probes_of(binary), [&](const BudgetProbe& probe) {
      return (probe.budget > shallow.budget) != (probe.budget > deep.budget) &&
             cost_of(probe) > 1.02 * cost_of(shallow);
    }));
  }
}

TEST_CASE("the scale-up gives HBM where it saves the most, and moves a table wholly in if it can") {
  const Spec spec =
      prefetching(1, 12 * kGiB,
                  {skewed_table("busy", 20 * kGiB, 50), skewed_table("idle", 20 * kGiB, 1),
                   skewed_table("small", kGiB, 20)});
  const PlanResult result = plan(spec, {make_proposer("scaleup")});
  const auto& tables = result.plan.tables;
  REQUIRE(tables.size() == 3);
  CHECK(tables[0].cache_load_factor > 10 * tables[1].cache_load_factor.value_or(1));
  CHECK(tables[2].compute_kernel == kFused);
  CHECK(probes_of(result).at(0).budget == 0);
  CHECK(result.evaluation.cost_ms < probes_of(result).at(0).cost_ms);
}

TEST_CASE("the scale-up buys past the flat stretch before a cliff") {
  Table cliff = table_of("cliff", 20 * kGiB);
  cliff.access = Access{.unique_lookups = 500, .miss_curve = {{0, 1}, {0.3, 1}, {0.31, 0}}};
  const Spec spec = prefetching(1, 8 * kGiB, {cliff, table_of("uniform", 20 * kGiB)});
  CHECK(plan(spec, {make_proposer("scaleup")}).plan.tables.at(0).cache_load_factor >= 0.31);
}

TEST_CASE("the memory-balanced partitioner evens out HBM at nearly the same cost") {
  Spec spec = prefetching(2, 80 * kGiB,
                          {table_of("a", 30 * kGiB), table_of("b", kGiB), table_of("c", 30 * kGiB),
                           table_of("d", kGiB)});
  for (Table& table : spec.tables) table.constraints = {{ShardingType::kTableWise}, {kFused}};
  const auto packed = [&](Partitioner partitioner) {
    return plan(spec, {make_proposer("greedy"), {.partitioner = partitioner}}).evaluation;
  };
  const Evaluation greedy = packed(Partitioner::kGreedy);
  const Evaluation balanced = packed(Partitioner::kMemoryBalanced);
  CHECK(greedy.ranks.at(0).cost.memory.hbm.weights == 60 * kGiB);
  CHECK(balanced.ranks.at(0).cost.memory.hbm.weights == 31 * kGiB);
  CHECK(balanced.cost_ms <= greedy.cost_ms * 1.02);
}

TEST_CASE("among plans of nearly equal cost, auto prefers the simpler") {
  // One table sets the cost, so the others can be anything at all.
  Table slow = skewed_table("a_slow", kGiB, 5000);
  slow.constraints.sharding_types = {ShardingType::kTableWise};
  Table wide = skewed_table("b_wide", kGiB, 20);
  wide.embedding_dim = 1024;
  Table huge = skewed_table("c_huge", 100 * kGiB, 1);
  huge.constraints = {{ShardingType::kTableWise}, {kFusedUvmCaching}};
  const PlanResult result = plan(prefetching(4, 40 * kGiB, {slow, wide, huge}));
  CHECK(result.status == Status::kOptimal);
  CHECK(result.plan.tables.at(1).shards.size() == 1);
  CHECK(result.plan.tables.at(1).compute_kernel == kFused);
  CHECK(result.plan.tables.at(2).cache_load_factor < 0.001);
}

TEST_CASE("annealing beats its starts, and each switch leaves a valid plan") {
  const Spec spec = load_spec(source_path("tests/data/two_valleys.json"));
  const auto cost_without = [&](const std::vector<Technique>& disabled) {
    const PlanResult result = plan(spec, {.search = {.effort = 0.2, .disabled = disabled}});
    REQUIRE(result.found());
    return result.evaluation.cost_ms;
  };
  const double best = cost_without({});
  for (Technique technique : all_values<Technique>())
    CHECK(cost_without({technique}) > 0.97 * best);
  CHECK(best < 0.99 * cost_without({Technique::kAnnealing, Technique::kExactSearch}));
  CHECK(best < 0.99 * cost_without({Technique::kCacheSizing}));
}

TEST_CASE("progress only grows, and the callback can cancel") {
  const Spec spec = load_spec(source_path("tests/data/two_valleys.json"));
  std::vector<double> shares;
  double cancel_at = 2;
  const PlanOptions options{
      .search = {.effort = 0.1, .progress = [&](std::string_view, double done) {
                   shares.push_back(done);
                   return done < cancel_at;
                 }}};
  REQUIRE(plan(spec, options).found());
  CHECK(std::ranges::is_sorted(shares));
  CHECK(shares.back() == 1);
  cancel_at = 0.3;
  CHECK_THROWS_AS(plan(spec, options), Cancelled);
  CHECK(shares.back() < 0.5);
}

TEST_CASE("a user's proposer is run, and its plan is checked") {
  const Spec spec = prefetching(2, 80 * kGiB, {table_of("a", kGiB), table_of("b", kGiB)});
  const PlanResult result = plan(spec, {std::make_shared<AllOnRank>(1)});
  CHECK(shards_on_rank(result.plan, 1).size() == 2);
  CHECK(result.status == Status::kFeasible);
  CHECK_THROWS_WITH(plan(spec, {std::make_shared<AllOnRank>(2)}), mentions("the checker refuses"));
}
