#include <thread>

#include "emulator/emulator.hpp"
#include "support/catch.hpp"
#include "support/thrown.hpp"
#include "support/training.hpp"

using namespace rowstow;
using namespace rowstow::testing;
using enum ComputeKernel;

namespace {

/// Room for 6 ids in 2 bags.
Case small_case(int depth = 1) {
  Spec spec =
      spec_of({{.name = "t", .num_embeddings = 100, .embedding_dim = 4, .pooling_factor = 2}}, 2,
              OptimizerType::kAdam);
  spec.training.prefetch_depth = depth;
  return on_one_rank(spec, kFusedUvmCaching);
}

HostBatch with_offsets(std::vector<std::int64_t> offsets) {
  return {.ids = {1, 2, 3}, .offsets = std::move(offsets), .samples = {2}};
}

std::string with_hint(const Error& error) { return error.what() + ("; " + error.hint()); }

}  // namespace

TEST_CASE("a bad batch is named, and it and all later ones change nothing") {
  const Machine machine = GENERATE(from_range(machines()));
  const int depth = GENERATE(1, 4);
  const std::uint64_t schedule = GENERATE(0, 3);
  const auto [bad, message] = GENERATE(table<HostBatch, std::string>(
      {{batch_of({{1}, {2, 100}}), "ids[2] is 100, but table t (feature t) has 100 rows"},
       {batch_of({{-1}, {2}}), "ids[0] is -1"},
       {batch_of({{1}, {std::int64_t{1} << 32}}), "ids[1] is 4294967296"},
       {with_offsets({0, 4, 3}), "offsets[2] is 3, less than the one before it"},
       {with_offsets({0, INT64_MIN, 3}), "offsets[1] is -9223372036854775808"},
       {with_offsets({1, 2, 3}), "offsets[0] is 1"},
       {with_offsets({0, 1, 2}), "the last offset is 2"},
       {batch_of({{1, 2, 3, 4}, {5, 6, 7, 8, 9}}), "raise training.id_headroom to 2.25"}}));
  emulator::configure({.seed = schedule});
  const HostBatch good = batch_of({{1, 2}, {3}});
  Trainer sound(small_case(depth), machine);
  for (int step = 0; step < 3; ++step) sound.step(good);

  Trainer trainer(small_case(depth), machine);
  int forwards = 0;
  const HostBatch& fourth = bad;
  const auto error = thrown_by<BatchError>([&] {
    for (int next = 0; forwards < 20; trainer.backward()) {
      while (trainer->in_flight() < trainer->window())
        trainer.prefetch(next++ == 3 ? fourth : good);
      trainer.forward();
      ++forwards;
    }
  });
  CHECK_THAT(with_hint(error), mentions(message));
  CHECK(error.batch() == 3);
  CHECK(error.last_step() == 3);
  CHECK(forwards <= 4);
  CHECK(trainer->step() == 3);
  CHECK(trainer->weights_checksum() == sound->weights_checksum());
  CHECK_THROWS_AS(trainer.prefetch(good), BatchError);

  // Equal weights after one more step show that Adam's state and step were kept too.
  trainer->recover();
  trainer.step(good);
  sound.step(good);
  CHECK(trainer->weights_checksum() == sound->weights_checksum());
}

TEST_CASE("synchronize and poll report a bad batch") {
  Trainer trainer(small_case(), GENERATE(from_range(machines())));
  trainer.prefetch(batch_of({{1}, {100}}));
  if (GENERATE(false, true)) {
    CHECK_THROWS_AS(trainer->synchronize(), BatchError);
  } else {
    CHECK_THROWS_AS(
        [&] {
          for (int i = 0; i < 10'000'000; ++i) trainer->poll();
        }(),
        BatchError);
  }
}

TEST_CASE("bad ids can be skipped and counted") {
  const int seed = GENERATE(range(0, seeds(12)));
  Case problem{random_runtime_spec(seed, 1 + seed % 3)};
  for (Table& table : problem.spec.tables) {
    table.max_pooling_factor = 6;
    table.hashing.reset();  // no key is bad
  }
  problem.plan = random_plan(problem.spec, seed);
  Script script = plain_script(problem.spec, 4, seed);
  std::int64_t spoiled = 0;
  for (Step& step : script) {
    std::vector<std::int64_t>& ids = step.batches[0].ids;
    for (std::size_t i = 0; i < ids.size(); i += 3, ++spoiled) ids[i] = i % 2 == 0 ? -5 : 700;
  }
  for (const Machine machine : machines()) {
    const Outcome outcome = train(problem, script, {machine, 0, 1, {.bad_ids = BadIds::kSkip}});
    CHECK(outcome.mismatch() == kNoMismatch);
    CHECK(outcome.ranks[0].counters.skipped_ids == spoiled);
  }
}

TEST_CASE("calls out of order and malformed arguments are refused, and change nothing") {
  const Machine machine = GENERATE(from_range(machines()));
  Trainer trainer(small_case(), machine);
  const HostBatch good = batch_of({{1, 2}, {3}});
  CHECK_THROWS_WITH(trainer.forward(), mentions("no batch is in flight"));
  CHECK_THROWS_WITH(trainer->skip(), mentions("no batch is in flight"));
  CHECK_THROWS_WITH(trainer.prefetch(with_offsets({0, 3})), mentions("has 2 offsets"));
  CHECK_THROWS_WITH(trainer.prefetch(batch_of({{}, {}, {}})), mentions("has 3 samples"));
  HostBatch weighted = good;
  weighted.weights = {1, 1, 1};
  CHECK_THROWS_WITH(trainer.prefetch(weighted), mentions("has 3 weights"));
  trainer.prefetch(good);
  trainer.prefetch(good);
  CHECK_THROWS_WITH(trainer.prefetch(good), mentions("2 batches are in flight already"));
  CHECK_THROWS_WITH(trainer.backward(), mentions("no batch is waiting for its gradient"));
  CHECK_THROWS_WITH(trainer->set_frozen("t", true), mentions("batches are in flight"));
  CHECK_THROWS_WITH(trainer->forward(nullptr), mentions("must be device memory"));
  trainer.forward();
  CHECK_THROWS_WITH(trainer.forward(), mentions("still waiting for its gradient"));
  CHECK_THROWS_WITH(trainer.backward({.loss_scale = 0}), mentions("loss_scale is 0"));
  CHECK_THROWS_WITH(trainer.backward({.learning_rate = NAN}), mentions("learning_rate is nan"));
  trainer.backward();

  Trainer sound(small_case(), machine);
  sound.step(good);
  CHECK(trainer->weights_checksum() == sound->weights_checksum());
}

TEST_CASE("a second thread's call is refused while the first is inside") {
  const auto device = std::make_shared<SpyDevice>(make_device(Machine::kCpu));
  Trainer trainer(small_case(), device);
  std::string refusal;
  device->before_launch = [&] {
    std::jthread([&] { refusal = thrown_by<InputError>([&] { trainer->poll(); }).what(); });
  };
  trainer.step(batch_of({{1}, {2}}));
  CHECK_THAT(refusal, mentions("two threads"));
  CHECK(trainer->step() == 1);
}

TEST_CASE("calls on cudaStreamPerThread from different threads keep their order") {
  const Case problem = small_case();
  const HostBatch batch = batch_of({{1, 2}, {3}});
  const auto weights = [&](Machine machine) {
    const auto device = make_device(machine);
    const Buffer matrix(*device, batch_layout(problem.spec).output_bytes);
    Runtime runtime(problem.spec, problem.plan, {.device = device});
    // The output is its own gradient, so each call needs the one before it.
    for (int step = 0; step < 3; ++step) {
      runtime.prefetch(batch.view());
      std::thread([&] { runtime.forward(matrix.data(), emulator::kStreamPerThread); }).join();
      std::thread([&] { runtime.backward(matrix.data(), {}, emulator::kStreamPerThread); }).join();
    }
    return runtime.weights_checksum();
  };
  emulator::configure({.seed = GENERATE(0U, 4U, 8U, 12U)});
  CHECK(weights(gpu_machine()) == weights(Machine::kCpu));
}

TEST_CASE("a plan for another spec, and options that fit neither, are refused") {
  Case problem = small_case();
  CHECK_THROWS_WITH(Trainer(problem, Machine::kCpu, {.tables = {{"u", {}}}}), mentions("no table"));
  problem.spec.tables[0].num_embeddings = 101;
  CHECK_THROWS_WITH(Trainer(problem, Machine::kCpu), mentions("the plan is not one for this spec"));
  problem.spec.topology.world_size = 2;
  CHECK_THROWS_WITH(Trainer(problem, Machine::kCpu), mentions("the job has 1 rank"));
}

TEST_CASE("too little memory is an error that gives the sizes") {
  const Machine machine = GENERATE(from_range(machines()));
  const Spec spec = spec_of({small_table("t", std::int64_t{1} << 36, 256)}, 2, OptimizerType::kSgd);
  const auto message = [&](ComputeKernel kernel) -> std::string {
    return thrown_by<EnvironmentError>([&] { Trainer(on_one_rank(spec, kernel), machine); }).what();
  };
  CHECK_THAT(message(kFusedUvm), mentions("too little host memory: 64"));
  CHECK_THAT(message(kFused),
             mentions(machine == Machine::kCpu ? "too little host memory: 64"
                                               : "too little memory on GPU 0: 64"));
}

TEST_CASE("the failure of any CUDA call is reported", "[no-gpu]") {
  Case problem = small_case();
  const HostBatch batch = batch_of({{1, 2}, {3}});
  const int stride = 24 / seeds(24);
  int calls = 0;
  for (bool failed = true; failed; calls += stride) {
    INFO("call " << calls);
    emulator::configure({.fail_after = calls});
    std::string reported;
    try {
      Trainer trainer(problem, Machine::kEmulator, {.managed_memory = true});
      for (int step = 0; step < 4; ++step) trainer.step(batch);
      trainer->weights_checksum();
      // What is left is the destructors', which cannot report.
      REQUIRE_FALSE(emulator::has_failed());
      emulator::configure({});
    } catch (const EnvironmentError& error) {
      reported = error.what();
      CHECK_THAT(reported, mentions("injected failure"));
    }
    failed = !reported.empty();
  }
  CHECK(calls > 200);
}
