#include <fstream>

#include "support/catch.hpp"
#include "support/child.hpp"
#include "support/file_calls.hpp"

using namespace rowstow;
using namespace rowstow::testing;
using enum ComputeKernel;
using enum OptimizerType;
namespace fs = std::filesystem;

namespace {

Case two_tables(std::int64_t rows = 200, OptimizerType optimizer = kAdam) {
  Case problem =
      on_one_rank(spec_of({small_table("a", rows, 6), small_table("b", 30, 3)}, 8, optimizer),
                  kFusedUvmCaching);
  problem.plan.tables[0].row_order = RowOrder::kScrambled;
  return problem;
}

std::vector<fs::path> files_in(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file()) files.push_back(entry.path());
  }
  return files;
}

}  // namespace

TEST_CASE("training goes on from a checkpoint, under any plan and world size") {
  const Machine machine = GENERATE(from_range(machines()));
  const int seed = GENERATE(range(0, seeds(24)));
  INFO("seed " << seed << " on " << name_of(machine));
  const Case problem = random_case(200 + seed, 1 + seed % 4);
  const Script whole = random_script(problem.spec, 8, seed);
  const Script first(whole.begin(), whole.begin() + 4), rest(whole.begin() + 4, whole.end());
  const ScratchFolder folder;
  // So that the reference's steps do not depend on the world size.
  const RuntimeOptions options{.average_gradients = false};
  train(problem, first, {.machine = machine, .options = options, .save = folder.path()});

  const Setup resumed{
      .machine = machine, .options = options, .load = folder.path(), .earlier = first};
  CHECK(train(problem, rest, resumed).weights() ==
        train(problem, whole, {.options = options}).weights());

  Case other{problem.spec};
  other.spec.topology.world_size = other.spec.topology.local_world_size = 1 + seed % 5;
  other.plan = random_plan(other.spec, seed);
  CHECK(train(other, {}, resumed).weights() ==
        train(problem, first, {.options = options}).weights());
  CHECK(train(other, plain_script(other.spec, 4, seed), resumed).mismatch() == kNoMismatch);
}

TEST_CASE("a save includes dirty lines, and a load replaces stale ones and Adam's step") {
  const Machine machine = GENERATE(from_range(machines()));
  const Case problem = two_tables();
  const HostBatch batch = random_batch(problem.spec, 1);
  const ScratchFolder folder;
  Trainer trainer(problem, machine);
  trainer.step(batch);
  trainer.prefetch(batch);
  trainer->save(folder.path(), {{"epoch", "3"}, {"note", "naïve\n"}});
  trainer.forward();
  trainer.backward();
  const std::uint64_t after_two = trainer->weights_checksum();

  trainer.step(batch);
  trainer.prefetch(batch);
  const CheckpointInfo info = trainer->load(folder.path());
  CHECK(info.metadata == Metadata{{"epoch", "3"}, {"note", "naïve\n"}});
  CHECK(read_checkpoint_info(folder.path()).tables == std::vector<std::string>{"a", "b"});
  CHECK(trainer->step() == 1);
  trainer.forward();
  trainer.backward();
  CHECK(trainer->weights_checksum() == after_two);
}

TEST_CASE("some tables of a checkpoint load, also into tables that have grown") {
  const ScratchFolder folder;
  Trainer saved(two_tables(), Machine::kCpu, {.seed = 1});
  saved->save(folder.path());
  Trainer fresh(two_tables(500), Machine::kCpu);
  Trainer grown(two_tables(500), Machine::kCpu);
  grown->load(folder.path(), {.tables = {"a"}});
  for (int id = 0; id < 500; ++id)
    REQUIRE(grown.row("a", id) == (id < 200 ? saved : fresh).row("a", id));
  CHECK(grown.row("b", 7) == fresh.row("b", 7));

  CHECK_THROWS_WITH(Trainer(two_tables(199), Machine::kCpu)->load(folder.path()),
                    mentions("table a is 199 x 6, and was saved as 200 x 6"));
  Trainer other(two_tables(200, kAdagrad), Machine::kCpu);
  CHECK_THROWS_WITH(other->load(folder.path()), mentions("was saved with adam"));
  other->load(folder.path(), {.weights_only = true});
  CHECK(other->weights_checksum() == saved->weights_checksum());
}

TEST_CASE("each rank reads only the blocks that it owns") {
  Spec spec = spec_of({small_table("t", 64'000, 64)}, 1, kSgd);
  const ScratchFolder folder;
  Trainer(on_one_rank(spec, kFused), Machine::kCpu)->save(folder.path());
  spec.topology.world_size = spec.topology.local_world_size = 4;
  file_calls.bytes_read = 0;
  train({spec, {.tables = {grid_of(spec.tables[0], 1, {0, 1, 2, 3})}}}, {},
        {.load = folder.path()});
  // Once to check and once to load; a block on a boundary is read by two ranks.
  constexpr Bytes kTable = 64'000 * 64 * 4;
  CHECK(file_calls.bytes_read >= 2 * kTable);
  CHECK(file_calls.bytes_read < 2 * (kTable + 3 * kRowStagingBytes));
}

TEST_CASE("a truncated, altered or missing file is refused by name, and nothing is loaded") {
  const ScratchFolder folder;
  Trainer(two_tables(), Machine::kCpu, {.seed = 1})->save(folder.path());
  Trainer trainer(two_tables(), Machine::kCpu);
  const std::uint64_t before = trainer->weights_checksum();
  REQUIRE(files_in(folder.path()).size() == 3);
  for (const fs::path& file : files_in(folder.path())) {
    const std::string whole = read_text(file);
    std::vector<std::string> spoiled{"", whole.substr(0, whole.size() - 2), whole + "x"};
    for (std::size_t at = 0; at < whole.size(); at += 1 + whole.size() / 150) {
      spoiled.push_back(whole);
      spoiled.back()[at] ^= 4;
    }
    for (const std::string& bytes : spoiled) {
      std::ofstream(file, std::ios::binary) << bytes;
      REQUIRE_THROWS_WITH(trainer->load(folder.path()), mentions(file.string()));
    }
    fs::remove(file);
    CHECK_THROWS_WITH(trainer->load(folder.path()), mentions(file.string()));
    std::ofstream(file, std::ios::binary) << whole;
  }
  CHECK(trainer->weights_checksum() == before);
  trainer->load(folder.path());
  CHECK(trainer->weights_checksum() != before);
}

TEST_CASE("a load is whole although another job saves into its folder at any point") {
  const Case problem = GENERATE(two_tables(), on_one_rank(
                                                  [] {
                                                    Spec spec = two_tables().spec;
                                                    spec.tables[0].pruning = Pruning{50};
                                                    return spec;
                                                  }(),
                                                  kFused));
  const ScratchFolder folder;
  Trainer first(problem, Machine::kCpu, {.seed = 1}), second(problem, Machine::kCpu, {.seed = 2});
  first->save(folder.path());
  const std::size_t files = files_in(folder.path()).size();
  file_calls.interruption = [&] { second->save(folder.path(), {}, {.overwrite = true}); };
  int reads = 0;
  for (bool interrupted = true; interrupted; ++reads) {
    INFO("at read " << reads);
    Trainer trainer(problem, Machine::kCpu);
    file_calls.interrupt_after = reads;
    trainer->load(folder.path());
    interrupted = file_calls.interrupt_after.exchange(-1) < 0;
    REQUIRE(trainer->weights_checksum() == first->weights_checksum());
    // This also removes what was kept for the load.
    first->save(folder.path(), {}, {.overwrite = true});
    REQUIRE(files_in(folder.path()).size() == files);
  }
  CHECK(reads > 16);
}

TEST_CASE("a load whose files are spoiled under it changes nothing, or ends the runtime") {
  const ScratchFolder folder;
  Trainer saved(two_tables(), Machine::kCpu, {.seed = 1});
  file_calls.interruption = [&] {
    for (const fs::path& file : files_in(folder.path())) {
      if (file.filename() == "table-1-0-0.safetensors") fs::resize_file(file, 0);
    }
  };
  int unchanged = 0;
  int ended = 0;
  for (int reads = 0;; ++reads) {
    saved->save(folder.path());
    Trainer trainer(two_tables(), Machine::kCpu);
    const std::uint64_t before = trainer->weights_checksum();
    file_calls.interrupt_after = reads;
    try {
      trainer->load(folder.path());
      REQUIRE(file_calls.interrupt_after.exchange(-1) >= 0);
      break;
    } catch (const InputError&) {
      CHECK(trainer->weights_checksum() == before);
      ++unchanged;
    } catch (const EnvironmentError&) {
      CHECK_THROWS_WITH(trainer->weights_checksum(), mentions("the weights are partly replaced"));
      ++ended;
    }
  }
  CHECK(unchanged > 0);
  CHECK(ended > 0);
}

TEST_CASE("a save that is killed or meets a full disk at any point leaves a whole checkpoint",
          "[no-gpu]") {
  const bool killed = GENERATE(false, true);
  const Case problem = saved_by_child();
  const ScratchFolder folder;
  const Script script = plain_script(problem.spec, 2);
  const auto save_first_step = [&] {
    fs::remove(folder.path("manifest.json"));
    return train(problem, {script[0]}, {.save = folder.path()}).weights();
  };
  const std::uint64_t sums[] = {save_first_step(), train(problem, script, {}).weights()};
  int kept = 0;
  bool finished = false;
  for (int calls = 0; !finished; ++calls) {
    INFO("at call " << calls);
    if (killed) {
      const int status = run_child({"killed-save", folder.path(), std::to_string(calls)}).status;
      finished = status == 0;
      REQUIRE((finished || status == 128 + 9));
    } else {
      file_calls.fail_after = calls;
      try {
        train(problem, {script[1]}, {.load = folder.path(), .save = folder.path()});
        finished = true;
      } catch (const EnvironmentError& error) {
        CHECK_THAT(error.what(), mentions("No space left"));
      }
      file_calls.fail_after = -1;
      CHECK(files_in(folder.path()).size() == 5);
    }
    const Outcome loaded = train(problem, {}, {.load = folder.path()});
    REQUIRE(loaded.weights() == sums[loaded.ranks[0].step - 1]);
    kept += loaded.ranks[0].step == 1;
    if (!finished && loaded.ranks[0].step == 2) save_first_step();
  }
  CHECK(kept >= 20);
  CHECK(read_checkpoint_info(folder.path()).step == 2);
  CHECK(files_in(folder.path()).size() == 5);
}

TEST_CASE("a save keeps the other files of its folder, and another program's manifest") {
  const ScratchFolder folder;
  Trainer trainer(two_tables(), Machine::kCpu);
  folder.write("manifest.json", "{}");
  CHECK_THROWS_WITH(trainer->save(folder.path()), mentions("so it is not replaced"));
  fs::rename(folder.path("manifest.json"), folder.path("dense.pt"));
  CHECK_THROWS_WITH(trainer->save(folder.path(), {{"raw", "\xFF"}}), mentions("must be UTF-8"));
  trainer->save(folder.path());
  trainer->save(folder.path());
  CHECK(read_text(folder.path("dense.pt")) == "{}");
}
