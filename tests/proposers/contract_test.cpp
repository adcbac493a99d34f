// What holds for every proposer and every cost model, over seeded random specs.

#include <algorithm>
#include <random>

#include "rowstow/planner/internal/enumerator.hpp"
#include "rowstow/planner/planner.hpp"
#include "rowstow/proposers/internal/exact_search.hpp"
#include "support/catch.hpp"
#include "support/specs.hpp"

using namespace rowstow;
using namespace rowstow::testing;

namespace {

/// TorchRec's loads under another rating: the sum of three phases' slowest ranks.
class SumOfMaxima final : public CostModel {
 public:
  explicit SumOfMaxima(const Spec& spec) : loads_(make_cost_model(spec)) {}
  Cost shard_cost(const ShardQuery& shard) const override { return loads_->shard_cost(shard); }
  std::array<std::size_t, kTimeTerms> phases() const override { return {0, 0, 1, 2, 2, 1}; }
  Rating rating() const override { return {}; }
  CacheSizes cache_sizes(std::size_t table) const override { return loads_->cache_sizes(table); }

 private:
  std::unique_ptr<CostModel> loads_;
};

struct Model {
  const char* name;
  CostModelKind kind;
  std::unique_ptr<CostModel> (*make)(const Spec&);

  PlanOptions options(const std::string& proposer) const {
    return {make_proposer(proposer), {.effort = 0.02, .threads = 1}, make, /*suggest_fixes=*/false};
  }
};

const std::vector<Model> kModels{
    {"torchrec", CostModelKind::kTorchRec, make_cost_model},
    {"native", CostModelKind::kNative, make_cost_model},
    {"sum of maxima", CostModelKind::kTorchRec, [](const Spec& spec) -> std::unique_ptr<CostModel> {
       return std::make_unique<SumOfMaxima>(spec);
     }}};

Estimate estimate_of(const PlanResult& result) { return result.plan.estimate.value_or(Estimate{}); }

}  // namespace

TEST_CASE("every proposer's plans pass the checker, and auto's is the cheapest") {
  const Model model = GENERATE(from_range(kModels));
  int planned = 0;
  for (int seed = 0; seed < 60; ++seed) {
    INFO(model.name << ", seed " << seed);
    const Spec spec = random_spec(seed, {.cost_model = model.kind});
    const PlanResult best = plan(spec, model.options("auto"));
    for (const char* proposer : {"auto", "greedy", "scaleup"}) {
      for (Partitioner partitioner : all_values<Partitioner>()) {
        INFO(proposer << " with " << name_of(partitioner));
        PlanOptions options = model.options(proposer);
        options.search.partitioner = partitioner;
        const PlanResult result = plan(spec, options);
        if (!result.found()) continue;
        ++planned;
        const Evaluation evaluation =
            check(spec, parse_plan(to_json(result.plan)), *model.make(spec));
        CHECK(evaluation.faults == kNoFaults);
        CHECK(evaluation.cost_ms == estimate_of(result).cost_ms);
        CHECK(estimate_of(best).lower_bound_ms <= evaluation.cost_ms * (1 + 1e-9));
        CHECK(best.status != Status::kInfeasible);
        if (partitioner != Partitioner::kGreedy) continue;
        REQUIRE(best.found());
        CHECK(estimate_of(best).cost_ms <= evaluation.cost_ms * (1 + 1e-9));
      }
    }
  }
  CHECK(planned > 120);
}

TEST_CASE("neither the order of a spec nor the threads change a byte of the plan") {
  const Model model = GENERATE(from_range(kModels));
  for (int seed = 100; seed < 115; ++seed) {
    Spec spec = random_spec(seed, {.most_tables = seed % 2 == 0 ? 2 : 12,
                                   .most_hosts = 2,
                                   .most_ranks_per_host = 2,
                                   .cost_model = model.kind});
    for (const std::string& proposer : proposer_names()) {
      if (proposer == "exhaustive" && spec.tables.size() > 2) continue;
      INFO(model.name << ", " << proposer << ", seed " << seed);
      PlanOptions options = model.options(proposer);
      const std::string first = to_json(plan(spec, options).plan);
      std::mt19937 engine(seed);
      std::ranges::shuffle(spec.tables, engine);
      for (Table& table : spec.tables) {
        std::ranges::shuffle(table.constraints.sharding_types, engine);
        std::ranges::shuffle(table.constraints.compute_kernels, engine);
        std::ranges::shuffle(table.constraints.ranks, engine);
      }
      options.search.threads = 3;
      CHECK(to_json(plan(spec, options).plan) == first);
    }
  }
}

TEST_CASE("against exhaustive search: the bound holds, and nothing feasible is called impossible") {
  const Model model = GENERATE(from_range(kModels));
  int feasible = 0;
  int infeasible = 0;
  for (int seed = 200; seed < 350; ++seed) {
    INFO(model.name << ", seed " << seed);
    const Spec spec = random_spec(
        seed,
        {.most_tables = 3, .most_hosts = 2, .most_ranks_per_host = 2, .cost_model = model.kind});
    // The oracle is asked directly, so that no proof of infeasibility can stand in for it.
    const auto costs = model.make(spec);
    std::vector<std::vector<ShardingOption>> options;
    for (std::size_t i = 0; i < spec.tables.size(); ++i)
      options.push_back(enumerate_options(spec, *costs, i));
    const SearchSpace space(spec, *costs, options);
    const SearchOptions defaults;
    const Search search(space, defaults);
    const auto oracle = make_proposer("exhaustive")->propose(search).assignment;

    const PlanResult result = plan(spec, model.options("auto"));
    if (!oracle) {
      ++infeasible;
      // The oracle knows only the listed cuts and cache sizes, so its failure proves no more.
      if (result.found()) {
        CHECK(model.kind == CostModelKind::kNative);
        continue;
      }
      CHECK((result.status == Status::kInfeasible || !internal::lists_leanest_plans(search)));
      CHECK(result.diagnosis.shortfall() > 0);
      continue;
    }
    ++feasible;
    const Evaluation optimum = check(spec, {.tables = space.table_plans(*oracle)}, *costs);
    REQUIRE(optimum.faults == kNoFaults);
    REQUIRE(result.found());
    CHECK(search.relaxation.lower_bound_ms <= optimum.cost_ms * (1 + 1e-9));
    CHECK(estimate_of(result).lower_bound_ms <=
          std::min(optimum.cost_ms, estimate_of(result).cost_ms) * (1 + 1e-9));
    CHECK(estimate_of(result).cost_ms <=
          optimum.cost_ms * (model.kind == CostModelKind::kNative ? 1.006 : 1.001));
  }
  CHECK(feasible > 50);
  CHECK(infeasible > 10);
}

TEST_CASE("exhaustive search finds what trying every plan through the checker finds") {
  for (int seed = 0; seed < 30; ++seed) {
    std::mt19937 engine(seed);
    Spec spec = cluster(3, seed % 2 == 0 ? 3 : 1, 40 * kGiB);
    Plan trial;
    for (int i = 0; i < 5; ++i) {
      Table& table = spec.tables.emplace_back(
          table_of(std::to_string(i), static_cast<Bytes>(12 + engine() % 4 * 6) * kGiB));
      table.pooling_factor = static_cast<double>(1 + engine() % 3);
      table.constraints = {{ShardingType::kTableWise}, {ComputeKernel::kFused}};
      trial.tables.push_back(
          {.name = table.name, .shards = {{0, {}, {table.num_embeddings, 128}}}});
    }
    const auto model = make_cost_model(spec);
    double least = 0;
    for (int code = 0; code < 243; ++code) {
      for (int i = 0, rest = code; i < 5; ++i, rest /= 3) trial.tables[i].shards[0].rank = rest % 3;
      const Evaluation rated = check(spec, trial, *model);
      if (rated.valid() && (least == 0 || rated.cost_ms < least)) least = rated.cost_ms;
    }
    const PlanResult result = plan(spec, kModels[0].options("exhaustive"));
    CHECK(result.status == (least > 0 ? Status::kOptimal : Status::kInfeasible));
    CHECK(result.evaluation.cost_ms == Approx(least));
  }
}
