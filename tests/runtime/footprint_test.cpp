// What a step and a save allocate, and how often they launch and wait.

#include <cstdlib>

#include "emulator/emulator.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"
#include "support/training.hpp"

using namespace rowstow;
using namespace rowstow::testing;

namespace {

/// By this thread, but not by the emulator.
thread_local std::size_t heap_bytes = 0;

}  // namespace

[[gnu::noinline]] void* operator new(std::size_t bytes) {
  if (!SpyDevice::is_inside_gpu()) heap_bytes += bytes;
  if (void* data = std::malloc(bytes)) return data;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* data) noexcept { std::free(data); }
[[gnu::noinline]] void operator delete(void* data, std::size_t) noexcept { std::free(data); }

TEST_CASE("a steady step allocates nothing, and does not wait for its own work") {
  const Machine machine = GENERATE(from_range(machines()));
  const int seed = GENERATE(range(0, 24));
  Case problem{random_runtime_spec(seed, 1 + seed % 4)};
  // Its steady steps include sampled ones, reassignments and exports.
  if (seed % 3 == 0) {
    problem.spec.tables[0].hashing.reset();
    problem.spec.tables[0].pruning = {
        1 + problem.spec.tables[0].num_embeddings / 4, 4, 2, 0.5, EvictBy::kScores, true, 8};
  }
  problem.plan = random_plan(problem.spec, seed);
  problem.spec.training.pipeline = Pipeline::kPrefetch;
  const int ranks = problem.spec.topology.world_size;
  // Three batches take turns, so the warm-up has seen the longest lists of messages.
  const Script script = plain_script(problem.spec, 3, seed);
  emulator::configure({});
  std::vector<std::array<std::size_t, 4>> counts(ranks);
  run_ranks(ranks, [&](const std::shared_ptr<Collectives>& group) {
    const auto device = std::make_shared<SpyDevice>(make_device(machine, group->rank()));
    Trainer trainer(problem, device, {.collectives = group, .microbatches = 2});
    int next = 0;
    const auto train = [&](int steps) {
      for (; steps > 0; --steps, device->start_step()) {
        while (trainer->in_flight() < trainer->window()) {
          trainer.prefetch(script[next++ % 3].batches[group->rank()]);
        }
        trainer.forward();
        trainer.backward();
        trainer->take_scores([](const ScoreBlock&) {});
      }
    };
    train(4);
    heap_bytes = device->allocations = device->waits_for_this_step = 0;
    train(12);
    counts[group->rank()] = {heap_bytes, std::size_t(device->allocations),
                             std::size_t(device->waits_for_this_step)};
    counts[group->rank()][3] = trainer->counters().host_waits;
  });
  INFO("seed " << seed << " on " << name_of(machine));
  CHECK(counts == decltype(counts)(ranks));
}

TEST_CASE("without a pipeline, several ranks do wait for each step's sizes, and count it") {
  Spec spec = spec_of({small_table("t", 50, 4)}, 4, OptimizerType::kSgd, 2);
  spec.training.pipeline = Pipeline::kNone;
  emulator::configure({});
  std::array<std::int64_t, 2> seen{}, counted{};
  run_ranks(2, [&](const std::shared_ptr<Collectives>& group) {
    const auto device = std::make_shared<SpyDevice>(make_device(Machine::kEmulator));
    Trainer trainer(on_one_rank(spec, ComputeKernel::kFused), device, {.collectives = group});
    device->waits_for_this_step = 0;
    for (int step = 0; step < 20; ++step, device->start_step()) trainer.step(batch_of({{1}}));
    seen[group->rank()] = device->waits_for_this_step;
    counted[group->rank()] = trainer->counters().host_waits;
  });
  CHECK(seen[0] + seen[1] > 0);
  CHECK(counted[0] == 20);
}

TEST_CASE("the launches of a step do not grow with the tables") {
  const auto launches = [](int tables) {
    Spec spec = spec_of({}, 4, OptimizerType::kAdam);
    for (int i = 0; i < tables; ++i) {
      spec.tables.push_back(small_table(std::to_string(i), 50, 4 + i));
      spec.tables.back().pooling = static_cast<Pooling>(i / 3 % 3);
    }
    Case problem = on_one_rank(spec, ComputeKernel::kFusedUvmCaching);
    for (int i = 0; i < tables; ++i) {
      problem.plan.tables[i].compute_kernel = static_cast<ComputeKernel>(3 - i % 3);
      if (i % 3 != 0) problem.plan.tables[i].cache_load_factor.reset();
    }
    const auto device = std::make_shared<SpyDevice>(make_device(gpu_machine()));
    Trainer trainer(problem, device);
    device->launches = 0;
    trainer.step(random_batch(spec, 0));
    return device->launches;
  };
  CHECK(launches(9) == launches(90));
}

TEST_CASE("microbatches slice a step's launches, and timed stages are waited for") {
  const Spec spec = spec_of({small_table("t", 50, 4)}, 8, OptimizerType::kSgd, 2);
  const auto step_with = [&](const RuntimeOptions& given) {
    emulator::configure({});
    std::pair<std::int64_t, double> launches_and_seconds;
    run_ranks(2, [&](const std::shared_ptr<Collectives>& group) {
      const auto device = std::make_shared<SpyDevice>(make_device(Machine::kEmulator));
      RuntimeOptions options = given;
      options.collectives = group;
      Trainer trainer(on_one_rank(spec, ComputeKernel::kFused), device, options);
      trainer.step(random_batch(spec, 0));
      trainer->synchronize();
      const double lookup = trainer->counters().stage_seconds[static_cast<int>(Stage::kLookup)];
      if (group->rank() == 0) launches_and_seconds = {device->launches, lookup};
    });
    return launches_and_seconds;
  };
  const auto [launches, seconds] = step_with({});
  CHECK(step_with({.microbatches = 4}).first > launches);
  CHECK(seconds == 0);
  CHECK(step_with({.time_stages = true}).second > 0);
}

TEST_CASE("a table streams into a checkpoint and back through bounded buffers") {
  const Spec spec = spec_of({small_table("t", 100'000, 64)}, 4, OptimizerType::kAdagrad);
  const auto device = std::make_shared<SpyDevice>(make_device(Machine::kCpu));
  Trainer trainer(on_one_rank(spec, ComputeKernel::kFusedUvmCaching), device);
  const ScratchFolder folder;
  heap_bytes = device->allocations = 0;
  trainer->save(folder.path());
  CHECK(heap_bytes < kMiB);
  trainer->load(folder.path());
  CHECK(heap_bytes < 4 * kMiB);
  CHECK(device->allocations == 0);
}

TEST_CASE("rows lie right past 2^32 bytes, and past 2^31 elements") {
  const Machine machine = gpu_machine() == Machine::kCuda ? Machine::kCuda : Machine::kCpu;
  constexpr std::int64_t kWrap = 1 << 19;
  Spec spec = spec_of({small_table("t", kWrap + 2, 4096)}, 1, OptimizerType::kSgd);
  spec.tables[0].data_type = DataType::kBf16;
  // Fresh host memory is zero already, and takes no room until it is touched.
  const auto device = std::make_shared<SpyDevice>(make_device(machine));
  device->drops_launches = device->is_host();
  Trainer trainer(on_one_rank(spec, ComputeKernel::kFusedUvmCaching, 1e-9), device,
                  {.tables = {{"t", {Initializer::constant(0)}}}});
  device->drops_launches = false;
  trainer.step(batch_of({{kWrap + 1}}), {.learning_rate = 1});
  // Enough other rows to write it back.
  for (std::int64_t id = 10; id < 60; ++id) trainer.step(batch_of({{id}}));
  CHECK(trainer.row("t", kWrap + 1)[4095] == -1);
  CHECK(trainer.row("t", 1)[4095] == 0);
}
