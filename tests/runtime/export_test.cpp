#include <cstring>
#include <fstream>
#include <numeric>

#include "rowstow/runtime/internal/export_format.hpp"
#include "support/catch.hpp"
#include "support/file_calls.hpp"
#include "support/files.hpp"
#include "support/ranks.hpp"

using namespace rowstow;
using namespace rowstow::testing;
using enum ComputeKernel;
using enum OptimizerType;
namespace fs = std::filesystem;

namespace {

using Ids = std::vector<std::int64_t>;

/// Each tensor's type, shape and bytes.
std::map<std::string, std::string> contents_of(const fs::path& path) {
  const runtime::SafetensorsFile file(path);
  std::map<std::string, std::string> contents;
  for (const auto& [name, tensor] : file.tensors()) {
    std::string bytes(tensor.rows() * tensor.row_bytes, '\0');
    file.read(tensor, 0, tensor.rows(), bytes.data());
    contents[name] = tensor.described() + bytes;
  }
  return contents;
}

bool same_tensors(const fs::path& one, const fs::path& other) {
  return contents_of(one) == contents_of(other);
}

Ids list_of(const fs::path& path, const std::string& name) {
  const runtime::SafetensorsFile file(path);
  runtime::TensorRows listed(file, file.tensors().at(name));
  Ids values(file.tensors().at(name).rows());
  for (std::int64_t i = 0; i < std::ssize(values); ++i) values[i] = listed.integer(i);
  return values;
}

/// Whether a server finds, for each id or key, the weights that this rank holds of it.
bool serves_as(Runtime& runtime, const Table& table, const fs::path& path) {
  const std::string name = qualified_name(table);
  Ids ids = table.hashing ? list_of(path, name + ".keys") : Ids(table.num_embeddings);
  Ids rows(ids.size());
  std::iota(rows.begin(), rows.end(), 0);
  if (!table.hashing) ids = rows;
  if (table.pruning) rows = list_of(path, name + ".map");
  if (table.hashing && !std::ranges::includes(ids, runtime.keys(name))) return false;

  const runtime::SafetensorsFile file(path);
  const runtime::TensorEntry& tensor = file.tensors().at(name);
  runtime::TensorRows stored(file, tensor);
  const std::int64_t columns = table.embedding_dim;
  std::vector<float> served(ids.size() * columns);
  for (std::size_t i = 0; i < ids.size(); ++i) {
    row_decoder(tensor)(stored[rows[i]], columns, 0,
                        std::span(served).subspan(i * columns, columns));
  }
  std::vector<float> held = served;
  runtime.read_rows(name, ids, held);
  return held == served;
}

Case cached_table(std::int64_t rows = 200) {
  Case problem = on_one_rank(spec_of({small_table("t", rows, 6)}, 4, kAdam), kFusedUvmCaching);
  problem.plan.tables[0].row_order = RowOrder::kScrambled;
  return problem;
}

std::size_t entries_in(const fs::path& folder) {
  return std::distance(fs::directory_iterator(folder), fs::directory_iterator());
}

}  // namespace

TEST_CASE("a full export and its deltas are a later full export, under any plan") {
  const int seed = GENERATE(range(0, seeds(32)));
  const Machine machine = seed % 3 == 2 ? gpu_machine() : Machine::kCpu;
  const int ranks = seed % 16 == 4 ? 8 : 1 + seed % 4;
  INFO("seed " << seed << " on " << name_of(machine));
  const Case problem = random_case(700 + seed, ranks);
  Script script = random_script(problem.spec, 10, seed);
  for (std::size_t i = 0; seed % 2 == 0 && i < script.size(); ++i) script[i].prepended = i % 3 != 2;
  const ScratchFolder folder;
  const auto file = [&](const char* kind, std::size_t number) {
    return folder.path(kind + std::to_string(number));
  };
  const ExportOptions options{seed % 4 == 1 ? std::optional(ExportType::kInt8) : std::nullopt};
  // Between steps, and while a batch waits for its gradient.
  const std::vector<std::size_t> moments{static_cast<std::size_t>(seed % 3), 5, 12,
                                         2 * script.size() - 1};
  std::atomic<int> mismatches = 0;
  Setup setup{.machine = machine, .seed = static_cast<std::uint64_t>(seed)};
  setup.by_feature = seed % 2 == 0;
  setup.prefetch_after_forward = seed % 5 < 2;
  setup.save = folder.path("saved");
  setup.at_moment = [&](Runtime& runtime, std::size_t moment) {
    if (moment == moments[0]) runtime.export_weights(folder.path("base"), options);
    if (moment == moments[0] || std::ranges::count(moments, moment) == 0) return;
    runtime.export_weights(file("full", moment), {options.data_type, /*deltas=*/false});
    runtime.export_delta(file("delta", moment));
    if (moment != moments.back() || options.data_type) return;
    for (const Table& table : problem.spec.tables) {
      mismatches += !serves_as(runtime, table, file("full", moment));
    }
  };
  CHECK(train(problem, script, setup).mismatch() == kNoMismatch);
  CHECK(mismatches == 0);

  std::vector<fs::path> deltas;
  for (const std::size_t moment : std::span(moments).subspan(1)) {
    deltas.emplace_back(file("delta", moment));
    apply_deltas(folder.path("base"), deltas, folder.path("applied"));
    CHECK(same_tensors(folder.path("applied"), file("full", moment)));
  }

  const std::string last = file("full", moments.back());
  export_checkpoint(setup.save, folder.path("offline"),
                    {.data_type = options.data_type, .buffer_bytes = 1 + 100 * seed});
  CHECK((read_text(folder.path("offline")) == read_text(last)));
  if (options.data_type) return;

  Case other{problem.spec};
  other.spec.topology.world_size = other.spec.topology.local_world_size = 1 + seed % 3;
  other.plan = random_plan(other.spec, seed);
  CHECK(errors_of(other.spec.topology.world_size, [&](const Group& group) {
          Trainer loaded(other, make_device(machine, group->rank()),
                         {.collectives = group, .seed = 5});
          loaded->load(last);
          loaded->export_weights(folder.path("again"));
        }) == std::vector<std::string>(other.spec.topology.world_size));
  CHECK(same_tensors(folder.path("again"), last));
}

TEST_CASE("a delta has the rows that changed, and no others") {
  const Machine machine = GENERATE(from_range(machines()));
  const ScratchFolder folder;
  const std::string delta = folder.path("delta");
  Trainer trainer(cached_table(), machine);
  trainer.step(batch_of({{1, 2}}));
  CHECK_THROWS_WITH(trainer->export_delta(delta), mentions("no earlier export"));
  trainer->export_weights(folder.path("base"));
  CHECK_THROWS_WITH(trainer->export_delta(folder.path("base")), mentions("replace a full export"));

  trainer.step(batch_of({{190, 7}, {7, 2}}));
  trainer.prefetch(batch_of({{50}}));
  trainer.forward();
  trainer->skip();
  trainer.prefetch(batch_of({{60}}));
  trainer->write_rows("t", Ids{33}, std::vector<float>(6, 1));
  CHECK(trainer->export_delta(delta).rows == 4);
  CHECK(list_of(delta, "t.changed") == Ids{2, 7, 33, 190});
  CHECK(trainer->export_delta(delta).rows == 0);
  trainer.forward();
  trainer.backward();
  trainer->export_delta(delta);
  CHECK(list_of(delta, "t.changed") == Ids{60});
}

TEST_CASE("a delta follows loads, new keys, and a write to one rank's columns") {
  Table pruned = small_table("p", 500, 4), hashed = small_table("h", 64, 4);
  pruned.pruning = {.physical_rows = 40, .interval = 2, .sample_interval = 1, .bucket_rows = 8};
  hashed.hashing = {.bucket_rows = 32};
  Case problem{spec_of({small_table("t", 120, 8), pruned, hashed}, 10, kSgd, 2)};
  for (const Table& table : problem.spec.tables) {
    problem.plan.tables.push_back(grid_of(table, 2, {0, 1}));
  }
  const ScratchFolder folder;
  train(problem, plain_script(problem.spec, 6), {.save = folder.path("saved")});
  export_checkpoint(folder.path("saved"), folder.path("file"));

  const int way = GENERATE(0, 1, 2);
  CHECK(errors_of(2, [&](const Group& group) {
          Trainer trainer(problem, make_device(Machine::kCpu), {.collectives = group});
          trainer->set_keys("h", Ids{-5, 3, 1'000'003});
          trainer->export_weights(folder.path("base"));
          if (way < 2) trainer->load(folder.path(way == 0 ? "saved" : "file"));
          if (way == 2) trainer->set_keys("h", Ids{3, 4});
          if (group->rank() == 1) trainer->write_rows("t", Ids{9}, std::vector<float>(8, 1));
          trainer->export_delta(folder.path("delta"));
          trainer->export_weights(folder.path("full"));
        }) == std::vector<std::string>(2));
  apply_deltas(folder.path("base"), {folder.path("delta")}, folder.path("applied"));
  // Nothing changed after the delta, so the full export has its id too.
  CHECK((read_text(folder.path("applied")) == read_text(folder.path("full"))));
  CHECK(list_of(folder.path("delta"), "p.remapped").empty() == (way == 2));
  if (way == 2) CHECK(list_of(folder.path("delta"), "h.evicted") == Ids{-5, 1'000'003});
}

TEST_CASE("a row that is renewed without an update is in the delta") {
  Table table = small_table("t", 32, 4, 32);
  table.hashing = {.bucket_rows = 32};
  const ScratchFolder folder;
  Trainer trainer(on_one_rank(spec_of({table}, 1, kSgd), kFused), GENERATE(from_range(machines())));
  Ids first(32), second(32);
  std::iota(first.begin(), first.end(), 0);
  std::iota(second.begin(), second.end(), 100);
  trainer.step(batch_of({first}));
  trainer->export_weights(folder.path("base"));
  for (const Ids& keys : {second, first}) {
    trainer.prefetch(batch_of({keys}));
    trainer.forward();
    trainer->skip();
  }
  trainer->export_delta(folder.path("delta"));
  CHECK(list_of(folder.path("delta"), "t.changed") == first);
  CHECK(list_of(folder.path("delta"), "t.evicted").empty());
}

TEST_CASE("a key that a written ledger brings is in the delta") {
  Table table = small_table("t", 40, 4, 32);
  table.hashing = {.bucket_rows = 32};
  const Case problem = on_one_rank(spec_of({table}, 1, kSgd), kFused);
  const ScratchFolder folder;
  Trainer trainer(problem, GENERATE(from_range(machines())));
  const Extent size = extent_of(problem.spec, table, TablePart::kLedger);
  std::vector<std::uint32_t> ledger(size.rows * size.columns);
  trainer->set_keys("t", Ids{-7, 2, 5});
  trainer->read_part("t", TablePart::kLedger, 0, ledger);
  trainer->set_keys("t", Ids{9});
  trainer->export_weights(folder.path("base"));

  trainer->write_part("t", TablePart::kLedger, 0, ledger);
  trainer->export_delta(folder.path("delta"));
  CHECK(list_of(folder.path("delta"), "t.changed") == Ids{-7, 2, 5});
  CHECK(list_of(folder.path("delta"), "t.evicted") == Ids{9});
}

TEST_CASE("a pruned id that wins a row brings that row and two entries of the map") {
  Table table = small_table("t", 20, 4);
  table.pruning = {.physical_rows = 4, .interval = 1, .sample_interval = 1, .bucket_rows = 4};
  const ScratchFolder folder;
  const std::string delta = folder.path("delta");
  Trainer trainer(on_one_rank(spec_of({table}, 1, kSgd), kFused), GENERATE(from_range(machines())));
  trainer->export_weights(folder.path("base"));
  constexpr std::int64_t kSharedRow = 3;
  const Ids before = list_of(folder.path("base"), "t.map");
  const std::int64_t winner = std::ranges::find(before, kSharedRow) - before.begin();
  trainer.step(batch_of({{winner}}));
  trainer->export_delta(delta);
  const std::int64_t row = trainer->rows_of("t", Ids{winner})[0];
  const std::int64_t loser = std::ranges::find(before, row) - before.begin();
  CHECK(list_of(delta, "t.changed") == Ids{row, kSharedRow});
  CHECK(list_of(delta, "t.remapped") == Ids{std::min(winner, loser), std::max(winner, loser)});
  CHECK(list_of(delta, "t.map") == (winner < loser ? Ids{row, kSharedRow} : Ids{kSharedRow, row}));
}

TEST_CASE("deltas are applied only in their order, and to their base") {
  const ScratchFolder folder;
  const fs::path base = folder.path("base"), one = folder.path("1"), two = folder.path("2"),
                 out = folder.path("out");
  Trainer trainer(cached_table(), Machine::kCpu);
  trainer->export_weights(base);
  for (const fs::path& delta : {one, two}) {
    trainer.step(batch_of({{1}}));
    trainer->export_delta(delta);
  }
  Trainer(cached_table(), Machine::kCpu, {.seed = 1})->export_weights(folder.path("other"));
  CHECK_THROWS_WITH(apply_deltas(base, {two}, out), mentions("2: this delta, of step 2, follows"));
  CHECK_THROWS_WITH(apply_deltas(base, {one, one}, out), mentions("follows the export"));
  CHECK_THROWS_WITH(apply_deltas(folder.path("other"), {one}, out), mentions("follows the export"));
  CHECK_THROWS_WITH(apply_deltas(one, {two}, out), mentions("is a delta"));
  CHECK_THROWS_WITH(apply_deltas(base, {base}, out), mentions("is a full export"));
  CHECK_THROWS_WITH(apply_deltas(base, {one}, one), mentions("would replace an input"));
  CHECK_THROWS_WITH(trainer->load(one), mentions("is a delta"));
  CHECK_FALSE(fs::exists(out));

  apply_deltas(base, {one}, out);
  CHECK(apply_deltas(out, {two}, folder.path("both")).step == 2);
  trainer.step(batch_of({{1}}));
  CHECK(trainer->export_weights(out).id != read_export_info(two).id);
}

TEST_CASE("only a runtime that keeps deltas pays for them, and with no wait in a step") {
  const auto spy = std::make_shared<SpyDevice>(make_device(gpu_machine()));
  const Case problem = cached_table();
  const ScratchFolder folder;
  Trainer trainer(problem, spy);
  const auto launches_of_a_step = [&] {
    const int before = spy->launches;
    spy->start_step();
    spy->waits_for_this_step = 0;
    trainer.step(batch_of({{1, 2}}));
    CHECK(spy->waits_for_this_step == 0);
    return spy->launches - before;
  };
  const int launches = launches_of_a_step(), allocations = spy->allocations;
  trainer->export_weights(folder.path("file"), {.deltas = false});
  CHECK(launches_of_a_step() == launches);
  CHECK(spy->allocations == allocations);
  trainer->export_weights(folder.path("file"));
  CHECK(launches_of_a_step() == launches + 1);
  trainer->export_delta(folder.path("delta"));
  CHECK(spy->allocations == allocations + 1);
}

TEST_CASE("an export that fails leaves its file, and its changes for the next delta") {
  const ScratchFolder folder;
  const std::string delta = folder.write("delta", "old");
  Trainer trainer(cached_table(), Machine::kCpu);
  trainer->export_weights(folder.path("base"), {ExportType::kFp16});
  trainer.step(batch_of({{4}}));
  trainer->write_rows("t", Ids{9}, std::vector<float>(6, 1e5F));
  CHECK_THROWS_WITH(trainer->export_delta(delta),
                    mentions("row 9 of table t is 100000, too large for fp16"));
  trainer->write_rows("t", Ids{9}, std::vector<float>(6, 1));
  // The spool, two tensors, the header and the file's sync.
  for (int calls = 0; calls < 5; ++calls) {
    file_calls.fail_after = calls;
    CHECK_THROWS_AS(trainer->export_delta(delta), EnvironmentError);
    file_calls.fail_after = -1;
    CHECK(read_text(delta) == "old");
    CHECK(entries_in(folder.path()) == 2);
  }
  trainer->export_delta(delta);
  CHECK(list_of(delta, "t.changed") == Ids{4, 9});

  trainer->write_rows("t", Ids{3}, std::vector<float>{3e38F, -3e38F, 0, 0, 0, 0});
  CHECK_THROWS_WITH(trainer->export_weights(delta, {ExportType::kInt8}),
                    mentions("too large for int8"));
}

TEST_CASE("an export never touches a checkpoint, and refuses a damaged one") {
  const ScratchFolder folder;
  const fs::path saved = folder.path("saved"), out = folder.write("out", "old");
  Trainer trainer(cached_table(), Machine::kCpu);
  trainer->save(saved);
  const fs::path shard = runtime::generations_in(saved)[0] / runtime::shard_file_name(0, 0, 0);
  fs::create_symlink(shard, folder.path("link"));
  for (const fs::path& file : {saved / "manifest.json", shard, fs::path(folder.path("link"))}) {
    CHECK_THROWS_WITH(export_checkpoint(saved, file), mentions("part of a checkpoint"));
    CHECK_THROWS_WITH(trainer->export_weights(file), mentions("part of a checkpoint"));
  }
  CHECK_THROWS_WITH(export_checkpoint(saved, saved), mentions("must be a regular file"));
  CHECK_THROWS_WITH(export_checkpoint(saved, out, {.tables = {"u"}}),
                    mentions("table u is not in"));
  CHECK_THROWS_AS(export_checkpoint(saved, out, {.progress = [](double done) { return done < 1; }}),
                  Cancelled);
  trainer->load(saved);

  std::fstream(shard, std::ios::in | std::ios::out).seekp(-1, std::ios::end) << '\x55';
  CHECK_THROWS_WITH(export_checkpoint(saved, out), mentions(shard.string() + ": the checksum"));
  CHECK(read_text(out) == "old");
  CHECK(entries_in(folder.path()) == 3);
}
