// Whole runs that are cut short and go on.

#include <fmt/format.h>

#include <atomic>

#include "rowstow/driver/driver.hpp"
#include "rowstow/runtime/internal/manifest.hpp"
#include "support/cases.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"
#include "support/machines.hpp"

using namespace rowstow;
using namespace rowstow::testing;
using driver::RunOptions;
using driver::RunReport;

namespace {

/// 8 samples a step. One table draws by Zipf's law, and the other by a miss curve.
struct Job : ScratchFolder {
  explicit Job(int ranks = 1)
      : problem(on_one_rank(spec_of({small_table("item", 1000, 4), small_table("user", 1000, 4)},
                                    8 / ranks, OptimizerType::kAdam, ranks),
                            ComputeKernel::kFusedUvmCaching)) {
    for (Table& table : problem.spec.tables) {
      table.pooling_factor = 1.3;
      table.data_type = DataType::kBf16;
    }
    problem.spec.tables[0].access = Access{.unique_lookups = 6, .miss_curve = {{0, 1}, {0.3, 0}}};
    problem.plan.tables[1].shards[0].rank = ranks - 1;
  }

  RunReport run(RunOptions options) const {
    options.backend = driver::Backend::kCpu;
    options.threads = 1;
    return driver::run(problem.spec, problem.plan, options);
  }
  std::uint64_t weights(const RunOptions& options) const {
    return run(options).weights_checksum.value();
  }
  /// The message and the hint.
  std::string refusal(const RunOptions& options) const {
    try {
      run(options);
    } catch (const InputError& error) {
      return error.what() + (" | " + error.hint());
    }
    return "accepted";
  }
  driver::SourceOptions trace(const std::string& text) const {
    return {.traces = {{write("trace.csv", text)}}};
  }
  std::int64_t saved_step() const { return read_checkpoint_info(saved).step; }

  Case problem;
  std::filesystem::path saved = path("saved");
};

std::string samples(int first, int end) {
  std::string text = first == 0 ? "user,item\n" : "";
  for (int i = first; i < end; ++i) text += fmt::format("{},{}\n", i * 7 % 1000, i * i % 1000);
  return text;
}

}  // namespace

TEST_CASE("a run is refused before its first step if it could not save") {
  const Job job;
  job.run({.steps = 20, .save = job.saved});
  RunOptions again{.steps = 1, .save = job.saved};
  again.before_training = [] { FAIL("it has started to train"); };
  CHECK_THAT(job.refusal(again), mentions("--overwrite"));
  again.load = job.saved;
  again.load_options.tables = {"user"};
  CHECK_THAT(job.refusal(again), mentions("--overwrite"));
  CHECK(job.saved_step() == 20);
  job.run({.steps = 1, .save = job.saved, .overwrite = true});
  CHECK(job.saved_step() == 1);
}

TEST_CASE("a run whose folder is taken meanwhile saves beside it") {
  const Job job;
  RunOptions slower{.steps = 5, .save = job.saved};
  slower.before_training = [&] { job.run({.steps = 2, .save = job.saved}); };
  const std::string refusal = job.refusal(slower);
  CHECK(job.saved_step() == 2);
  const std::size_t start = refusal.find(job.saved.string() + "-step-5-");
  REQUIRE(start != std::string::npos);
  CHECK(job.weights({.steps = 1, .load = refusal.substr(start, refusal.find(" | ") - start)}) ==
        job.weights({.steps = 6}));
}

TEST_CASE("a stopped run saves, and goes on under its own seed as if it had never stopped") {
  const Job job(GENERATE(1, 2));
  const RunOptions whole{.steps = 200, .source = {.seed = 7}, .runtime = {.seed = 7}};
  RunOptions stopping = whole;
  stopping.save = job.saved;
  // One rank alone hears of it.
  std::atomic<bool> signalled = false;
  stopping.progress = [&](std::int64_t, std::optional<double>) { signalled = true; };
  stopping.stop_requested = [&] { return signalled.exchange(false); };
  const RunReport report = job.run(stopping);
  REQUIRE((report.stopped && report.saved));
  REQUIRE(job.saved_step() == report.last_step);
  REQUIRE(report.last_step < 200);
  const RunOptions rest{.steps = 200 - report.last_step, .load = job.saved};
  CHECK(job.weights(rest) == job.weights(whole));

  std::filesystem::remove(job.saved / runtime::read_manifest(job.saved).generation /
                          "drawn-ids.bin");
  CHECK(job.weights(rest) == job.weights(whole));
}

TEST_CASE("resuming does not draw the earlier steps again") {
  const Job job;
  job.run({.steps = 3, .save = job.saved});
  // A replay of these steps would never end.
  runtime::Manifest manifest = runtime::read_manifest(job.saved);
  manifest.step = std::int64_t{1} << 50;
  manifest.skipped_steps = manifest.step - 3;
  if (GENERATE(false, true)) manifest.metadata.clear();
  job.write("saved/manifest.json", runtime::manifest_text(manifest));
  const RunReport report = job.run({.steps = 2, .verify = true, .load = job.saved});
  CHECK(report.last_step == manifest.step + 2);
  CHECK(report.skipped_steps == manifest.skipped_steps);
  CHECK(report.deviation.value().within_rounding());
}

TEST_CASE("resuming does not parse the trace's earlier samples again") {
  const Job job;
  // Wide lines, so that most of them lie between the pieces that tell one file from another.
  std::string text = "user,item,note\n";
  for (int i = 0; i < 1600; ++i) text += fmt::format("{0},{0},{1:x<8000}\n", i % 1000, "");
  job.run({.steps = 190, .source = job.trace(text), .save = job.saved});
  const std::uint64_t whole = job.weights({.source = job.trace(text)});
  text[text.find("\n503,") + 1] = '?';
  REQUIRE_THAT(job.refusal({.source = job.trace(text)}), mentions("line 505"));
  CHECK(job.weights({.source = job.trace(text), .load = job.saved}) == whole);
  CHECK_THAT(job.refusal({.source = job.trace(text + "?,1,x\n"), .load = job.saved}),
             mentions("line 1602"));
}

TEST_CASE("saving every few steps changes no weight, and each checkpoint goes on exactly") {
  const Job job(GENERATE(1, 2));
  const driver::SourceOptions source =
      GENERATE(false, true) ? job.trace(samples(0, 200)) : driver::SourceOptions{};
  const std::uint64_t whole = job.weights({.steps = 25, .source = source});
  RunOptions saving{.steps = 25, .source = source, .save = job.saved, .save_every = 10};
  saving.progress = [&](std::int64_t steps, std::optional<double>) {
    if (steps <= 10) return;
    const std::string copy = job.path("step-" + std::to_string(job.saved_step()));
    std::filesystem::copy(job.saved, copy, std::filesystem::copy_options::recursive);
  };
  CHECK(job.weights(saving) == whole);
  CHECK(job.saved_step() == 25);
  CHECK(job.weights({.steps = 15, .source = source, .load = job.path("step-10")}) == whole);
  CHECK(job.weights({.steps = 5, .source = source, .load = job.path("step-20")}) == whole);
}

TEST_CASE("a bad line or a batch that is too large leaves the last good step saved") {
  const Job job(GENERATE(1, 2));
  std::string too_many = "\"[1";
  for (int i = 0; i < 100; ++i) too_many += ",1";
  const std::string bad = GENERATE_COPY(std::string("5,1000\n"), "5," + too_many + "]\"\n");
  const auto with_line = [&](const std::string& line) {
    return job.trace(samples(0, 163) + line + samples(164, 240));
  };
  CHECK_THAT(job.refusal({.source = with_line(bad), .save = job.saved}),
             mentions("step 20 is saved in") && mentions("--load"));
  REQUIRE(job.saved_step() == 20);
  const driver::SourceOptions mended = with_line("5,5\n");
  CHECK(job.weights({.source = mended, .load = job.saved}) == job.weights({.source = mended}));
}

TEST_CASE("a finished trace is trained again only on request, and a grown one goes on") {
  const Job job;
  job.run({.source = job.trace(samples(0, 80)), .save = job.saved});
  RunOptions again{.source = job.trace(samples(0, 80)), .load = job.saved};
  CHECK_THAT(job.refusal(again), mentions("all 80 samples") && mentions("--from-start"));
  again.from_start = true;
  const std::uint64_t twice = job.weights(again);
  CHECK(twice == job.weights({.source = job.trace(samples(0, 80) + samples(0, 80))}));
  const driver::SourceOptions grown = job.trace(samples(0, 120));
  CHECK(job.weights({.source = grown, .load = job.saved}) == job.weights({.source = grown}));
}

TEST_CASE("a run that saves makes up no ids, unless it is asked to") {
  const Job job;
  RunOptions options{.source = job.trace("user,item_id\n1,2\n"), .save = job.saved};
  CHECK_THAT(job.refusal(options), mentions("--column item=item_id"));
  CHECK_FALSE(std::filesystem::exists(job.saved));
  options.draw_missing = true;
  CHECK(job.run(options).steady.tables[0].lookups > 1);

  RunOptions no_trace{.steps = 1, .load = job.saved, .save = job.saved};
  CHECK_THAT(job.refusal(no_trace), mentions("was trained on a trace"));
  no_trace.draw_missing = true;
  CHECK(job.run(no_trace).last_step == 2);
}

TEST_CASE("traces of different lengths are refused before the first step") {
  const Job job;
  const auto column = [&](const std::string& feature, int lines) {
    std::string text;
    for (int i = 0; i < lines; ++i) text += "7\n";
    return driver::Trace{job.write(feature + ".txt", text), {{feature, ""}}};
  };
  const auto [users, items] = GENERATE(table<int, int>({{160, 16}, {16, 160}, {20, 19}}));
  CHECK_THAT(job.refusal({.steps = 1,
                          .source = {.traces = {column("user", users), column("item", items)}},
                          .save = job.saved}),
             mentions(fmt::format("user.txt has {} samples", users)) &&
                 mentions(fmt::format("item.txt has {} samples", items)));
  CHECK_FALSE(std::filesystem::exists(job.saved));
}

TEST_CASE("a loaded run is verified, under any plan and world size", "[no-gpu]") {
  const int seed = GENERATE(range(0, seeds(24)));
  INFO("seed " << seed);
  Job job;
  job.problem.spec = random_runtime_spec(300 + seed, 1 + seed % 3);
  Spec& spec = job.problem.spec;
  // Drawn ids may all fall on one shard.
  for (Table& table : spec.tables) table.max_pooling_factor = 64;
  if (seed % 2 == 0) {
    spec.tables[0].hashing.reset();
    spec.tables[0].pruning = {1 + spec.tables[0].num_embeddings / 4,
                              2,
                              1 + seed / 2 % 2,
                              0.5,
                              static_cast<EvictBy>(seed / 4 % 2),
                              true,
                              8};
  }
  job.problem.plan = random_plan(spec, seed);
  job.run({.steps = 5, .runtime = {.seed = 3}, .save = job.saved});

  spec.topology.world_size = spec.topology.local_world_size = 1 + seed % 4;
  job.problem.plan = random_plan(spec, seed + 1);
  RunOptions options{.steps = 4, .verify = true, .load = job.saved, .save = job.saved};
  options.overwrite = true;
  options.load_options.weights_only = seed % 5 == 3;
  if (seed % 5 == 4) options.load_options.tables = {qualified_name(spec.tables[0])};
  const driver::Deviation deviation = job.run(options).deviation.value();
  INFO(deviation.where);
  CHECK(deviation.values > 0);
  CHECK(deviation.within_rounding());
  CHECK(std::distance(std::filesystem::directory_iterator(job.saved), {}) == 2);
}

TEST_CASE("pruning sees every phase of data that has a period") {
  const int period = GENERATE(2, 5);
  Spec spec = spec_of({small_table("u", 100'000, 1, 1)}, 20, OptimizerType::kSgd);
  spec.tables[0].pruning = {.physical_rows = 10'000, .interval = 500};
  Job job;
  job.problem = on_one_rank(spec, ComputeKernel::kFused);
  std::string text = "u\n";
  for (int i = 0; i < 20 * 600; ++i) text += std::to_string(i / 20 % period * 20 + i % 20) + '\n';
  const RunReport report = job.run({.warmup = 500, .source = job.trace(text)});
  CHECK(report.whole.tables[0].shared_lookups > 0);
  CHECK(report.steady.tables[0].shared_lookups == 0);
}
