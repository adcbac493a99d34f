// Nothing that is not finite reaches a weight or its state.

#include <bit>
#include <cmath>

#include "support/catch.hpp"
#include "support/training.hpp"

using namespace rowstow;
using namespace rowstow::testing;
using enum OptimizerType;

namespace {

/// One rank that trains one table, with gradients and scalars that kernels can read.
struct Guarded {
  Guarded(const Case& problem, Machine machine, RuntimeOptions options = {})
      : spec(problem.spec), trainer(problem, machine, std::move(options)) {}

  /// Bag b's gradient is `values[b]` in its first column, and `rest` in the others.
  void step(const HostBatch& batch, const std::vector<float>& values,
            const StepOptions& options = {}, float rest = 1) {
    const std::int64_t columns = spec.tables[0].embedding_dim;
    for (std::int64_t i = 0; i < std::ssize(values) * columns; ++i) {
      floats()[i] = i % columns == 0 ? values[i / columns] : rest;
    }
    trainer.prefetch(batch);
    trainer.forward();
    trainer->backward(floats(), options);
    trainer->synchronize();
  }

  std::vector<float> part(TablePart which) {
    const Extent extent = extent_of(spec, spec.tables[0], which);
    std::vector<std::uint32_t> words(extent.rows * extent.columns);
    trainer->read_part("t", which, 0, words);
    std::vector<float> values(words.size());
    std::ranges::transform(words, values.begin(),
                           [](auto word) { return std::bit_cast<float>(word); });
    return values;
  }
  std::vector<float> everything() {
    std::vector<float> values = part(TablePart::kWeights);
    std::ranges::copy(part(TablePart::kOptimizerState), std::back_inserter(values));
    return values;
  }
  bool finite() {
    return std::ranges::all_of(everything(), [](float value) { return std::isfinite(value); });
  }
  std::int64_t rejected() { return trainer->counters().tables[0].rejected_values; }

  float* floats() const { return static_cast<float*>(memory.data()); }
  float& scalar(int index) const { return floats()[1000 + index]; }

  Spec spec;
  Trainer trainer;
  Buffer memory{trainer->device(), 4096, MemoryKind::kPinned};
};

Case one_table(OptimizerType optimizer, std::int64_t columns, DataType type = DataType::kFp32,
               int ranks = 1) {
  Spec spec = spec_of({small_table("t", 10, columns)}, 2, optimizer, ranks);
  spec.tables[0].data_type = type;
  spec.tables[0].output_data_type = DataType::kFp32;
  return on_one_rank(spec, ComputeKernel::kFusedUvmCaching);
}

}  // namespace

TEST_CASE("a gradient that is not finite changes no weight that it reaches, and is counted") {
  const Machine machine = GENERATE(from_range(machines()));
  const OptimizerType optimizer = GENERATE(kSgd, kAdagrad, kRowwiseAdagrad, kAdam);
  const std::int64_t columns = GENERATE(3, 64);
  const DataType type = GENERATE(DataType::kFp32, DataType::kBf16);
  const float bad = GENERATE(NAN, -INFINITY);
  Guarded rank(one_table(optimizer, columns, type), machine);
  const std::vector<float> spoiled = rank.trainer.row("t", 1), sound = rank.trainer.row("t", 2);

  rank.step(batch_of({{1}, {2}}), {bad, 1});
  CHECK(rank.finite());
  CHECK(rank.trainer.row("t", 1)[0] == spoiled[0]);
  CHECK(rank.trainer.row("t", 2)[0] < sound[0]);
  CHECK(rank.rejected() == (optimizer == kRowwiseAdagrad ? columns : 1));
  CHECK(rank.trainer->counters().skipped_steps == 0);
}

TEST_CASE("an id's weight, a zero epsilon and overflow spoil nothing either") {
  const Machine machine = GENERATE(from_range(machines()));
  HostBatch batch = batch_of({{1}, {2}});
  SECTION("weight") {
    Case problem = one_table(kSgd, 32);
    problem.spec.tables[0].weighted = true;
    Guarded rank(problem, machine);
    batch.weights = {NAN, 1};
    rank.step(batch, {1, 1});
    CHECK(rank.finite());
    CHECK(rank.rejected() == 32);
  }
  SECTION("epsilon") {
    Case problem = one_table(GENERATE(kAdagrad, kRowwiseAdagrad, kAdam), 4);
    problem.spec.training.optimizer.epsilon = 0;
    Guarded rank(problem, machine);
    const std::vector<float> before = rank.everything();
    rank.step(batch, {0, 0}, {}, 0);
    CHECK(rank.everything() == before);
  }
  SECTION("fp16") {
    Guarded rank(one_table(kSgd, 4, DataType::kFp16), machine);
    rank.step(batch, {2e6F, 1e6F});
    CHECK(rank.finite());
    CHECK(rank.rejected() == 1);
    CHECK(rank.trainer.row("t", 2)[0] < -49'000);
  }
  SECTION("squares") {
    Guarded rank(one_table(GENERATE(kAdagrad, kRowwiseAdagrad, kAdam), 4), machine);
    rank.step(batch, {1e30F, 1});
    CHECK(rank.finite());
    CHECK(rank.rejected() > 0);
  }
}

TEST_CASE("under loss scaling an overflow on one rank skips the step on all, as if it never was") {
  const Machine machine = GENERATE(from_range(machines()));
  const int ranks = GENERATE(1, 2);
  // In the caller's own gradients, or in those of the table.
  const bool dense = GENERATE(false, true);
  const Case problem = one_table(kAdam, 4, DataType::kFp32, ranks);
  struct Seen {
    std::uint64_t weights[2];
    std::vector<float> found;
    std::int64_t skipped;
  };
  std::vector<Seen> seen(ranks);
  for (const bool overflows : {false, true}) {
    run_ranks(ranks, [&](const std::shared_ptr<Collectives>& group) {
      Guarded rank(problem, machine, {.collectives = group});
      Seen& own = seen[group->rank()];
      const StepOptions options{.device_loss_scale = &(rank.scalar(0) = 8),
                                .found_overflow = &rank.scalar(1)};
      for (int step = 0; step < 3; ++step) {
        if (step == 1 && !overflows) continue;
        const bool spoils = step == 1 && group->rank() == ranks - 1;
        rank.scalar(1) = spoils && dense;
        rank.step(batch_of({{1}, {2}}), {spoils && !dense ? INFINITY : 8.0F * step, 8}, options);
        if (overflows) own.found.push_back(rank.scalar(1));
      }
      own.weights[overflows] = rank.trainer->weights_checksum();
      own.skipped = rank.trainer->counters().skipped_steps;
    });
  }
  for (const Seen& rank : seen) {
    CHECK(rank.weights[1] == rank.weights[0]);
    CHECK(rank.found == std::vector<float>{0, 1, 0});
    CHECK(rank.skipped == 1);
  }
}

TEST_CASE("values that a table cannot hold are refused, and change nothing") {
  const Case problem = one_table(kSgd, 2, DataType::kFp16);
  Guarded rank(problem, Machine::kCpu);
  const std::vector<float> before = rank.everything();
  const std::vector<std::int64_t> ids{1, 2};
  const float bad = GENERATE(NAN, 70'000.0F);
  CHECK_THROWS_WITH(rank.trainer->write_rows("t", ids, std::vector<float>{1, 1, 1, bad}),
                    mentions("not finite in fp16"));
  const std::vector<std::uint32_t> words{0, 0, 0, std::bit_cast<std::uint32_t>(bad)};
  CHECK_THROWS_WITH(rank.trainer->write_part("t", TablePart::kWeights, 3, words),
                    mentions("row 4 of table t"));
  CHECK(rank.everything() == before);
  CHECK_THROWS_WITH(
      Trainer(problem, Machine::kCpu, {.tables = {{"t", {Initializer::normal(0, 20'000)}}}}),
      mentions("not finite in fp16"));
}

TEST_CASE("normal first values have the moments of a normal law") {
  const Spec spec = spec_of({small_table("t", 4000, 64)}, 2, kSgd);
  Guarded rank(on_one_rank(spec, ComputeKernel::kFused), Machine::kCpu,
               {.tables = {{"t", {Initializer::normal(0, 1)}}}});
  const std::vector<float> values = rank.part(TablePart::kWeights);
  for (const auto& [power, expected, margin] :
       {std::tuple{1, 0.0, 0.01}, {2, 1.0, 0.01}, {3, 0.0, 0.03}, {4, 3.0, 0.08}}) {
    double sum = 0;
    for (const float value : values) sum += std::pow(value, power);
    CHECK(std::abs(sum / static_cast<double>(values.size()) - expected) < margin);
  }
}
