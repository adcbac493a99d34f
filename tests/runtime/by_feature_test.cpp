// Batches in arrays of each feature's own, and those that go ahead of the queue.

#include "emulator/emulator.hpp"
#include "rowstow/spec/io.hpp"
#include "support/catch.hpp"
#include "support/training.hpp"

using namespace rowstow;
using namespace rowstow::testing;

namespace {

Batch by_feature(const std::vector<FeatureIds>& features) { return {.features = features}; }

Case two_tables(OptimizerType optimizer, int ranks = 1) {
  const Spec spec =
      spec_of({small_table("a", 50, 4), small_table("b", 50, 4)}, 2, optimizer, ranks);
  return on_one_rank(spec, ComputeKernel::kFusedUvmCaching);
}

}  // namespace

TEST_CASE("batches by feature, prefetched or prepended, give the bits of joint batches",
          "[sanitize]") {
  const int seed = GENERATE(range(200, 200 + seeds(72)));
  const Case problem = random_case(seed, seed % 2 == 0 ? 1 : 1 + seed % 5);
  Script script = random_script(problem.spec, 12, seed);
  INFO("seed " << seed << "\n" << to_json(problem.spec) << to_json(problem.plan));
  Setup setup{.seed = static_cast<std::uint64_t>(seed), .prefetch_after_forward = seed % 3 == 0};
  setup.options.microbatches = 1 + seed % 2;
  const Outcome joint = train(problem, script, setup);

  const bool hashes = std::ranges::any_of(
      problem.spec.tables, [](const Table& table) { return table.hashing.has_value(); });
  std::int64_t prepended = 0;
  for (std::size_t i = 0; i < script.size(); ++i) {
    // A prepended batch admits its keys even if it is never looked up.
    if (hashes && script[i].action == Action::kSkipBeforeForward) continue;
    prepended += script[i].prepended = (i * i + seed) % 5 < 2;
  }
  setup.by_feature = true;
  for (const Machine machine : machines()) {
    setup.machine = machine;
    const Outcome outcome = train(problem, script, setup);
    REQUIRE(outcome.mismatch() == kNoMismatch);
    CHECK(outcome.weights() == joint.weights());
    CHECK(outcome.totals().lookups == joint.totals().lookups);
    CHECK(outcome.ranks[0].counters.prepended_batches == prepended);
  }
}

TEST_CASE("a prepended batch sees, and keeps, rows that a full cache fills late") {
  const int seed = GENERATE(range(0, seeds(12)));
  Spec spec = spec_of({small_table("t", 160, 4)}, 24, OptimizerType::kAdagrad);
  spec.training.prefetch_depth = 1 + seed % 3;
  const Case problem = on_one_rank(spec, ComputeKernel::kFusedUvmCaching, 0.2);
  Script script = plain_script(spec, 30, seed);
  for (std::size_t i = seed % 3; i < script.size(); i += 3) script[i].prepended = true;
  const Outcome outcome = train(problem, script, {gpu_machine(), static_cast<std::uint64_t>(seed)});
  CHECK(outcome.mismatch() == kNoMismatch);
  CHECK(outcome.totals().overflows > 0);
}

TEST_CASE("prepended batches fill the caches as others do, if none is in flight") {
  const int seed = GENERATE(range(0, seeds(8)));
  Spec spec = spec_of({small_table("t", 400, 4)}, 24, OptimizerType::kAdagrad);
  spec.training.pipeline = Pipeline::kNone;
  const Case problem = on_one_rank(spec, ComputeKernel::kFusedUvmCaching, 0.2);
  Script script = plain_script(spec, 20, seed);
  const Outcome prefetched = train(problem, script, {});
  for (std::size_t i = seed; i < script.size(); ++i) script[i].prepended = true;
  const Outcome outcome = train(problem, script, {gpu_machine(), static_cast<std::uint64_t>(seed)});
  CHECK(outcome.weights() == prefetched.weights());
  CHECK(outcome.totals() == prefetched.totals());
}

TEST_CASE("each table may be given its own learning rate") {
  Trainer trainer(
      two_tables(OptimizerType::kSgd), GENERATE(from_range(machines())),
      {.tables = {{"a", {Initializer::constant(0)}}, {"b", {Initializer::constant(0)}}}});
  const HostBatch batch{{1, 1}, {0, 1, 2}, {}, {1, 1}};
  const std::vector<double> rates{0.25, 2};
  trainer.step(batch, {.learning_rate_factor = 2, .table_learning_rates = rates});
  CHECK(trainer.row("a", 1)[0] == -0.5F);
  CHECK(trainer.row("b", 1)[0] == -4);
  CHECK_THROWS_WITH(trainer.step(batch, {.table_learning_rates = std::span(rates).first(1)}),
                    mentions("one entry for each of the 2 tables"));
}

TEST_CASE("prepend takes batches far larger than the spec expected, however skewed") {
  const int seed = GENERATE(range(300, 300 + seeds(24)));
  Case problem = random_case(seed, 1 + seed % 4);
  Setup setup{.machine = machines()[seed % 2], .planned_for = problem.spec};
  setup.planned_for->training.batch_size = 1;
  for (Table& table : setup.planned_for->tables) table.max_pooling_factor.reset();
  problem.spec.training.batch_size = 120;
  for (Table& table : problem.spec.tables) table.max_pooling_factor = 8;
  Script script = plain_script(problem.spec, 3, seed);
  for (Step& step : script) step.prepended = true;
  for (HostBatch& batch : script[1].batches) std::ranges::fill(batch.ids, 0);
  INFO("seed " << seed);

  const Outcome outcome = train(problem, script, setup);
  CHECK(outcome.mismatch() == kNoMismatch);
  CHECK(outcome.ranks[0].counters.side_bytes > 0);
}

TEST_CASE("the side lane's memory is given back once batches have long fitted") {
  Trainer trainer(two_tables(OptimizerType::kSgd), Machine::kCpu);
  const std::vector<std::int64_t> many(500, 3);
  trainer->prepend(by_feature({{many}, {many}}));
  trainer->skip();
  CHECK(trainer->counters().side_bytes > 0);
  for (int step = 0; step < 600; ++step) trainer.step({{1, 2}, {0, 1, 1, 1, 2}, {}, {2, 2}});
  CHECK(trainer->counters().side_bytes == 0);
}

TEST_CASE("a batch that does not fit on one rank, or is withheld, is refused on all") {
  const bool withheld = GENERATE(false, true);
  const int ranks = GENERATE(1, 3);
  const Case problem = two_tables(OptimizerType::kSgd, ranks);
  std::vector<int> too_large(ranks, -1);
  run_ranks(ranks, [&](const std::shared_ptr<Collectives>& group) {
    Trainer trainer(problem, Machine::kCpu, {.collectives = group});
    const bool last = group->rank() == ranks - 1;
    const std::vector<std::int64_t> ids(last ? 3 : 2, 1);
    const std::vector<FeatureIds> features{{ids}, {ids}};
    trainer->prefetch({.features = features, .withheld = last && withheld});
    try {
      trainer.forward();
    } catch (const BatchError& error) {
      too_large[group->rank()] = error.too_large();
    }
  });
  CHECK(too_large == std::vector<int>(ranks, !withheld));
}

TEST_CASE("faults in a batch by feature count from the feature's start") {
  using Ints = std::vector<std::int64_t>;
  const auto [ids, offsets, message] = GENERATE(table<Ints, Ints, std::string>(
      {{{4, 50}, {0, 1, 2}, "ids[1] is 50, but table b (feature b)"},
       {{4, 5}, {0, 3, 2}, "offsets[2] is 2, less than the one before it, in feature b"},
       {{4, 5}, {1, 1, 2}, "the offsets of feature b do not span its ids"},
       {{4, 5}, {0, 1, 1}, "the offsets of feature b do not span its ids"}}));
  Trainer trainer(two_tables(OptimizerType::kSgd), Machine::kCpu);
  const Ints good{1, 2};
  const std::vector<FeatureIds> features{{good}, {ids, offsets}};
  CHECK_THROWS_WITH(trainer->prepend(by_feature(features)), mentions(message));
  CHECK(trainer->in_flight() == 0);
  trainer->prefetch(by_feature(features));
  CHECK_THROWS_WITH(trainer.forward(), mentions(message));
}

TEST_CASE("Adam leaves a row alone that only features without a gradient used") {
  const int ranks = GENERATE(1, 2);
  const Case problem = two_tables(OptimizerType::kAdam, ranks);
  std::vector<std::vector<float>> before, after;
  run_ranks(ranks, [&](const std::shared_ptr<Collectives>& group) {
    Trainer trainer(problem, Machine::kCpu, {.collectives = group});
    const std::vector<std::int64_t> ids{7};
    std::vector<float> ones(4, 1);
    for (std::vector<std::vector<float>>* rows : {&before, &after}) {
      // In the second step only the last rank has a gradient, and only for `a`.
      const bool first = rows == &before;
      const FeatureRows given{ones.data(), 16};
      const std::vector<FeatureRows> gradients{
          first || group->rank() == ranks - 1 ? given : FeatureRows{},
          first ? given : FeatureRows{}};
      trainer->prefetch(by_feature({{ids}, {ids}}));
      trainer->forward_features({});
      trainer->backward_features(gradients);
      if (group->rank() == 0) *rows = {trainer.row("a", 7), trainer.row("b", 7)};
    }
  });
  CHECK(after[0] != before[0]);
  CHECK(after[1] == before[1]);
}

TEST_CASE("a model whose output has no bytes needs no memory for it") {
  Table table{.name = "t", .num_embeddings = 4, .embedding_dim = 4, .pooling = Pooling::kNone};
  table.pooling_factor = 0;
  Trainer trainer(on_one_rank(spec_of({table}, 1, OptimizerType::kSgd), ComputeKernel::kFused),
                  GENERATE(from_range(machines())));
  REQUIRE(trainer->layout().output_bytes == 0);
  trainer.prefetch(batch_of({{}}));
  trainer->forward(nullptr);
  trainer->backward(nullptr);
  CHECK(trainer->step() == 1);
}
