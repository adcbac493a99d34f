#include <algorithm>
#include <cmath>
#include <fstream>
#include <numeric>

#include "emulator/emulator.hpp"
#include "rowstow/driver/driver.hpp"
#include "rowstow/runtime/internal/shard_file.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"
#include "support/training.hpp"

using namespace rowstow;
using namespace rowstow::testing;
using enum ComputeKernel;
using enum OptimizerType;
using Ids = std::vector<std::int64_t>;

namespace {

Spec pruned_spec(std::int64_t ids, Pruning pruning, OptimizerType optimizer = kSgd,
                 std::int64_t batch = 1) {
  Spec spec = spec_of({small_table("t", ids, 4, 8)}, batch, optimizer);
  spec.tables[0].pruning = pruning;
  return spec;
}

/// One bucket: 3 of 10 ids have a row, and row 3 is shared. Rows move after every second step.
Case tiny_pruned(OptimizerType optimizer = kSgd, EvictBy evict_by = EvictBy::kOccurrences) {
  return on_one_rank(pruned_spec(10, {4, 2, 1, 0.5, evict_by, true}, optimizer), kFusedUvmCaching);
}

Ids all_rows(Trainer& trainer, std::int64_t count) {
  Ids ids(count);
  std::iota(ids.begin(), ids.end(), 0);
  return trainer->rows_of("t", ids);
}

/// The ids of the tiny table: the owners of rows 0, 1 and 2, and then the rest.
Ids by_row(Trainer& trainer) {
  const Ids rows = all_rows(trainer, 10);
  Ids ids(10);
  std::iota(ids.begin(), ids.end(), 0);
  std::ranges::stable_sort(ids, {}, [&](std::int64_t id) { return rows[id]; });
  return ids;
}

HostBatch scored_batch(const Ids& ids, std::vector<float> scores) {
  HostBatch batch = batch_of({ids});
  batch.scores = std::move(scores);
  return batch;
}

/// The one block of a small table after its last step.
std::vector<RowScore> last_scores(Trainer& trainer) {
  std::vector<RowScore> rows;
  trainer->synchronize();
  trainer->take_scores(
      [&](const ScoreBlock& block) { rows.assign(block.rows.begin(), block.rows.end()); });
  return rows;
}

}  // namespace

TEST_CASE("a cold id's row passes to a hot one after the stated step, fresh under any optimizer") {
  const Machine machine = GENERATE(from_range(machines()));
  const OptimizerType optimizer = GENERATE(kSgd, kAdagrad, kRowwiseAdagrad, kAdam);
  const RuntimeOptions ones{.tables = {{"t", {Initializer::constant(1)}}}};
  Trainer trainer(tiny_pruned(optimizer), machine, ones);
  const Ids id = by_row(trainer);
  const std::int64_t cold = id[1], hot = id[5];
  trainer.step(batch_of({{id[0], id[0], cold, id[2], id[2], hot, hot}}));
  CHECK(trainer->rows_of("t", Ids{cold, hot}) == Ids{1, 3});
  CHECK(trainer.row("t", cold)[0] < 1);

  // The third batch is in flight while its id gets a row.
  trainer.prefetch(batch_of({{id[0], id[2], hot}}));
  trainer.prefetch(batch_of({{hot}}));
  trainer.forward();
  trainer.backward();
  CHECK(trainer->rows_of("t", Ids{id[0], cold, id[2], hot}) == Ids{0, 3, 2, 1});
  trainer.forward();
  CHECK(trainer.output().get(0, 0, 0) == 1);
  trainer.backward();

  // It trains as a row does that was never used.
  Trainer unused(on_one_rank(spec_of({small_table("t", 10, 4)}, 1, optimizer), kFused), machine,
                 ones);
  for (const Ids& bag : {Ids{}, Ids{}, Ids{0}}) unused.step(batch_of({bag}));
  CHECK(trainer.row("t", hot) == unused.row("t", 0));

  // Four rows missed at first. Of these only the reassigned one misses again.
  trainer.step(batch_of({{id[0], id[2], cold}}));
  trainer->synchronize();
  const TableCounters counted = trainer->counters().tables[0];
  CHECK(counted.misses == 5);
  CHECK(counted.reassigned_rows == 1);
  CHECK(counted.shared_lookups == 4);
}

TEST_CASE("only sampled steps that update count, and a frozen table keeps its map") {
  Trainer trainer(on_one_rank(pruned_spec(10, {4, 5, 3, 0.5}), kFused),
                  GENERATE(from_range(machines())));
  const Ids id = by_row(trainer);
  const Ids first = all_rows(trainer, 10);
  // Of the first fifteen steps, the hash picks 1, 5, 13 and 15.
  for (int step = 1; step <= 5; ++step) {
    trainer.prefetch(batch_of({{id[4]}}));
    trainer.forward();
    trainer->skip();
    trainer.step(batch_of({step == 1 || step == 5 ? Ids{} : Ids{id[5]}}));
  }
  CHECK(all_rows(trainer, 10) == first);
  trainer->set_frozen("t", true);
  for (int step = 0; step < 5; ++step) trainer.step(batch_of({{id[5]}}));
  CHECK(all_rows(trainer, 10) == first);
  trainer->set_frozen("t", false);
  for (int step = 0; step < 5; ++step) trainer.step(batch_of({{id[6]}}));
  CHECK(trainer->rows_of("t", Ids{id[4], id[5], id[6]}) == Ids{3, 3, 2});
}

TEST_CASE("scores add up, decay, and can decide instead of occurrences") {
  const EvictBy evict_by = GENERATE(EvictBy::kOccurrences, EvictBy::kScores);
  Trainer trainer(tiny_pruned(kSgd, evict_by), GENERATE(from_range(machines())),
                  {.tables = {{"t", {.feature_scores = {{"t", 4}}}}}});
  const Ids id = by_row(trainer);
  trainer.step(scored_batch({id[0], id[0], id[4], id[4], id[5]}, {0.25, 1, 0.5, 0, 3}));
  CHECK(last_scores(trainer) ==
        std::vector<RowScore>{{id[0], 1.25, 2}, {id[1], 0, 0}, {id[2], 0, 0}, {-1, 0, 0}});
  trainer.step(batch_of({{id[0], id[1], id[1]}}));
  const RowScore third =
      evict_by == EvictBy::kScores ? RowScore{id[5], 1.5, 0.5} : RowScore{id[4], 0.25, 1};
  CHECK(last_scores(trainer) ==
        std::vector<RowScore>{{id[0], 2.625, 1.5}, {id[1], 4, 1}, third, {-1, 0, 0}});
}

TEST_CASE("sums stop at their limit instead of wrapping round") {
  Spec spec = pruned_spec(2, {2, 1000, 1, 0.5, EvictBy::kScores});
  constexpr int kIds = 600'000;
  spec.tables[0].max_pooling_factor = kIds;
  Trainer trainer(on_one_rank(spec, kFused), make_device(Machine::kCpu, 0, 2),
                  {.tables = {{"t", {.feature_scores = {{"t", kLargestScore}}}}}});
  for (int step = 0; step < 2; ++step) trainer.step(batch_of({Ids(kIds, 1)}));
  CHECK(last_scores(trainer)[all_rows(trainer, 2)[1]] == RowScore{1, 0x1p38F, 2 * kIds});
}

TEST_CASE("the map stays one-to-one") {
  const Machine machine = GENERATE(from_range(machines()));
  const auto [ids, rows, bucket_rows] = GENERATE(table<int, int, int>(
      {{700, 100, 16}, {700, 1, 2}, {600, 600, 256}, {600, 599, 7}, {600, 300, 256}, {50, 33, 2}}));
  const Spec spec = pruned_spec(
      ids, {.physical_rows = rows, .interval = 2, .sample_interval = 1, .bucket_rows = bucket_rows},
      kSgd, 30);
  const Buckets buckets(ids, *spec.tables[0].pruning);
  Trainer trainer(on_one_rank(spec, kFusedUvmCaching), machine);
  for (int step = 0; step < 8; ++step) {
    trainer.step(random_batch(spec, step));
    Ids users(rows), owned(rows);
    for (const std::int64_t row : all_rows(trainer, ids)) users.at(row) += !buckets.is_shared(row);
    for (int row = 0; row < rows; ++row) owned[row] = !buckets.is_shared(row);
    REQUIRE(users == owned);
  }
  CHECK((trainer->counters().tables[0].reassigned_rows > 0) == (rows > 1 && rows < ids));
}

TEST_CASE("pruning gives the same rows under every plan, and the same bits at every depth") {
  const int seed = GENERATE(range(0, seeds(8)));
  Spec spec = spec_of({small_table("t", 500, 6, 6), small_table("u", 200, 4)}, 12,
                      static_cast<OptimizerType>(seed % 4), 1 + seed % 3);
  spec.tables[0].pruning = {90, 3, 1 + seed % 2, 0.7, static_cast<EvictBy>(seed / 2 % 2), true, 8};
  spec.tables[1].pruning = {
      .physical_rows = 40, .interval = 5, .sample_interval = 2, .bucket_rows = 5};
  const Script script = random_script(spec, 16, seed);
  const Outcome plain = train(on_one_rank(spec, kFused), script, {});
  REQUIRE(plain.mismatch() == kNoMismatch);
  REQUIRE(plain.totals().reassigned_rows > 20);

  for (const int depth : {1, 2, 4}) {
    INFO("seed " << seed << ", depth " << depth);
    spec.training.prefetch_depth = depth;
    spec.training.lookahead = depth + seed % 4;
    const Setup setup{gpu_machine(), static_cast<std::uint64_t>(seed + depth)};
    const Outcome cached = train(on_one_rank(spec, kFusedUvmCaching), script, setup);
    CHECK(cached.weights() == plain.weights());
    CHECK(cached.outputs() == plain.outputs());
    const Outcome cut = train({spec, random_plan(spec, seed + 8 * depth)}, script, setup);
    CHECK(cut.mismatch() == kNoMismatch);
    CHECK(cut.totals().shared_lookups == plain.totals().shared_lookups);
    CHECK(cut.totals().reassigned_rows == plain.totals().reassigned_rows);
  }
}

TEST_CASE("a ring entry is kept until it is taken, and the export goes round all rows") {
  const Machine machine = GENERATE(from_range(machines()));
  emulator::configure({.seed = GENERATE(0U, 3U)});
  constexpr std::int64_t kRows = kScoreRingIds + 300;
  Trainer trainer(on_one_rank(pruned_spec(kRows, {kRows, 1000, 1, 0.5, EvictBy::kScores}), kFused),
                  machine);
  const std::int64_t row = all_rows(trainer, 1)[0];
  Ids steps, first_rows;
  const auto take = [&](const ScoreBlock& block) {
    steps.push_back(block.step);
    first_rows.push_back(block.first_row);
    const std::int64_t index = row - block.first_row;
    if (index < 0 || index >= std::ssize(block.rows)) return;
    const auto count = static_cast<float>(block.step);
    CHECK(block.rows[index] == RowScore{0, count, count});
  };
  for (int round = 0; round < 2; ++round) {
    for (int step = 0; step < (round == 0 ? 9 : 1); ++step) trainer.step(batch_of({{0}}));
    trainer->synchronize();
    trainer->take_scores(take);
  }
  CHECK(steps == Ids{1, 2, 3, 4, 10});
  CHECK(first_rows == Ids{0, kScoreRingIds, 0, kScoreRingIds, 0});
}

TEST_CASE("no stream depends on the one that exports scores") {
  const auto device = std::make_shared<SpyDevice>(make_device(gpu_machine()));
  Trainer trainer(tiny_pruned(kAdam, EvictBy::kScores), device);
  device->recorded.clear();
  for (int step = 0; step < 12; ++step) {
    trainer.step(batch_of({{step % 10}}));
    trainer->take_scores([](const ScoreBlock&) {});
  }
  // A stream is followed only through its events. This one's has no waiter but the polling host.
  const auto records_copies = [](const auto& entry) {
    return entry.second.contains("scores copied");
  };
  REQUIRE(std::ranges::count_if(device->recorded, records_copies) == 1);
  const auto exporter = std::ranges::find_if(device->recorded, records_copies);
  CHECK(exporter->first != nullptr);
  CHECK(exporter->second.size() == 1);
  for (const std::string& wait : device->waits) {
    if (wait.starts_with("scores copied")) CHECK(wait == "scores copied/host");
  }
}

TEST_CASE("sums and scores have a lower priority than routing and fetching", "[no-gpu]") {
  const auto device = std::make_shared<SpyDevice>(make_device(Machine::kEmulator));
  Trainer trainer(tiny_pruned(kAdam, EvictBy::kScores), device);
  for (int step = 0; step < 2; ++step) trainer.step(batch_of({{0}}));
  std::map<std::string, int> priorities;
  for (const auto& [stream, purposes] : device->recorded) {
    if (stream == nullptr) continue;
    for (const std::string& purpose : purposes) priorities[purpose] = emulator::priority_of(stream);
  }
  CHECK(priorities.at("scores copied") == 0);
  CHECK(priorities.at("rows reassigned") == 0);
  CHECK(priorities.at("batch routed") == -1);
  CHECK(priorities.at("rows renewed") == -1);
}

TEST_CASE("a bad score refuses its batch, which then adds nothing and reassigns nothing") {
  const Machine machine = GENERATE(from_range(machines()));
  const auto [score, message] =
      GENERATE(table<float, std::string>({{-1, "scores[1] is -1, in feature t"},
                                          {NAN, "is nan"},
                                          {INFINITY, "is inf"},
                                          {2e6, "is 2000000"}}));
  emulator::configure({});
  Trainer trainer(tiny_pruned(), machine, {.bad_ids = BadIds::kSkip}),
      sound(tiny_pruned(), machine);
  const Ids id = by_row(trainer);
  const HostBatch good = batch_of({{id[4]}}), bad = scored_batch({id[5], id[6]}, {1, score});
  trainer.step(good);
  CHECK_THROWS_WITH((trainer.step(bad), trainer->synchronize()), mentions(message));
  CHECK(by_row(trainer) == id);
  trainer->recover();
  trainer.step(good);
  for (int step = 0; step < 2; ++step) sound.step(good);
  CHECK(trainer->weights_checksum() == sound->weights_checksum());
  CHECK(last_scores(trainer) == last_scores(sound));
}

TEST_CASE("scores that fit no table or feature are refused") {
  const Case unpruned = on_one_rank(spec_of({small_table("t", 10, 4)}, 1, kSgd), kFused);
  CHECK_THROWS_WITH(Trainer(unpruned, Machine::kCpu).prefetch(scored_batch({1}, {1})),
                    mentions("has 1 scores"));
  CHECK_THROWS_WITH(Trainer(tiny_pruned(), Machine::kCpu).prefetch(scored_batch({1, 2}, {1})),
                    mentions("has 1 scores for 2 ids"));
  const auto start = [](const Case& problem, const char* feature, float score) {
    Trainer(problem, Machine::kCpu, {.tables = {{"t", {.feature_scores = {{feature, score}}}}}});
  };
  CHECK_THROWS_WITH(start(unpruned, "t", 1), mentions("keeps no scores"));
  CHECK_THROWS_WITH(start(tiny_pruned(), "u", 1), mentions("no such feature"));
  CHECK_THROWS_WITH(start(tiny_pruned(), "t", -2), mentions("is -2"));
  CHECK_THROWS_WITH(start(tiny_pruned(), "t", NAN), mentions("is nan"));
}

TEST_CASE("one id may be written to the shared row, but not two") {
  Trainer trainer(tiny_pruned(), GENERATE(from_range(machines())));
  const Ids id = by_row(trainer);
  trainer->write_rows("t", Ids{id[0], id[5]}, std::vector<float>{2, 2, 2, 2, 3, 3, 3, 3});
  CHECK_THROWS_WITH(trainer->write_rows("t", Ids{id[4], id[0], id[5]}, std::vector<float>(12, 1)),
                    mentions("share one row"));
  CHECK(trainer.row("t", id[0])[0] == 2);
  CHECK(trainer.row("t", id[9])[0] == 3);
}

TEST_CASE("a pruned run resumes exactly, though batches were in flight at the save and the load") {
  const Machine machine = GENERATE(from_range(machines()));
  const int saved_at = GENERATE(2, 3, 4);
  Spec spec = pruned_spec(
      200, {40, 3, 2, 0.5, GENERATE(EvictBy::kOccurrences, EvictBy::kScores), true, 8}, kAdam, 6);
  spec.training.prefetch_depth = 4;
  Trainer trainer(on_one_rank(spec, kFusedUvmCaching), machine);
  const auto train_from = [&](int first, int end) {
    for (int step = first; step < end; ++step) {
      while (trainer->in_flight() < trainer->window()) {
        trainer.prefetch(random_batch(spec, (step + trainer->in_flight()) % 6));
      }
      last_scores(trainer);
      trainer.forward();
      trainer.backward();
    }
    return std::tuple(trainer->weights_checksum(), all_rows(trainer, 200), last_scores(trainer));
  };
  const ScratchFolder folder;
  train_from(0, saved_at);
  trainer->save(folder.path());
  const auto uninterrupted = train_from(saved_at, saved_at + 6);
  trainer->load(folder.path());
  CHECK((train_from(saved_at, saved_at + 6) == uninterrupted));
}

TEST_CASE("a ledger of several blocks loads into other shards") {
  Spec spec = pruned_spec(150'000, {30'000, 2, 1, 0.5, EvictBy::kScores}, kSgd, 500);
  const Script script = plain_script(spec, 3);
  const ScratchFolder folder;
  const RuntimeOptions options{.average_gradients = false};
  train(on_one_rank(spec, kFused), script, {.options = options, .save = folder.path()});
  spec.topology.world_size = spec.topology.local_world_size = 2;
  const Plan plan{.tables = {{"t", "", ShardingType::kRowWise, kFused}}};
  Case cut{spec, plan};
  cut.plan.tables[0].shards = {{0, {0, 0}, {2560, 4}}, {1, {2560, 0}, {27'440, 4}}};
  CHECK(train(cut, plain_script(spec, 2, 1),
              {.options = options, .load = folder.path(), .earlier = script})
            .mismatch() == kNoMismatch);
}

TEST_CASE("a checkpoint that was pruned otherwise, or whose map is unsound, is refused") {
  const ScratchFolder folder;
  Trainer trainer(tiny_pruned(), Machine::kCpu);
  trainer->save(folder.path());
  CHECK_THROWS_WITH(
      Trainer(on_one_rank(pruned_spec(10, {5}), kFused), Machine::kCpu)->load(folder.path()),
      mentions("is pruned from 10 ids to 5 rows in buckets of 256, and was saved pruned from 10 "
               "ids to 4"));
  CHECK_THROWS_WITH(
      Trainer(on_one_rank(spec_of({small_table("t", 10, 4)}, 1, kSgd), kFused), Machine::kCpu)
          ->load(folder.path()),
      mentions("is unpruned"));

  // With checksums that match.
  using Map = std::array<std::uint8_t, 10>;
  const auto load_with = [&](const Map& map) {
    runtime::Manifest manifest = runtime::read_manifest(folder.path());
    runtime::SavedPruning& pruning = *manifest.tables[0].pruning;
    const auto files = std::filesystem::path(folder.path()) / manifest.generation;
    std::filesystem::remove(files / pruning.remaps[0].file);
    const std::array<std::uint64_t, 10> zeros{};
    runtime::ShardWriter writer(files, runtime::remap_tensors(pruning), pruning.remaps[0]);
    writer.write(0, {zeros.data(), zeros.data(), map.data()});
    writer.finish();
    folder.write("manifest.json", runtime::manifest_text(manifest));
    trainer->load(folder.path());
  };
  CHECK_NOTHROW(load_with({3, 3, 2, 3, 0, 3, 3, 3, 3, 1}));
  for (const Map& map : {Map{0, 1, 2, 3, 3, 3, 3, 3, 3, 200}, Map{0, 1, 2, 2, 3, 3, 3, 3, 3, 3},
                         Map{0, 1, 3, 3, 3, 3, 3, 3, 3, 3}}) {
    CHECK_THROWS_WITH(load_with(map), mentions("ledger-0-0.safetensors: the map does not"));
  }
}

TEST_CASE("the observed spec has the pooling and skew of the ids, whatever the plan", "[no-gpu]") {
  const double exponent = GENERATE(0.7, 1.2);
  Spec drawn = spec_of({small_table("pruned", 20'000, 1, 6), small_table("whole", 20'000, 1, 6)},
                       400, kSgd, 2);
  drawn.tables[0].pruning = {2048, 10, 2};
  for (Table& table : drawn.tables) table.access = Access{.zipf = exponent};
  Spec stated = drawn;
  for (Table& table : stated.tables) {
    table.access.reset();
    table.pooling_factor = 1;
  }
  std::vector<Spec> observed(2);
  for (const int seed : {0, 1}) {
    run_ranks(2, [&](const std::shared_ptr<Collectives>& group) {
      Trainer trainer({stated, random_plan(stated, seed)}, Machine::kCpu, {.collectives = group});
      const bool unchanged = trainer->observed_spec() == stated;
      driver::BatchSource source(drawn, {});
      for (int step = 0; step < 25; ++step) trainer.step(source.next()[group->rank()]);
      const Spec spec = trainer->observed_spec();
      if (group->rank() == 1 && unchanged) observed[seed] = spec;
    });
    REQUIRE(observed[seed].tables.size() == 2);
    for (const Table& table : observed[seed].tables) {
      CHECK(table.pooling_factor == Approx(3));
      CHECK(table.access.value().zipf.value() == Approx(exponent).margin(0.03));
    }
  }
  CHECK(observed[0].tables[0] == observed[1].tables[0]);
}

TEST_CASE("the observed spec's buffers hold the batches that it observed", "[no-gpu]") {
  // Rare bursts, and one hot id among many that come once: neither a mean nor a Zipf law has them.
  const auto [ranks, bursts] = GENERATE(table<int, bool>({{1, true}, {4, true}, {8, false}}));
  const bool in_bursts = bursts;
  const int world = ranks;
  Spec spec = spec_of({small_table("t", 200'000, 1, 1)}, 512, kSgd, world);
  spec.tables[0].max_pooling_factor.reset();
  spec.tables[0].pooling_factor = 1;
  spec.training.id_headroom = 1;
  spec.tables[0].access = Access{.zipf = 2};
  std::vector<int> owners(8);
  for (int block = 0; block < 8; ++block) owners[block] = block % world;
  Plan plan{.tables = {grid_of(spec.tables[0], 1, owners)}};
  plan.tables[0].row_order = RowOrder::kScrambled;
  const auto observe = [&](const Spec& stated) {
    Spec observed;
    run_ranks(world, [&](const std::shared_ptr<Collectives>& group) {
      Trainer trainer({stated, plan}, Machine::kCpu, {.collectives = group});
      for (int step = 0; step < 4; ++step) {
        std::vector<Ids> bags(512);
        for (int i = 0; i < (!in_bursts || (step == 2 && group->rank() == 0) ? 512 : 16); ++i) {
          bags[i] = {i % 3 == 0 ? 0 : 512 * (8 * step + group->rank()) + i};
        }
        trainer.step(batch_of(bags));
      }
      const Spec own = trainer->observed_spec();
      if (group->rank() == world - 1) observed = own;
    });
    return observed;
  };
  const Spec observed = observe(spec);
  CHECK(observed.tables[0].max_pooling_factor == (in_bursts ? std::optional(1.25) : std::nullopt));
  CHECK((observed.training.id_headroom > 1) == !in_bursts);
  CHECK(observe(observed).training == observed.training);
}
