// Plans under `torchrec` fit by what FBGEMM allocates, and keep its limits.

#include <algorithm>
#include <set>

#include "rowstow/planner/explain.hpp"
#include "rowstow/planner/planner.hpp"
#include "support/catch.hpp"
#include "support/specs.hpp"

using namespace rowstow;
using namespace rowstow::testing;
using enum ComputeKernel;
using enum ShardingType;

namespace {

Spec one_gpu(Bytes hbm, std::vector<Table> tables) {
  Spec spec = cluster(1, 1, hbm);
  spec.topology.ddr_per_host.reset();
  spec.topology.ddr_per_rank = 4 * kTiB;
  spec.training.pipeline = Pipeline::kNone;
  spec.tables = std::move(tables);
  return spec;
}

Table cached(const std::string& name, std::int64_t rows, std::int64_t width) {
  return {.name = name,
          .num_embeddings = rows,
          .embedding_dim = width,
          .constraints = {{kTableWise}, {kFusedUvmCaching}}};
}

/// Each table whole on rank 0.
Plan whole(const Spec& spec, ComputeKernel kernel, std::optional<double> load_factor = {}) {
  Plan plan;
  for (const Table& table : spec.tables) {
    plan.tables.push_back({.name = table.name,
                           .compute_kernel = kernel,
                           .cache_load_factor = load_factor,
                           .shards = {{0, {}, {table.num_embeddings, table.embedding_dim}}}});
  }
  return plan;
}

bool has_fault(const Evaluation& rated, std::string_view words) {
  return std::ranges::any_of(
      rated.faults, [&](const std::string& fault) { return fault.find(words) != fault.npos; });
}

}  // namespace

TEST_CASE("a shared cache's lines are as wide as its widest shard, except under prefetch") {
  Spec spec = one_gpu(64 * kGiB, {cached("a", 1 << 20, 256), cached("b", 1 << 22, 32)});
  const Plan plan = whole(spec, kFusedUvmCaching, 0.25);
  const auto lines = [&] { return check(spec, plan).ranks[0].cost.memory.hbm.cache_lines; };
  const Bytes a = (1 << 18) + 33;
  const Bytes b = (1 << 20) + 33;
  CHECK(lines() == (a + b) * 1024);
  spec.training.pipeline = Pipeline::kPrefetch;
  CHECK(lines() == a * 1024 + b * 128);
}

TEST_CASE("caches of several widths are planned to fit once merged") {
  Spec spec = one_gpu(16 * kGiB, {cached("a", 30'000'000, 192), cached("b", 200'000'000, 48)});
  spec.tables[1].pooling_factor = 10;
  const PlanResult result = plan(spec);
  REQUIRE(result.found());
  const auto lines = [&](int i) {
    return result.plan.tables[i].cache_load_factor.value_or(0) *
           static_cast<double>(spec.tables[i].num_embeddings);
  };
  const double bytes = (lines(0) + lines(1)) * (192 * 4 + 16) + 4 * 230e6;
  CHECK(bytes <= 16.0 * kGiB);
  CHECK(bytes >= 15.5 * kGiB);
  CHECK(explain(spec, result.plan).tradeoff.has_value());

  SECTION("or kept apart, where their sizes are fixed") {
    for (Table& table : spec.tables) table.constraints.cache_load_factor = 0.2;
    CHECK(plan(spec).status == Status::kNotFound);
    spec.tables[1].constraints.sharding_types = {kTableWise, kRowWise};
    spec.tables[0].constraints.compute_kernels = {kFusedUvm, kFusedUvmCaching};
    CHECK(plan(spec).found());
  }
}

TEST_CASE("optimizer state is fp32, and row-wise state stays in HBM") {
  Spec spec = one_gpu(64 * kGiB, {{.name = "t", .num_embeddings = 1000, .embedding_dim = 64}});
  spec.tables[0].data_type = DataType::kFp16;
  const auto memory = [&](OptimizerType type, ComputeKernel kernel) {
    spec.training.optimizer.type = type;
    return check(spec, whole(spec, kernel)).ranks[0].cost.memory;
  };
  CHECK(memory(OptimizerType::kAdam, kFused).hbm.optimizer_state == 1000 * 64 * 8);
  CHECK(memory(OptimizerType::kAdagrad, kFusedUvm).host.optimizer_state == 1000 * 64 * 4);
  CHECK(memory(OptimizerType::kRowwiseAdagrad, kFusedUvm).hbm.optimizer_state == 4000);
  CHECK(memory(OptimizerType::kRowwiseAdagrad, kFusedUvm).host.optimizer_state == 0);
}

TEST_CASE("no shard is wider than FBGEMM's kernels take") {
  Spec spec = one_gpu(kGiB, {{.name = "t", .num_embeddings = 100, .embedding_dim = 5000}});
  const PlanResult result = plan(spec);
  REQUIRE(result.found());
  CHECK(result.plan.tables[0].shards[0].size.columns <= 2048);
  CHECK(has_fault(check(spec, whole(spec, kFused)), "2048"));
  spec.tables[0].constraints.sharding_types = {kRowWise};
  CHECK_THROWS_AS(plan(spec), InputError);
}

TEST_CASE("an LFU cache stays under FBGEMM's limit of sets, over all its tables") {
  Spec spec = one_gpu(80 * kGiB, {cached("a", 700'000'000, 8), cached("b", 600'000'000, 8)});
  for (Table& table : spec.tables) table.torchrec.cache_algorithm = CacheAlgorithm::kLfu;
  CHECK(has_fault(check(spec, whole(spec, kFusedUvmCaching, 0.5)), "sets"));
  const PlanResult result = plan(spec);
  REQUIRE(result.found());
  const double sets = (result.plan.tables[0].cache_load_factor.value_or(0) * 7e8 +
                       result.plan.tables[1].cache_load_factor.value_or(0) * 6e8) /
                      32;
  CHECK(sets < 0x1p24 - 1);
  CHECK(sets > 0.9 * 0x1p24);
}

TEST_CASE("the column shards of an EmbeddingCollection get one width") {
  Spec spec = cluster(4, 4, kGiB);
  for (const auto& [name, rows] : {std::pair{"a", 1'500'000}, {"b", 10}, {"c", 10}}) {
    spec.tables.push_back({.name = name,
                           .num_embeddings = rows,
                           .embedding_dim = 512,
                           .pooling = Pooling::kNone,
                           .constraints = {{kColumnWise}, {kFused}}});
  }
  const PlanResult result = plan(spec);
  REQUIRE(result.found());
  for (const TablePlan& table : result.plan.tables) CHECK(table.shards[0].size.columns == 128);
  Plan mixed = result.plan;
  mixed.tables[1].shards = {{0, {}, {10, 512}}};
  CHECK(has_fault(check(spec, mixed), "one width"));
  spec.tables[1].constraints.min_partition = 512;
  CHECK(!plan(spec).found());
}

TEST_CASE("a table with a fused optimizer is replicated only if that is asked for") {
  Spec spec = cluster(16, 8, kGiB);
  spec.tables = {{.name = "t", .num_embeddings = 3, .embedding_dim = 128}};
  spec.training.optimizer = {};
  const Plan replicated = plan(spec).plan;
  REQUIRE(replicated.tables[0].sharding_type == kDataParallel);
  spec.training.optimizer.learning_rate = 0.3;
  CHECK(plan(spec).plan.tables[0].sharding_type != kDataParallel);
  CHECK(has_fault(check(spec, replicated), "does not train"));
  spec.tables[0].constraints.sharding_types = {kDataParallel, kTableWise};
  CHECK(plan(spec).plan.tables[0].sharding_type == kDataParallel);
}
