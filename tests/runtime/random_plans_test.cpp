#include "rowstow/spec/io.hpp"
#include "support/catch.hpp"
#include "support/ranks.hpp"

using namespace rowstow;
using namespace rowstow::testing;

namespace {

void check_peaks(const Case& problem, const Outcome& outcome) {
  const std::vector<MemoryBytes> planned = plan_bytes(problem.spec, problem.plan);
  for (std::size_t rank = 0; rank < planned.size(); ++rank) {
    CHECK(outcome.ranks[rank].hbm_peak == planned[rank].hbm.total());
    // Only a batch with more distinct rows than the spec expects may take more.
    const Bytes spilled = outcome.ranks[rank].host_peak - planned[rank].host.total();
    CHECK((outcome.ranks[rank].counters.spilled_batches > 0 ? spilled > 0 : spilled == 0));
  }
}

}  // namespace

TEST_CASE("random plans train to the reference, with the same bits and misses on each device",
          "[sanitize]") {
  const int seed = GENERATE(range(0, seeds(96)));
  const Case problem = random_case(seed, seed % 3 == 0 ? 1 : 1 + seed % 8);
  const Script script = random_script(problem.spec, 10, seed);
  INFO("seed " << seed << "\n" << to_json(problem.spec) << to_json(problem.plan));
  Setup setup{.seed = static_cast<std::uint64_t>(seed)};
  setup.options.microbatches = 1 + seed % 5;
  setup.options.average_gradients = seed % 7 != 0;
  setup.options.managed_memory = seed % 4 == 1;

  const Outcome cpu = train(problem, script, setup);
  REQUIRE(cpu.mismatch() == kNoMismatch);
  setup.machine = gpu_machine();
  const Outcome gpu = train(problem, script, setup);
  REQUIRE(gpu.mismatch() == kNoMismatch);
  CHECK(gpu.weights() == cpu.weights());
  CHECK(gpu.outputs() == cpu.outputs());
  CHECK(gpu.totals() == cpu.totals());
  check_peaks(problem, gpu);
}

TEST_CASE("long bags and hot rows of any width add up to the same bits on each device",
          "[sanitize]") {
  const int seed = GENERATE(range(0, seeds(16)));
  const int ranks = 1 + seed % 2;
  const std::int64_t width = std::array{1, 6, 16, 20, 72, 130, 3, 520}[seed / 2 % 8];
  // Around the sizes at which a sum gains a group, and its tree a level.
  std::vector<std::int64_t> lengths{0, 1, 64, 65, 128, 129, 200};
  if (width <= 20) lengths.insert(lengths.end(), {64 * 65, 64 * 65 + 1, 9000});
  Table table{.name = "t", .num_embeddings = 300, .embedding_dim = width, .pooling_factor = 2000};
  table.max_pooling_factor = 9000;
  table.pooling = seed % 3 == 0 ? Pooling::kMean : Pooling::kSum;
  const OptimizerType optimizer = std::array{OptimizerType::kRowwiseAdagrad, OptimizerType::kSgd,
                                             OptimizerType::kAdagrad}[seed % 3];
  Case problem{spec_of({table}, std::ssize(lengths), optimizer, ranks)};
  TablePlan& plan = problem.plan.tables.emplace_back(
      grid_of(table, 1, ranks == 1 ? std::vector{0} : std::vector{0, 1}));
  if (seed % 4 == 1) plan.exchange = Exchange::kRows;

  Script script(2);
  for (Step& step : script) {
    for (int rank = 0; rank < ranks; ++rank) {
      driver::HostBatch& batch = step.batches.emplace_back(
          driver::HostBatch{.offsets = {0}, .samples = {std::ssize(lengths)}});
      for (const std::int64_t length : lengths) {
        for (std::int64_t i = 0; i < length; ++i) batch.ids.push_back(i % 2 * (i * 7 % 300));
        batch.offsets.push_back(std::ssize(batch.ids));
      }
      std::rotate(lengths.begin(), lengths.begin() + 3, lengths.end());
    }
  }
  INFO("seed " << seed);
  const Outcome cpu = train(problem, script, {});
  REQUIRE(cpu.mismatch() == kNoMismatch);
  const Outcome gpu = train(problem, script, {.machine = gpu_machine()});
  CHECK(gpu.weights() == cpu.weights());
  CHECK(gpu.outputs() == cpu.outputs());
}

TEST_CASE("the planned bytes are the allocator's peak, on each rank and tier", "[no-gpu]") {
  const int seed = GENERATE(range(1000, 1000 + seeds(400)));
  Case problem{random_runtime_spec(seed, 1 + seed % 8)};
  if (seed % 10 == 0) problem.spec.topology.compute_device = ComputeDevice::kCpu;
  // Sizes at which the layout's allowance for padding no longer hides a missing term.
  const bool large = seed % 5 == 0;
  if (large) problem.spec.training.batch_size = 3000;
  for (Table& table : problem.spec.tables) {
    table.num_embeddings *= large ? 20 : 1;
    if (table.pruning) table.pruning->physical_rows *= large ? 20 : 1;
  }
  problem.plan = random_plan(problem.spec, seed);
  INFO("seed " << seed << "\n" << to_json(problem.spec) << to_json(problem.plan));

  Spec drawn = problem.spec;
  drawn.training.batch_size = large ? 5 : batch_per_rank(drawn);
  const Outcome outcome = train(problem, random_script(drawn, large ? 1 : 4, seed), {});
  check_peaks(problem, outcome);
  for (const RankOutcome& rank : outcome.ranks) CHECK(rank.deviation.within_rounding());
}

TEST_CASE("the layout has room for hundreds of tables and shards on a rank") {
  const int ranks = GENERATE(1, 6);
  Case problem{random_runtime_spec(1, ranks)};
  problem.spec.topology.local_world_size = ranks == 1 ? 1 : 3;
  problem.spec.training.batch_size = 3;
  for (int seed = 0; problem.spec.tables.size() < 400; ++seed) {
    for (Table table : random_runtime_spec(seed, ranks).tables) {
      table.name = "n" + std::to_string(problem.spec.tables.size());
      problem.spec.tables.push_back(table);
    }
  }
  problem.plan = random_plan(problem.spec, 2);
  const Outcome outcome = train(problem, plain_script(problem.spec, 2), {});
  CHECK(outcome.mismatch() == kNoMismatch);
  check_peaks(problem, outcome);
}
