// What a save may replace, and what a load refuses.

#include <cmath>
#include <latch>
#include <thread>

#include "checkpoint/save_checks.hpp"
#include "rowstow/runtime/internal/shard_file.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"
#include "support/training.hpp"

using namespace rowstow;
using namespace rowstow::testing;
using enum OptimizerType;
namespace fs = std::filesystem;

namespace {

Case user_and_item(OptimizerType optimizer = kAdagrad, DataType type = DataType::kFp32) {
  Spec spec = spec_of({small_table("item", 20, 4), small_table("user", 30, 4)}, 4, optimizer);
  for (Table& table : spec.tables) table.data_type = type;
  return on_one_rank(spec, ComputeKernel::kFused);
}

std::uint64_t weights_in(const fs::path& folder) {
  Trainer trainer(user_and_item(), Machine::kCpu);
  trainer->load(folder);
  return trainer->weights_checksum();
}

std::ptrdiff_t entries_in(const fs::path& folder) {
  return std::distance(fs::directory_iterator(folder), fs::directory_iterator());
}

/// Rewrites the first table's file with one other value, and with checksums that match.
void spoil(const ScratchFolder& folder, float weight, float state) {
  runtime::Manifest manifest = runtime::read_manifest(folder.path());
  runtime::SavedShard& shard = manifest.tables[0].shards[0];
  const fs::path files = folder.path(manifest.generation);
  fs::remove(files / shard.file);
  std::vector<float> weights(20 * 4), states(20 * 4);
  weights[7 * 4 + 3] = weight;
  states[7 * 4 + 3] = state;
  runtime::ShardWriter writer(files, runtime::row_tensors(manifest.tables[0], shard), shard);
  writer.write(0, {nullptr, states.data(), weights.data()});
  writer.finish();
  folder.write("manifest.json", runtime::manifest_text(manifest));
}

}  // namespace

TEST_CASE("a save replaces only what its runtime wrote or loaded whole") {
  const ScratchFolder folder;
  Trainer trained(user_and_item(), Machine::kCpu, {.seed = 1});
  trained.step(random_batch(user_and_item().spec, 0));
  trained->save(folder.path());
  trained.step(random_batch(user_and_item().spec, 1));
  trained->save(folder.path());

  Case one_table = user_and_item();
  one_table.spec.tables.pop_back();
  one_table.plan.tables.pop_back();
  const std::vector<std::pair<Case, std::optional<LoadOptions>>> partial{
      {user_and_item(), std::nullopt},
      {user_and_item(), LoadOptions{.tables = {"user"}}},
      {user_and_item(), LoadOptions{.weights_only = true}},
      {one_table, LoadOptions{}},
      {user_and_item(kSgd), LoadOptions{}},
      {user_and_item(kAdagrad, DataType::kBf16), LoadOptions{}}};
  for (const auto& [problem, options] : partial) {
    Trainer other(problem, Machine::kCpu);
    if (options) other->load(folder.path(), *options);
    const auto refusal = mentions("step 2 that this run neither wrote nor loaded whole");
    CHECK_THROWS_WITH(other->check_save(folder.path()), refusal);
    CHECK_THROWS_WITH(other->save(folder.path()), refusal);
    CHECK_NOTHROW(other->check_save(folder.path(), {.overwrite = true}));
    REQUIRE(weights_in(folder.path()) == trained->weights_checksum());
  }

  Trainer heir(user_and_item(), Machine::kCpu);
  heir->load(folder.path(), {.tables = {"user", "item"}});
  heir.step(random_batch(user_and_item().spec, 2));
  heir->save(folder.path());
  CHECK_THROWS_AS(trained->save(folder.path()), InputError);
  CHECK(weights_in(folder.path()) == heir->weights_checksum());
  trained->save(folder.path(), {}, {.overwrite = true});
  CHECK(weights_in(folder.path()) == trained->weights_checksum());
}

TEST_CASE("a checkpoint whose manifest cannot be read is replaced only on request") {
  const ScratchFolder folder;
  Trainer trainer(user_and_item(), Machine::kCpu);
  trainer->save(folder.path());
  folder.write("manifest.json", "");
  CHECK_THROWS_WITH(trainer->save(folder.path()), mentions("so the checkpoint is not replaced"));
  CHECK(entries_in(folder.path()) == 2);
  trainer->save(folder.path(), {}, {.overwrite = true});
  CHECK(weights_in(folder.path()) == trainer->weights_checksum());
}

TEST_CASE("200 pairs of overlapping saves lose nothing", "[long]") {
  const bool overwrite = GENERATE(false, true);
  std::array<Trainer, 2> trainers{Trainer(user_and_item(), Machine::kCpu, {.seed = 1}),
                                  Trainer(user_and_item(), Machine::kCpu, {.seed = 2})};
  for (int pair = 0; pair < 200; ++pair) {
    const ScratchFolder folder;
    std::array<std::string, 2> errors;
    std::latch start(2);
    const auto save = [&](int job) {
      start.arrive_and_wait();
      try {
        trainers[job]->save(folder.path("d"), {{"job", std::to_string(job)}}, {overwrite});
      } catch (const Error& error) {
        errors[job] = error.what();
      }
    };
    std::thread second(save, 1);
    save(0);
    second.join();

    const int winner = std::stoi(read_checkpoint_info(folder.path("d")).metadata.at("job"));
    REQUIRE(weights_in(folder.path("d")) == trainers[winner]->weights_checksum());
    REQUIRE(entries_in(folder.path("d")) == 2);
    CAPTURE(errors[0], errors[1]);
    REQUIRE(errors[winner].empty());
    if (overwrite) REQUIRE(errors[1 - winner].empty());
    if (!overwrite) REQUIRE_THAT(errors[1 - winner], mentions("neither wrote nor loaded whole"));
  }
}

TEST_CASE("the room for a checkpoint is checked without writing it") {
  const ScratchFolder folder;
  const auto free = static_cast<Bytes>(fs::space(folder.path()).available);
  const auto of_size = [](double bytes) {
    runtime::SavedTable table{"t", {static_cast<std::int64_t>(bytes) / 512, 64}};
    table.optimizer = kAdagrad;
    table.shards = {{.size = table.size}};
    return runtime::Manifest{.tables = {table}};
  };
  const auto room = static_cast<double>(free);
  CHECK_NOTHROW(runtime::check_room(folder.path("new"), of_size(0.7 * room), {}));
  CHECK_THROWS_WITH(runtime::check_room(folder.path("new"), of_size(1.4 * room), {}),
                    mentions("too little disk space: the checkpoint needs"));
  CHECK_THROWS_WITH(
      runtime::check_room(folder.path("new"), of_size(0.7 * room), {.repeated = true}),
      mentions("a checkpoint and the next one need"));
  CHECK(entries_in(folder.path()) == 0);
}

TEST_CASE("the checkpoint's seed takes over, so rounding goes on bit for bit") {
  const Machine machine = GENERATE(from_range(machines()));
  const Case problem = user_and_item(kAdagrad, DataType::kBf16);
  const std::uint64_t seed = ~std::uint64_t{6};
  const ScratchFolder folder;
  Trainer first(problem, machine, {.seed = seed});
  first.step(random_batch(problem.spec, 0));
  first->save(folder.path());
  first.step(random_batch(problem.spec, 1));
  CHECK(read_checkpoint_info(folder.path()).seed == seed);
  for (const bool keep_seed : {false, true}) {
    Trainer resumed(problem, machine);
    resumed->load(folder.path(), {.keep_seed = keep_seed});
    resumed.step(random_batch(problem.spec, 1));
    CHECK((resumed->weights_checksum() == first->weights_checksum()) == !keep_seed);
  }
}

TEST_CASE("a manifest keeps its skipped steps, and a stored one has none and no seed") {
  const CheckpointInfo stored = read_checkpoint_info(source_path("tests/data/v1/checkpoint"));
  CHECK(stored.step == 3);
  CHECK(stored.skipped_steps == 0);
  CHECK_FALSE(stored.seed);

  const ScratchFolder folder;
  runtime::Manifest manifest = runtime::read_manifest(source_path("tests/data/v1/checkpoint"));
  manifest.skipped_steps = 2;
  folder.write("manifest.json", runtime::manifest_text(manifest));
  CHECK(read_checkpoint_info(folder.path()).skipped_steps == 2);
}

TEST_CASE("a load that would bring a NaN or an infinity is refused, and changes nothing") {
  const ScratchFolder folder;
  Trainer(user_and_item(), Machine::kCpu, {.seed = 1})->save(folder.path());
  const auto load = [&](DataType type, const LoadOptions& options = {}) -> std::string {
    Trainer trainer(user_and_item(kAdagrad, type), Machine::kCpu);
    const std::uint64_t before = trainer->weights_checksum();
    try {
      trainer->load(folder.path(), options);
    } catch (const InputError& error) {
      CHECK(trainer->weights_checksum() == before);
      return error.what();
    }
    CHECK(std::isfinite(trainer.row("item", 7)[3]));
    return "loaded";
  };
  spoil(folder, 65519, 0);
  CHECK(load(DataType::kFp16) == "loaded");
  spoil(folder, -65520, 0);
  CHECK_THAT(load(DataType::kFp16),
             mentions("a weight of row 7 of table item is -65520, too large for fp16"));
  CHECK(load(DataType::kBf16) == "loaded");
  spoil(folder, std::numeric_limits<float>::max(), 0);
  CHECK_THAT(load(DataType::kBf16), mentions("too large for bf16"));
  CHECK(load(DataType::kFp32) == "loaded");
  for (const float bad : {NAN, INFINITY}) {
    spoil(folder, bad, 0);
    CHECK_THAT(load(DataType::kFp32), mentions("a weight of row 7"));
    CHECK(load(DataType::kFp32, {.tables = {"user"}}) == "loaded");
    spoil(folder, 0, bad);
    CHECK_THAT(load(DataType::kFp32), mentions("the optimizer's state of row 7"));
    CHECK(load(DataType::kFp32, {.weights_only = true}) == "loaded");
  }
}
