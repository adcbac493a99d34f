#include <hwy/targets.h>

#include <cmath>
#include <numeric>

#include "rowstow/spec/row_order.hpp"
#include "support/catch.hpp"
#include "support/training.hpp"

using namespace rowstow;
using namespace rowstow::testing;
using enum ComputeKernel;
using enum OptimizerType;
using Floats = std::vector<float>;

namespace {

RuntimeOptions starting_at(Initializer first) { return {.tables = {{"t", {first}}}}; }

Case one_table(std::int64_t rows, std::int64_t columns, std::int64_t batch, OptimizerType optimizer,
               ComputeKernel kernel = kFusedUvmCaching) {
  return on_one_rank(spec_of({small_table("t", rows, columns)}, batch, optimizer), kernel);
}

}  // namespace

TEST_CASE("weights are bit-identical across devices, kernels, caches, depths and lookaheads") {
  const int seed = GENERATE(range(0, seeds(8)));
  Spec spec = random_runtime_spec(100 + seed, 1);
  spec.tables.push_back(small_table("large", 900, 12, 6));
  spec.training.batch_size = 16;
  spec.training.optimizer = {static_cast<OptimizerType>(seed % 4), 0.05};
  spec.training.pipeline = Pipeline::kNone;
  spec.training.prefetch_depth = 1;
  spec.training.lookahead.reset();
  const Script script = random_script(spec, 14, seed);
  const Outcome plain = train(on_one_rank(spec, kFused), script, {});
  REQUIRE(plain.mismatch() == kNoMismatch);

  std::uint64_t schedule = 0;
  const auto check = [&](ComputeKernel kernel, double load_factor) {
    for (const Machine machine : machines()) {
      INFO("seed " << seed << ", " << name_of(machine) << ", " << name_of(kernel) << " at "
                   << load_factor << ", depth " << pipeline_shape(spec).depth);
      const Outcome outcome =
          train(on_one_rank(spec, kernel, load_factor), script, {machine, ++schedule});
      CHECK(outcome.weights() == plain.weights());
      CHECK(outcome.outputs() == plain.outputs());
    }
  };
  check(kFusedUvmCaching, 0.05);
  spec.training.pipeline = Pipeline::kPrefetch;
  check(kFused, 0);
  check(kFusedUvm, 0);
  for (const int depth : {1, 2, 4}) {
    for (const int further : {0, 4}) {
      spec.training.prefetch_depth = depth;
      spec.training.lookahead = depth + further;
      for (const double load_factor : {0.001, 0.15, 0.9}) check(kFusedUvmCaching, load_factor);
    }
  }
}

TEST_CASE("every width trains, with the same bits on each device and instruction set") {
  const std::int64_t width = GENERATE(1, 2, 5, 31, 64, 127, 129, 515, 1028, 4096);
  std::vector<Table> tables;
  for (const DataType type : all_values<DataType>()) {
    for (const OptimizerType optimizer : {kSgd, kAdagrad, kRowwiseAdagrad, kAdam}) {
      Table& table = tables.emplace_back(small_table(std::to_string(tables.size()), 5, width));
      table.data_type = type;
      table.optimizer = {optimizer, 0.05};
      table.pooling = static_cast<Pooling>(tables.size() % 3);
    }
  }
  const Case problem = on_one_rank(spec_of(tables, 2, kSgd), kFusedUvmCaching);
  const Script script = plain_script(problem.spec, 3);
  const Outcome gpu = train(problem, script, {gpu_machine()});
  CHECK(gpu.mismatch() == kNoMismatch);
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    const Outcome cpu = train(problem, script, {});
    hwy::SetSupportedTargetsForTest(0);
    INFO("width " << width << " on " << hwy::TargetName(target));
    CHECK(cpu.weights() == gpu.weights());
    CHECK(cpu.outputs() == gpu.outputs());
  }
}

TEST_CASE("the number of threads changes no bit and no miss") {
  Spec spec = spec_of({small_table("a", 30000, 8, 12), small_table("b", 50, 20, 12)}, 6000,
                      kRowwiseAdagrad);
  const Case problem = on_one_rank(spec, kFusedUvmCaching, 0.4);
  const Script script = plain_script(spec, 3);
  const Outcome one = train(problem, script, {});
  const Outcome three = train(problem, script, {.threads = 3});
  CHECK(one.mismatch() == kNoMismatch);
  CHECK(three.weights() == one.weights());
  CHECK(three.outputs() == one.outputs());
  CHECK(three.totals() == one.totals());
}

TEST_CASE("the CPU's paths for large batches and plain SGD give the bits of the general ones") {
  const int threads = GENERATE(1, 2);
  const bool spoiled = threads == 2;
  Spec spec = spec_of({small_table("a", 5000, 16, 12), small_table("b", 9, 32, 12),
                       small_table("c", 3000, 128, 12), small_table("d", 17'000'000, 1, 12)},
                      400, kSgd);
  Case problem = on_one_rank(spec, kFused);
  problem.plan.tables[0] = on_one_rank(spec, kFusedUvmCaching).plan.tables[0];
  Script script = plain_script(spec, 2);
  if (spoiled) script[1].batches[0].ids[7] = -1;
  script[1].options.loss_scale = 3;
  Setup setup{.threads = threads, .options = {.bad_ids = BadIds::kSkip}};
  const Outcome fast = train(problem, script, setup);
  CHECK(fast.mismatch() == kNoMismatch);
  // A limit that is never reached rules out the fast update.
  for (Step& step : script) step.options.max_gradient = 1e30;
  CHECK(train(problem, script, setup).weights() == fast.weights());
}

TEST_CASE("a step gives the values that the formulas give by hand") {
  const Machine machine = GENERATE(from_range(machines()));
  // Row 1 is used twice, so its gradient is 2; the rate is 0.05.
  const auto [optimizer, after_two_steps] =
      GENERATE(table<OptimizerType, double>({{kSgd, 0.8},
                                             {kAdagrad, 0.95 - 0.05 / std::sqrt(2)},
                                             {kRowwiseAdagrad, 0.95 - 0.05 / std::sqrt(2)},
                                             {kAdam, 0.9},
                                             {kNone, 1}}));
  Trainer trainer(one_table(100, 3, 3, optimizer), machine, starting_at(Initializer::constant(1)));
  const HostBatch batch = batch_of({{1, 2}, {}, {1}});
  trainer.step(batch);
  const driver::HostMatrix output = trainer.output();
  CHECK(Floats{output.get(0, 0, 0), output.get(0, 1, 1), output.get(0, 2, 2)} == Floats{2, 0, 1});
  trainer.step(batch);
  CHECK(trainer.row("t", 1)[2] == Approx(after_two_steps));
  CHECK(trainer.row("t", 0) == Floats{1, 1, 1});
  CHECK(trainer->step() == 2);
}

TEST_CASE("a step takes a rate, a loss scale and a limit, and a frozen table keeps its rows") {
  const Machine machine = GENERATE(from_range(machines()));
  Trainer trainer(one_table(100, 1, 1, kSgd), machine, starting_at(Initializer::constant(8)));
  const HostBatch batch = batch_of({{7, 7, 7, 7}});
  trainer.step(batch, {.learning_rate = 0.5, .learning_rate_factor = 0.5});
  CHECK(trainer.row("t", 7) == Floats{7});
  trainer.step(batch, {.learning_rate = 1, .loss_scale = 8});
  CHECK(trainer.row("t", 7) == Floats{6.5});
  trainer.step(batch, {.learning_rate = 1, .loss_scale = 2, .max_gradient = 1.5});
  CHECK(trainer.row("t", 7) == Floats{5});
  trainer->set_frozen("t", true);
  trainer.step(batch);
  CHECK(trainer.row("t", 7) == Floats{5});
  trainer->set_frozen("t", false);
  trainer.step(batch, {.learning_rate = 1});
  CHECK(trainer.row("t", 7) == Floats{1});
}

TEST_CASE("a short last batch gives zeros for the samples that it lacks") {
  const Machine machine = GENERATE(from_range(machines()));
  Trainer trainer(one_table(100, 2, 3, kSgd), machine, starting_at(Initializer::constant(1)));
  trainer.step(batch_of({{1}, {2}, {3}}));
  const HostBatch two = batch_of({{4}, {5, 6}});
  trainer->prefetch({.ids = two.ids, .offsets = two.offsets, .samples = 2});
  trainer.forward();
  CHECK(trainer.output().get(0, 1, 0) == 2);
  CHECK(trainer.output().get(0, 2, 0) == 0);
}

TEST_CASE("stochastic rounding keeps updates that are far below the last place") {
  const auto [type, update] =
      GENERATE(table<DataType, double>({{DataType::kFp16, 0x1p-15}, {DataType::kBf16, 0x1p-12}}));
  Case problem = one_table(2, 4096, 1, kSgd);
  problem.spec.tables[0].data_type = type;
  Trainer trainer(problem, Machine::kCpu, starting_at(Initializer::constant(1)));
  for (int step = 0; step < 100; ++step) trainer.step(batch_of({{0}}), {.learning_rate = update});
  const Floats row = trainer.row("t", 0);
  CHECK(1 - std::reduce(row.begin(), row.end(), 0.0) / 4096 == Approx(100 * update).epsilon(0.03));
}

TEST_CASE("initialisers have their mean and spread, and depend on the seed") {
  const Machine machine = GENERATE(from_range(machines()));
  const auto [options, mean, deviation] = GENERATE(table<RuntimeOptions, double, double>(
      {{starting_at(Initializer::normal(3, 2)), 3, 2},
       {starting_at(Initializer::uniform(1, 4)), 2.5, 3 / std::sqrt(12)},
       {{}, 0, 1 / std::sqrt(12)}}));
  const Case problem = one_table(4, 4096, 1, kSgd);
  const Floats row = Trainer(problem, machine, options).row("t", 3);
  double sum = 0;
  double squares = 0;
  for (const float value : row) {
    sum += value;
    squares += (value - mean) * (value - mean);
  }
  CHECK(sum / 4096 == Approx(mean).margin(0.06 * deviation));
  CHECK(std::sqrt(squares / 4096) == Approx(deviation).epsilon(0.04));
  RuntimeOptions reseeded = options;
  reseeded.seed = 1;
  CHECK(Trainer(problem, machine, reseeded).row("t", 3) != row);
}

TEST_CASE("rows are read and written by id, also while their batch is in flight") {
  const Machine machine = GENERATE(from_range(machines()));
  Case problem = one_table(100, 2, 1, kSgd);
  problem.plan.tables[0].row_order = RowOrder::kScrambled;
  Trainer trainer(problem, machine);
  trainer.prefetch(batch_of({{5, 6}}));
  const std::vector<std::int64_t> ids{5, 6, 99, 5};
  trainer->write_rows("t", ids, Floats{0, 0, 3, 4, 5, 6, 1, 2});
  trainer.forward();
  CHECK(trainer.output().get(0, 0, 1) == 6);
  trainer.backward({.learning_rate = 1});
  Floats values(8);
  trainer->read_rows("t", ids, values);
  CHECK(values == Floats{0, 1, 2, 3, 5, 6, 0, 1});
  CHECK_THROWS_WITH(trainer.row("t", 100), mentions("ids[0] is 100, but table t has 100 rows"));
  CHECK_THROWS_WITH(trainer->read_rows("u", ids, values), mentions("no table \"u\""));
}

TEST_CASE("the layout lists features by table name, and puts pooled ones side by side") {
  Spec spec =
      spec_of({small_table("z", 9, 3), small_table("a", 9, 5), small_table("m", 9, 2)}, 4, kSgd);
  spec.tables[1].features = {{"second", 1}, {"first", 1}};
  spec.tables[2].pooling = Pooling::kNone;
  const BatchLayout layout = batch_layout(spec);
  std::vector<std::tuple<std::string, Bytes, Bytes>> places;
  for (const FeatureLayout& feature : layout.features) {
    places.emplace_back(feature.name, feature.offset, feature.stride);
  }
  CHECK(places ==
        decltype(places){{"second", 0, 52}, {"first", 20, 52}, {"m", 256, 8}, {"z", 40, 52}});
  CHECK(layout.output_bytes == 256 + 16 * 8);
}

TEST_CASE("the scrambled order is a bijection, and differs between tables of one size") {
  for (const std::int64_t rows : {1, 2, 3, 100, 1024, 1025}) {
    const RowMap map(RowOrder::kScrambled, rows, "tower.user");
    for (std::int64_t id = 0; id < rows; ++id) {
      REQUIRE(map.position_of(id) < rows);
      REQUIRE(map.id_at(map.position_of(id)) == id);
    }
  }
  std::array<int, 8> hottest_rows{};
  for (int table = 0; table < 800; ++table) {
    const RowMap map(RowOrder::kScrambled, 40'000'000, "cat_" + std::to_string(table));
    ++hottest_rows[map.position_of(0) / 5'000'000];
  }
  for (const int count : hottest_rows) CHECK(std::abs(count - 100) < 35);
}
