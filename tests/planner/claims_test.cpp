// What the planner claims must hold for every plan that the checker accepts, however it was made.

#include <algorithm>
#include <cmath>
#include <random>

#include "fixtures.hpp"
#include "rowstow/planner/planner.hpp"

using namespace rowstow;
using namespace rowstow::testing;

namespace {

/// Changes a table's plan blindly. It knows no rule but that blocks tile the table, and that a
/// hashed one is cut between buckets.
class Mutator {
 public:
  Mutator(const Spec& spec, std::uint64_t seed) : spec_(spec), engine_(seed) {}

  void mutate(Plan& plan) {
    const std::size_t index = below(std::ssize(plan.tables));
    const Table& table = spec_.tables[table_order(spec_)[index]];
    TablePlan& planned = plan.tables[index];
    Shard& shard = planned.shards[below(std::ssize(planned.shards))];
    switch (below(9)) {
      case 0: shard.rank = any_rank(); break;
      case 1: planned.exchange = any<Exchange>(); break;
      case 2: planned.row_order = any<RowOrder>(); break;
      case 3: planned.sharding_type = any<ShardingType>(); break;
      case 4:
        planned.compute_kernel = any<ComputeKernel>();
        planned.cache_load_factor.reset();
        if (planned.compute_kernel == ComputeKernel::kFusedUvmCaching)
          planned.cache_load_factor = any_share(30);
        break;
      case 5:
        if (planned.cache_load_factor)
          *planned.cache_load_factor *= below(2) == 0 ? 1 + any_share(8) : 1 - any_share(8);
        break;
      case 6:
        move_cut(table, planned, shard.offset, below(2) == 0 ? &Extent::rows : &Extent::columns);
        break;
      case 7: planned.shards.push_back({any_rank(), shard.offset, {0, shard.size.columns}}); break;
      default: recut(table, planned);
    }
  }

 private:
  std::int64_t below(std::int64_t count) { return static_cast<std::int64_t>(engine_() % count); }
  int any_rank() { return static_cast<int>(below(spec_.topology.world_size)); }
  double any_share(int halvings) {
    return std::ldexp(1 + below(999) / 1e3, -1 - static_cast<int>(below(halvings)));
  }
  template <class Enum>
  Enum any() {
    return all_values<Enum>()[below(names_of(Enum{}).size())];
  }

  static std::int64_t unit_of(const Table& table) { return table.hashing ? row_unit(table) : 1; }

  void move_cut(const Table& table, TablePlan& planned, Extent at, std::int64_t Extent::*axis) {
    const std::int64_t cut = at.*axis;
    const std::int64_t unit = axis == &Extent::rows ? unit_of(table) : 1;
    const auto step =
        (below(2) == 0 ? unit : -unit) * static_cast<std::int64_t>(1 + any_share(10) * cut / unit);
    for (Shard& shard : planned.shards) {
      if (shard.offset.*axis == cut) {
        shard.offset.*axis += step;
        shard.size.*axis -= step;
      } else if (shard.offset.*axis + shard.size.*axis == cut) {
        shard.size.*axis += step;
      }
    }
  }

  std::vector<std::int64_t> cuts(std::int64_t length, std::int64_t parts, std::int64_t unit = 1) {
    std::vector<std::int64_t> found{0, length};
    const bool even = below(2) == 0;
    for (std::int64_t i = 1; i < parts; ++i)
      found.push_back(even ? length * i / parts
                           : static_cast<std::int64_t>(any_share(20) * length));
    for (std::int64_t& cut : found) cut -= cut < length ? cut % unit : 0;
    std::ranges::sort(found);
    found.erase(std::unique(found.begin(), found.end()), found.end());
    return found;
  }

  void recut(const Table& table, TablePlan& planned) {
    const int world = spec_.topology.world_size;
    const auto rows =
        cuts(physical_rows(table), below(2) == 0 ? 1 : 1 + below(world + 1), unit_of(table));
    const auto columns = cuts(table.embedding_dim, below(2) == 0 ? 1 : 1 + below(world + 1));
    planned.sharding_type = rows.size() == 2      ? ShardingType::kColumnWise
                            : columns.size() == 2 ? ShardingType::kRowWise
                                                  : ShardingType::kGridShard;
    planned.shards.clear();
    int rank = any_rank();
    for (std::size_t j = 1; j < columns.size(); ++j) {
      for (std::size_t i = 1; i < rows.size(); ++i) {
        planned.shards.push_back({rank++ % world,
                                  {rows[i - 1], columns[j - 1]},
                                  {rows[i] - rows[i - 1], columns[j] - columns[j - 1]}});
      }
    }
  }

  const Spec& spec_;
  std::mt19937_64 engine_;
};

Bytes overflow_of(const Evaluation& rated) {
  Bytes over = 0;
  for (const RankEstimate& rank : rated.ranks)
    over +=
        std::max<Bytes>(0, rank.cost.memory.hbm.total() + rank.cost.hbm_margin - rank.usable_hbm);
  for (const PoolEstimate& pool : rated.pools)
    over += std::max<Bytes>(0, pool.used.total() + pool.margin - pool.capacity);
  return over;
}

/// Climbs by mutations towards plans that fit, and then towards cheaper ones.
Evaluation best_mutant(const Spec& spec, Plan plan, std::uint64_t seed, int& accepted) {
  const auto model = make_cost_model(spec);
  Mutator mutator(spec, seed);
  Evaluation best = check(spec, plan, *model);
  for (int trial = 0; trial < 1500; ++trial) {
    Plan mutant = plan;
    for (int i = 0; i <= trial % 3; ++i) mutator.mutate(mutant);
    const Evaluation rated = check(spec, mutant, *model);
    accepted += rated.valid() ? 1 : 0;
    const auto badness = [](const Evaluation& e) {
      return std::tuple(e.ranks.empty(), !e.valid(), overflow_of(e), e.cost_ms);
    };
    if (badness(rated) > badness(best)) continue;
    best = rated;
    plan = std::move(mutant);
  }
  return best;
}

/// With a tenth to ten times as many keys as rows.
void hash_tables(Spec& spec, std::uint64_t seed) {
  std::mt19937_64 engine(seed);
  for (Table& table : spec.tables) {
    if (table.pruning) continue;
    const std::int64_t keys = table.num_embeddings * std::array{1, 9, 20, 100}[engine() % 4] / 10;
    table.hashing = Hashing{.admit_after = engine() % 3 == 0 ? 2 : 1,
                            .bucket_rows = 32 << (5 * (engine() % 3)),
                            .expected_keys = std::max<std::int64_t>(keys, 200)};
  }
}

PlanResult quick_plan(const Spec& spec, double effort = 0.1, std::uint64_t seed = 0) {
  return plan(spec, {.search = {.effort = effort, .seed = seed}, .suggest_fixes = false});
}

Estimate estimate_for(const Spec& spec, double effort = 0.1, std::uint64_t seed = 0) {
  const PlanResult result = quick_plan(spec, effort, seed);
  REQUIRE(result.found());
  return result.plan.estimate.value_or(Estimate{});
}

}  // namespace

TEST_CASE("no mutant of a plan beats the bound, or fits where nothing was proved to") {
  const CostModelKind model = each_model();
  int accepted = 0;
  int proofs = 0;
  for (int seed = 0; seed < 100; ++seed) {
    INFO(name_of(model) << ", seed " << seed);
    Spec spec = random_spec(seed, {.most_tables = 1 + seed % 3,
                                   .most_hosts = 2,
                                   .most_ranks_per_host = 3,
                                   .cost_model = model});
    if (model == CostModelKind::kNative && seed % 7 == 0 && spec.tables[0].num_embeddings > 1000 &&
        spec.tables[0].constraints == Constraints{}) {
      spec.tables[0].pruning =
          Pruning{.physical_rows = spec.tables[0].num_embeddings / 3, .bucket_rows = 2};
    }
    if (model == CostModelKind::kNative && seed % 4 == 1) hash_tables(spec, seed);
    const PlanResult result = quick_plan(spec, 0);
    if (result.found()) {
      const Evaluation best = best_mutant(spec, result.plan, seed, accepted);
      CHECK(best.cost_ms >= result.plan.estimate.value_or(Estimate{}).lower_bound_ms * (1 - 1e-6));
    } else if (result.status == Status::kInfeasible) {
      Spec roomy = spec;
      roomy.topology.hbm = 1024 * kGiB;
      roomy.topology.devices.clear();
      const PlanResult start = quick_plan(roomy, 0);
      if (!start.found()) continue;
      ++proofs;
      CHECK(!best_mutant(spec, start.plan, seed, accepted).valid());
    }
  }
  CHECK(accepted > 5000);
  CHECK(proofs > 3);
}

TEST_CASE("columns that only fit unevenly are cut so") {
  // Three devices hold 35 columns each, and 100 is no multiple of 3.
  const Spec spec = parse_spec(R"({"topology": {"hardware": "a100-40gb", "world_size": 3},
    "training": {"batch_size": 512, "optimizer": "sgd"},
    "tables": [{"name": "t", "num_embeddings": "255M", "embedding_dim": 100, "constraints":
      {"sharding_types": ["column_wise"], "compute_kernels": ["fused"], "min_partition": 20}}]})");
  const PlanResult result = quick_plan(spec, 0);
  REQUIRE(result.found());
  CHECK(result.plan.tables.at(0).shards.size() == 3);
  CHECK(quick_plan(with_settings(spec, {"tables.num_embeddings=280M"})).status ==
        Status::kInfeasible);
}

TEST_CASE("rows that only fit unevenly are cut so") {
  // The whole table fills most of one device, which then has room for a fifth of the other.
  Spec spec = whole_tables(2, 40 * kGiB, {30, 45});
  spec.cost_model = CostModelKind::kNative;
  spec.tables[1].constraints.sharding_types = {ShardingType::kRowWise};
  const PlanResult result = quick_plan(spec, 0);
  REQUIRE(result.found());
  const auto [small, large] = std::ranges::minmax(
      result.plan.tables.at(1).shards, {}, [](const Shard& shard) { return shard.size.rows; });
  CHECK(large.size.rows > 3 * small.size.rows);
}

TEST_CASE("row blocks on different hosts, or without rows, do not add their sums") {
  Spec spec = cluster(4, 2, 80 * kGiB);
  spec.cost_model = CostModelKind::kNative;
  spec.tables = {table_of("t", kGiB)};
  const std::int64_t half = spec.tables[0].num_embeddings / 2;
  const auto sent_ms = [&](std::int64_t first_rows, int second_rank) {
    const TablePlan table{.name = "t",
                          .sharding_type = ShardingType::kRowWise,
                          .shards = {{0, {}, {first_rows, 128}},
                                     {second_rank, {first_rows, 0}, {2 * half - first_rows, 128}}}};
    return check(spec, {.tables = {table}}).ranks.at(0).cost[TimeTerm::kForwardComms];
  };
  CHECK(sent_ms(half, 2) > 1.02 * sent_ms(half, 1));
  CHECK(sent_ms(2 * half, 1) == Approx(sent_ms(half, 2)));
}

TEST_CASE("the bound sees that one of four shards must take a small, slow device") {
  const Spec spec = parse_spec(R"({"cost_model": "torchrec",
    "topology": {"hardware": "h100-80gb", "world_size": 6, "local_world_size": 2, "hbm": "30 GiB", "reserved_hbm": 0,
      "ddr_per_rank": "30 GiB", "devices": [{"ranks": [0, 2, 4], "hbm": "6 GiB", "hbm_bandwidth": "300 GB/s"}]},
    "training": {"batch_size": 2048, "optimizer": "sgd", "pipeline": "prefetch"},
    "tables": [{"name": "t", "num_embeddings": "45M", "embedding_dim": 512, "pooling_factor": 20, "access": {"zipf": 0.6}}]})");
  CHECK(estimate_for(spec).gap() < 0.1);
}

TEST_CASE("more effort never gives a dearer plan", "[long]") {
  const CostModelKind model = each_model();
  int gains = 0;
  for (int seed = 0; seed < 12; ++seed) {
    INFO(name_of(model) << ", seed " << seed);
    const Spec spec = random_spec(seed, {.most_tables = 14, .cost_model = model});
    double before = HUGE_VAL;
    for (double effort : {0.0, 0.03, 0.3, seed < 2 ? 2.0 : 0.5}) {
      const PlanResult result = quick_plan(spec, effort);
      const double cost = result.found() ? result.evaluation.cost_ms : HUGE_VAL;
      CHECK(cost <= before * (1 + 1e-9));
      gains += effort > 0 && cost < before ? 1 : 0;
      before = cost;
    }
  }
  CHECK(gains > 0);
}

TEST_CASE("where both memories are tight, seeds agree and the gap is small") {
  const Spec spec = parse_spec(R"({
    "topology": {"hardware": "h100-80gb", "world_size": 4, "hbm": "20 GiB", "reserved_hbm": 0, "ddr_per_host": "45 GiB",
      "devices": [{"ranks": [1], "hbm": "40 GiB"}]},
    "training": {"batch_size": 4096, "optimizer": "adagrad", "pipeline": "none"},
    "tables": [{"name": "a", "num_embeddings": "180M", "embedding_dim": 64, "pooling_factor": 6, "access": {"zipf": 0.4}},
      {"name": "b", "num_embeddings": "5M", "embedding_dim": 512, "pooling_factor": 2, "access": {"zipf": 0.8}},
      {"name": "c", "num_embeddings": "9M", "embedding_dim": 20, "pooling_factor": 15, "pooling": "none", "access": {"zipf": 1.2}}]})");
  const Estimate first = estimate_for(spec, 1);
  CHECK(first.gap() < 0.1);
  CHECK(estimate_for(spec, 1, 1).cost_ms == Approx(first.cost_ms).epsilon(0.02));
}

TEST_CASE("what the totals lack is a least amount, and what a packing lacks is enough") {
  const Spec spec = whole_tables(2, 40 * kGiB, {30, 30, 15});
  const Diagnosis packing = quick_plan(spec).diagnosis;
  CHECK_THAT(packing.reason, !mentions("at least"));
  Spec larger = spec;
  larger.topology.hbm += packing.shortfall();
  CHECK(quick_plan(larger).found());
  CHECK_THAT(quick_plan(whole_tables(2, 40 * kGiB, {30, 30, 30})).diagnosis.reason,
             mentions("short by at least 10.0"));
}
