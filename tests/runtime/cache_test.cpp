// What caches count, and the faults that such caches are known for.

#include <numeric>

#include "rowstow/driver/driver.hpp"
#include "support/catch.hpp"
#include "support/training.hpp"

using namespace rowstow;
using namespace rowstow::testing;
using enum ComputeKernel;
using enum OptimizerType;

namespace {

/// A cache of one set.
Case one_set(int depth, int lookahead = 0, OptimizerType optimizer = kAdam) {
  Spec spec = spec_of({small_table("t", 1000, 4, 100)}, 1, optimizer);
  spec.training.prefetch_depth = std::max(depth, 1);
  if (lookahead > 0) spec.training.lookahead = lookahead;
  if (depth == 0) spec.training.pipeline = Pipeline::kNone;
  return on_one_rank(spec, kFusedUvmCaching, 1e-9);
}

/// One bag of the rows [first, end).
Step rows(std::int64_t first, std::int64_t end, Action action = Action::kTrain) {
  std::vector<std::int64_t> ids(end - first);
  std::iota(ids.begin(), ids.end(), first);
  return {{batch_of({ids})}, action};
}

/// On the CPU and under several schedules of the GPU, which must all count alike.
TableCounters train_everywhere(const Case& problem, const Script& script, int schedules = 4) {
  const Outcome uncached = train(on_one_rank(problem.spec, kFused), script, {});
  const Outcome cpu = train(problem, script, {});
  CHECK(cpu.mismatch() == kNoMismatch);
  CHECK(cpu.weights() == uncached.weights());
  for (int schedule = 0; schedule < schedules; ++schedule) {
    const Outcome gpu = train(problem, script, {gpu_machine(), std::uint64_t(schedule)});
    CHECK(gpu.weights() == uncached.weights());
    CHECK(gpu.outputs() == uncached.outputs());
    CHECK(gpu.totals() == cpu.totals());
  }
  return cpu.totals();
}

}  // namespace

TEST_CASE("a cache evicts the least recently used rows, and moves their state with them") {
  const TableCounters counted = train_everywhere(
      one_set(0),
      {rows(0, 16), rows(16, 32), rows(0, 16), rows(32, 48), rows(0, 16), rows(16, 20)});
  constexpr Bytes kLine = 4 * 4 * 3;
  CHECK(counted == TableCounters{84, 84, 52, 20, 0, 52 * kLine, 20 * kLine});
}

TEST_CASE("rows that known batches want are evicted last") {
  const Script script{rows(0, 8),   rows(8, 16),  rows(16, 24), rows(24, 32),
                      rows(32, 40), rows(24, 32), rows(0, 8)};
  CHECK(train_everywhere(one_set(1), script).misses == 48);
  CHECK(train_everywhere(one_set(1, 4), script).misses == 40);
}

TEST_CASE("on a Zipf trace, lookahead 8 misses less than plain LRU") {
  Spec spec = spec_of({{.name = "t", .num_embeddings = 100'000, .embedding_dim = 4}}, 1000, kSgd);
  spec.tables[0].access = {.zipf = 0.9};
  const auto misses = [&](int lookahead) {
    spec.training.lookahead = lookahead;
    const driver::RunOptions options{
        .steps = 40, .warmup = 20, .backend = driver::Backend::kCpu, .threads = 1};
    return driver::run(spec, on_one_rank(spec, kFusedUvmCaching, 0.04).plan, options)
        .steady.tables[0]
        .misses;
  };
  CHECK(misses(8) < misses(1) * 0.95);
}

TEST_CASE("a later prefetch does not evict a row that a batch in flight needs") {
  const int depth = GENERATE(1, 2, 4);
  Script script;
  for (int i = 0; i <= depth; ++i) script.push_back(rows(32 * i, 32 * i + 32));
  const TableCounters counted = train_everywhere(one_set(depth), script);
  CHECK(counted.evictions == 0);
  CHECK(counted.overflows == 32 * depth);
}

TEST_CASE("forward-only and dropped batches release their pins") {
  const Action action =
      GENERATE(Action::kEvaluate, Action::kSkipBeforeForward, Action::kSkipAfterForward);
  const TableCounters counted =
      train_everywhere(one_set(1), {rows(0, 32, action), rows(0, 0), rows(32, 64)});
  CHECK(counted.overflows == 0);
  CHECK(counted.evictions == 32);
  if (action == Action::kEvaluate) CHECK(counted.bytes_to_host == 0);
}

TEST_CASE("a row that found no way in one batch and is cached for the next has one true copy") {
  const int depth = GENERATE(1, 2, 4);
  const Action second = GENERATE(Action::kTrain, Action::kSkipBeforeForward);
  // The first batch pins the set until just after row 40 has been turned away.
  Script script{rows(0, 32)};
  script.resize(depth, rows(0, 0));
  script.insert(script.end(), {rows(40, 41), rows(40, 41, second), rows(40, 41), rows(40, 41)});
  const TableCounters counted = train_everywhere(one_set(depth), script);
  CHECK(counted.overflows == 1);
  CHECK(counted.misses == 34);
}

TEST_CASE("a fill sees the write-back of the batch just before it") {
  Script script;
  for (int i = 0; i < 12; ++i) script.push_back(rows(16 * (i % 3), 16 * (i % 3) + 16));
  const TableCounters counted = train_everywhere(one_set(1), script, 8);
  CHECK(counted.misses == 12 * 16);
  CHECK(counted.overflows == 0);
}

TEST_CASE("a load factor too small for one set still gets one") {
  CHECK(cache_slots(1000, 1e-9) == kCacheWays);
  CHECK(train_everywhere(one_set(0), {rows(0, 100), rows(0, 100)}).overflows == 2 * 68);
}

TEST_CASE("empty batches train nothing, and count as steps") {
  const Script script{rows(0, 0), rows(0, 5), {{batch_of({})}}, rows(0, 5)};
  CHECK(train_everywhere(one_set(1), script).lookups == 10);
  CHECK(train(one_set(1), script, {}).ranks[0].step == 4);
}

TEST_CASE("uncached tables are served when every cached row hits") {
  Case problem = on_one_rank(
      spec_of({small_table("a", 20, 4), small_table("b", 500, 8), small_table("c", 500, 6)}, 30,
              kSgd),
      kFusedUvm);
  problem.plan.tables[0] = on_one_rank(problem.spec, kFusedUvmCaching).plan.tables[0];
  problem.plan.tables[2].compute_kernel = kFused;
  CHECK(train_everywhere(problem, plain_script(problem.spec, 12)).misses == 20);
}

TEST_CASE("one id a million times at width 4", "[long]") {
  const Machine machine = GENERATE(from_range(machines()));
  const int bags = machine == Machine::kEmulator ? seeds(1024) : 1024;
  Trainer trainer(
      on_one_rank(spec_of({small_table("t", 50, 4, 1024)}, bags, kSgd), kFusedUvmCaching), machine,
      {.tables = {{"t", {Initializer::constant(2)}}}});
  trainer.step(batch_of({std::size_t(bags), std::vector<std::int64_t>(1024, 7)}),
               {.learning_rate = 0x1p-10});
  CHECK(trainer.output().get(0, bags - 1, 3) == 2048);
  CHECK(trainer.row("t", 7) == std::vector<float>(4, 2.0F - bags));
  CHECK(trainer->counters().tables[0].unique_lookups == 1);
}
