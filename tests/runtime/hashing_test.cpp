#include <algorithm>
#include <numeric>
#include <random>

#include "rowstow/runtime/internal/initial_row.hpp"
#include "rowstow/spec/io.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"
#include "support/ranks.hpp"

using namespace rowstow;
using namespace rowstow::testing;

namespace {

using Keys = std::vector<std::int64_t>;

/// One table, "t", whose batch is one bag.
Case hashed_case(std::int64_t capacity, Hashing hashing = {}, double most_keys = 64,
                 ComputeKernel kernel = ComputeKernel::kFusedUvmCaching) {
  Spec spec = spec_of({small_table("t", capacity, 4, most_keys)}, 1, OptimizerType::kAdagrad);
  spec.tables[0].hashing = hashing;
  return on_one_rank(spec, kernel);
}

Keys keys_from(std::int64_t first, std::int64_t count, std::int64_t stride = 1) {
  Keys keys(count);
  for (std::int64_t i = 0; i < count; ++i) keys[i] = first + i * stride;
  return keys;
}

bool has_row(Trainer& trainer, std::int64_t key) {
  return trainer->rows_of("t", Keys{key})[0] >= 0;
}

TableCounters key_counters(Trainer& trainer) {
  trainer->synchronize();
  return trainer->counters().tables[0];
}

std::vector<std::uint32_t> ledger_of(Trainer& trainer, const Case& problem) {
  const Extent size = extent_of(problem.spec, problem.spec.tables[0], TablePart::kLedger);
  std::vector<std::uint32_t> words(size.rows * size.columns);
  trainer->read_part("t", TablePart::kLedger, 0, words);
  return words;
}

/// Every table hashed, and small enough for its keys to evict each other.
Spec crowded_spec(std::uint64_t seed, int ranks) {
  Spec spec = random_runtime_spec(seed, ranks);
  std::mt19937_64 random(seed);
  spec.training.batch_size = 16;
  for (Table& table : spec.tables) {
    table.pruning.reset();
    table.num_embeddings = std::array{20, 70, 150, 300}[random() % 4];
    table.max_pooling_factor = 6;
    table.hashing = {1 + static_cast<int>(random() % 4) / 3, static_cast<KeyEviction>(random() % 2),
                     3, 32 << random() % 2};
  }
  return spec;
}

}  // namespace

TEST_CASE("any 64-bit key gets a row of its own at first sight, and trains at once") {
  const Case problem = hashed_case(1000);
  Trainer trainer(problem, GENERATE(from_range(machines())));
  const Keys keys{INT64_MIN, -1, 0, std::int64_t{1} << 32, INT64_MAX};
  for (const std::int64_t key : keys) {
    std::vector<float> first(4);
    runtime::initial_row(problem.spec.tables[0], {}, key, 0, first);
    trainer.step(batch_of({{key}}));
    CHECK(trainer.output().get(0, 0, 3) == first[3]);
    CHECK(std::abs(trainer.row("t", key)[3] - (first[3] - 0.05)) < 1e-6);
  }
  CHECK(trainer->keys("t") == keys);
  CHECK(key_counters(trainer).admitted_keys == 5);
}

TEST_CASE("a key waits for its sightings, reads zeros meanwhile, and is counted") {
  Trainer trainer(hashed_case(1000, {.admit_after = 3}), GENERATE(from_range(machines())),
                  {.tables = {{"t", {Initializer::constant(1)}}}});
  for (const float expected : {0.0F, 0.0F, 4.0F}) {
    trainer.step(batch_of({{-7, -7, -7, -7}}));
    CHECK(trainer.output().get(0, 0, 0) == expected);
  }
  const TableCounters counted = key_counters(trainer);
  CHECK(counted.rowless_keys == 2);
  CHECK(counted.admitted_keys == 1);
  CHECK(counted.lookups == 12);
}

TEST_CASE("a full table evicts the oldest or the rarest key, and the new owner starts afresh") {
  const Machine machine = GENERATE(from_range(machines()));
  // Key 0 is the oldest and the most frequent; key 1 is the rarest.
  const auto [policy, half_life, evicted] =
      GENERATE(table<KeyEviction, int, int>({{KeyEviction::kAge, 100, 0},
                                             {KeyEviction::kFrequency, 100, 1},
                                             {KeyEviction::kFrequency, 1, 0}}));
  const Case problem = hashed_case(32, {1, policy, half_life});
  Trainer trainer(problem, machine);
  for (int step = 0; step < 6; ++step) trainer.step(batch_of({{0}}));
  for (int step = 0; step < 3; ++step) trainer.step(batch_of({keys_from(2, 30)}));
  trainer.step(batch_of({keys_from(1, 31)}));
  const Keys row = trainer->rows_of("t", Keys{evicted});
  trainer.step(batch_of({{99}}));
  CHECK(trainer->rows_of("t", Keys{99}) == row);
  CHECK(trainer.row("t", evicted) == std::vector<float>(4));
  CHECK(key_counters(trainer).evicted_keys == 1);

  Trainer unused(problem, machine);
  unused.step(batch_of({{99}}));
  CHECK(trainer.row("t", 99) == unused.row("t", 99));
}

TEST_CASE("a batch evicts none of its own keys") {
  Trainer trainer(hashed_case(32), GENERATE(from_range(machines())));
  trainer.step(batch_of({keys_from(100, 10)}));
  Keys many = keys_from(0, 40);
  many.push_back(105);
  trainer.step(batch_of({many}));
  Keys kept = keys_from(0, 31);
  kept.push_back(105);
  CHECK(trainer->keys("t") == kept);
  CHECK(key_counters(trainer).rowless_keys == 9);
}

TEST_CASE("a batch that is not looked up for training leaves the keys as they were") {
  Case problem = hashed_case(32, {.admit_after = GENERATE(1, 2)});
  problem.spec.training.prefetch_depth = 2;
  Trainer trainer(problem, GENERATE(from_range(machines())));
  for (int step = 0; step < 3; ++step) trainer.step(batch_of({keys_from(step, 30)}));
  const auto before = ledger_of(trainer, problem);
  const std::uint64_t weights = trainer->weights_checksum();
  const HostBatch others = batch_of({keys_from(20, 30)});
  Batch batch = others.view();

  SECTION("evaluated") {
    batch.training = false;
    trainer->prefetch(batch);
    trainer.forward();
  }
  SECTION("repeated") {
    batch.repeats = true;
    trainer->prefetch(batch);
    trainer.forward();
    trainer->skip();
  }
  SECTION("in flight, and then dropped") {
    for (int i = 0; i < 3; ++i) trainer->prefetch(batch);
    trainer->skip();
    CHECK(ledger_of(trainer, problem) == before);
    trainer->recover();
  }
  SECTION("frozen") {
    trainer->set_frozen("t", true);
    trainer.step(others);
    CHECK_FALSE(has_row(trainer, 49));
    return;
  }
  SECTION("refused") {
    HostBatch bad = others;
    bad.offsets[0] = 1;
    const auto train = [&] {
      trainer.prefetch(bad);
      trainer.prefetch(others);
      trainer.forward();
      trainer.backward();
      trainer->synchronize();
    };
    CHECK_THROWS_AS(train(), InputError);
    trainer->recover();
  }
  CHECK(ledger_of(trainer, problem) == before);
  CHECK(trainer->weights_checksum() == weights);
}

TEST_CASE("patterned keys spread evenly, and at 90% of capacity 99.9% have a row") {
  const std::int64_t capacity = GENERATE(5000, 65536, 100003);
  const std::int64_t stride = GENERATE(
      values<std::int64_t>({1, -1, 1000, 65536, std::int64_t{1} << 32, std::int64_t{1} << 46}));
  const std::int64_t count = capacity / 100 * 9;
  Trainer trainer(hashed_case(capacity, {}, static_cast<double>(count), ComputeKernel::kFused),
                  Machine::kCpu);
  for (int step = 0; step < 10; ++step) {
    trainer.step(batch_of({keys_from(step * count * stride, count, stride)}));
  }
  const Keys kept = trainer->keys("t");
  CHECK(1000 * std::ssize(kept) >= 999 * 10 * count);
  std::array<double, 8> by_eighth{};
  for (const std::int64_t row : trainer->rows_of("t", kept)) ++by_eighth[8 * row / capacity];
  const double mean = static_cast<double>(kept.size()) / 8;
  for (const double keys : by_eighth) CHECK(std::abs(keys - mean) < 5 * std::sqrt(mean));
}

TEST_CASE("hashed tables follow the dictionary under any plan and depth, with no host wait",
          "[sanitize]") {
  const int seed = GENERATE(range(0, seeds(24)));
  const Spec spec = crowded_spec(seed, 1 + seed % 8);
  Script script = random_script(spec, 12, seed);
  for (std::size_t i = 0; seed % 2 == 1 && i < script.size(); ++i) {
    script[i].prepended = (i * 7 + seed) % 5 == 0;
  }
  Case problem{spec, random_plan(spec, seed)};
  INFO("seed " << seed << "\n" << to_json(problem.spec) << to_json(problem.plan));
  Setup setup{.machine = gpu_machine(), .seed = static_cast<std::uint64_t>(seed)};
  setup.prefetch_after_forward = seed % 4 < 2;
  setup.settles = seed % 3 == 0;
  const Outcome deep = train(problem, script, setup);
  REQUIRE(deep.mismatch() == kNoMismatch);

  problem.spec.training.pipeline = Pipeline::kNone;
  problem.spec.training.lookahead.reset();
  problem.spec.training.prefetch_depth = 1;
  const Outcome shallow = train(problem, script, {.seed = setup.seed, .threads = 2});
  CHECK(shallow.weights() == deep.weights());
  CHECK(shallow.outputs() == deep.outputs());

  const Outcome replanned = train({spec, random_plan(spec, seed + 100)}, script, {});
  CHECK(replanned.mismatch() == kNoMismatch);
  for (auto count : {&TableCounters::admitted_keys, &TableCounters::evicted_keys,
                     &TableCounters::rowless_keys}) {
    CHECK(replanned.totals().*count == deep.totals().*count);
  }

  Spec plain = spec;
  for (Table& table : plain.tables) table.hashing.reset();
  const auto waits = [&](const Spec& own) {
    return train({own, problem.plan}, plain_script(own, 6), {}).ranks[0].counters.host_waits;
  };
  CHECK(waits(spec) == waits(plain));
}

TEST_CASE("hashed tables resume on other ranks as if they had never stopped") {
  const int seed = GENERATE(range(0, seeds(16)));
  const Spec spec = crowded_spec(seed, 1 + seed % 8);
  const Script script = plain_script(spec, 10, seed);
  const Script first(script.begin(), script.begin() + 5), rest(script.begin() + 5, script.end());
  const Case problem{spec, random_plan(spec, seed)};
  const ScratchFolder folder;
  const Outcome before = train(problem, first, {.save = folder.path()});
  const Setup resumed{.load = folder.path(), .earlier = first};
  CHECK(train(problem, rest, resumed).weights() == train(problem, script, {}).weights());
  CHECK(train({spec, random_plan(spec, seed + 100)}, rest, resumed).mismatch() == kNoMismatch);
}

TEST_CASE("a checkpoint loads into another capacity with every key, or not at all") {
  const Machine machine = GENERATE(from_range(machines()));
  const ScratchFolder folder;
  Trainer full(hashed_case(3000, {}, 2000), machine);
  for (int step = 0; step < 4; ++step) full.step(batch_of({keys_from(step * 1500, 2000)}));
  full->save(folder.path());
  const Keys keys = full->keys("t");
  REQUIRE(keys.size() == 3000);
  const auto weights = [&](Trainer& trainer) {
    std::vector<float> values(4 * keys.size());
    trainer->read_rows("t", keys, values);
    return values;
  };
  // The state must have come along for the next step to agree.
  const HostBatch next = batch_of({Keys(keys.begin(), keys.begin() + 2000)});
  full.step(next);

  for (const std::int64_t capacity : {3400, 6000, 50000}) {
    Case larger = hashed_case(capacity, {}, 2000);
    TablePlan& plan = larger.plan.tables[0];
    plan.sharding_type = ShardingType::kRowWise;
    plan.shards = {{0, {}, {2048, 4}}, {0, {2048, 0}, {capacity - 2048, 4}}};
    Trainer trainer(larger, machine);
    trainer.step(batch_of({{-5}}));
    trainer->load(folder.path());
    CHECK(trainer->keys("t") == keys);
    trainer.step(next);
    CHECK(weights(trainer) == weights(full));
  }

  Case padded = hashed_case(3000);
  padded.spec.tables[0].padding_idx = keys[0];
  Trainer without(padded, machine);
  without->load(folder.path());
  CHECK(without->keys("t") == Keys(keys.begin() + 1, keys.end()));

  Trainer smaller(hashed_case(2900), machine);
  smaller.step(batch_of({{-5}}));
  CHECK_THROWS_WITH(smaller->load(folder.path()), mentions("2900 rows of table t have no room"));
  CHECK(smaller->keys("t") == Keys{-5});
  Case plain = hashed_case(3000);
  plain.spec.tables[0].hashing.reset();
  CHECK_THROWS_WITH(Trainer(plain, machine)->load(folder.path()), mentions("was saved with keys"));
}

TEST_CASE("keys can be given, and what would lose weights or break the table is refused") {
  Case problem = hashed_case(2000);
  problem.spec.tables[0].padding_idx = -1;
  Trainer trainer(problem, GENERATE(from_range(machines())));
  trainer.step(batch_of({{-1, -9}}));
  const std::vector<float> ones(4, 1);
  CHECK_THROWS_WITH(trainer->write_rows("t", Keys{8}, ones), mentions("key 8 has no row"));
  CHECK_THROWS_WITH(trainer->set_keys("t", Keys{3, 4, 3}), mentions("twice"));
  CHECK_THROWS_WITH(trainer->set_keys("t", Keys{-1}), mentions("padding"));
  CHECK_THROWS_WITH(trainer->set_keys("t", keys_from(0, 2001)), mentions("no room"));
  std::vector<std::uint32_t> ledger = ledger_of(trainer, problem);
  std::rotate(ledger.begin(), ledger.begin() + 4000, ledger.end());
  CHECK_THROWS_WITH(trainer->write_part("t", TablePart::kLedger, 0, ledger),
                    mentions("rows that they cannot have"));
  CHECK(trainer->keys("t") == Keys{-9});

  // A batch that is already in flight finds them.
  trainer.prefetch(batch_of({{8, -1}}));
  trainer->set_keys("t", keys_from(0, 1850));
  trainer->write_rows("t", Keys{8}, ones);
  trainer.forward();
  CHECK(trainer.output().get(0, 0, 2) == 1);
  CHECK(trainer->keys("t") == keys_from(0, 1850));
}
