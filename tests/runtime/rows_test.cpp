// The `rows` and `host_rows` exchanges. The tests of random plans draw them too.

#include <numeric>
#include <set>

#include "rowstow/driver/batch_source.hpp"
#include "rowstow/spec/io.hpp"
#include "support/catch.hpp"
#include "support/ranks.hpp"

using namespace rowstow;
using namespace rowstow::testing;

namespace {

/// Its tables are spread by rows over all ranks.
Case spread_over_hosts(std::vector<Table> tables, std::int64_t batch, int hosts, int host_size,
                       Exchange exchange, OptimizerType optimizer = OptimizerType::kSgd) {
  Case problem{spec_of(std::move(tables), batch, optimizer, hosts * host_size)};
  problem.spec.topology.local_world_size = host_size;
  std::vector<int> owners(hosts * host_size);
  std::iota(owners.begin(), owners.end(), 0);
  for (const Table& table : problem.spec.tables) {
    TablePlan& plan = problem.plan.tables.emplace_back(grid_of(table, 1, owners));
    plan.row_order = RowOrder::kScrambled;
    plan.exchange = exchange;
  }
  return problem;
}

Script drawn_script(const Spec& spec, int steps) {
  driver::BatchSource source(spec, {});
  Script script(steps);
  for (Step& step : script) step.batches = source.next();
  return script;
}

/// Over all steps and all groups of this many neighbouring ranks.
double distinct_in_groups(const Script& script, std::size_t ranks) {
  double sum = 0;
  for (const Step& step : script) {
    std::set<std::pair<std::size_t, std::int64_t>> seen;
    for (std::size_t rank = 0; rank < step.batches.size(); ++rank) {
      for (const std::int64_t id : step.batches[rank].ids) seen.insert({rank / ranks, id});
    }
    sum += static_cast<double>(seen.size());
  }
  return sum;
}

/// Counts the messages that are large, and those of them that NCCL would copy a byte at a time.
struct AlignmentSpy final : Collectives {
  explicit AlignmentSpy(Group group) : inner(std::move(group)) {}

  std::string name() const override { return inner->name(); }
  int rank() const override { return inner->rank(); }
  int world_size() const override { return inner->world_size(); }
  Timeout timeout() const override { return inner->timeout(); }
  void abort(const std::string& reason) noexcept override { inner->abort(reason); }
  void exchange_async(Device& device, Stream stream, std::span<const Message> sends,
                      std::span<const Message> receives) override {
    for (const std::span<const Message> messages : {sends, receives}) {
      for (const Message& message : messages) {
        if (message.bytes < 128) continue;
        ++large;
        misaligned += reinterpret_cast<std::uintptr_t>(message.data) % 16 != 0 ? 1 : 0;
      }
    }
    inner->exchange_async(device, stream, sends, receives);
  }

  Group inner;
  int large = 0, misaligned = 0;
};

}  // namespace

TEST_CASE("relayed plans train to the reference, and count what pooled ones count", "[sanitize]") {
  const int seed = GENERATE(range(500, 500 + seeds(40)));
  const int host_size = 2 + seed % 3;
  Case problem{random_runtime_spec(seed, host_size * (host_size == 2 ? 2 + seed % 2 : 2))};
  problem.spec.topology.local_world_size = host_size;
  problem.plan = random_plan(problem.spec, seed);
  Case pooled = problem;
  for (TablePlan& table : pooled.plan.tables) table.exchange = Exchange::kPooled;
  for (TablePlan& table : problem.plan.tables) {
    if (table.exchange == Exchange::kRows) table.exchange = Exchange::kHostRows;
  }
  const Script script = random_script(problem.spec, 8, seed);
  INFO("seed " << seed << "\n" << to_json(problem.spec) << to_json(problem.plan));
  Setup setup{.seed = static_cast<std::uint64_t>(seed),
              .options = {.microbatches = 1 + seed % 3},
              .by_feature = true};

  const Outcome cpu = train(problem, script, setup);
  REQUIRE(cpu.mismatch() == kNoMismatch);
  const TableCounters expected = train(pooled, script, setup).totals();
  for (auto count :
       {&TableCounters::lookups, &TableCounters::unique_lookups, &TableCounters::misses,
        &TableCounters::shared_lookups, &TableCounters::reassigned_rows}) {
    CHECK(cpu.totals().*count == expected.*count);
  }
  setup.machine = gpu_machine();
  setup.nccl = setup.machine == Machine::kEmulator && seed % 2 == 0;
  const Outcome gpu = train(problem, script, setup);
  REQUIRE(gpu.mismatch() == kNoMismatch);
  CHECK(gpu.weights() == cpu.weights());
  CHECK(gpu.outputs() == cpu.outputs());
}

TEST_CASE("an NVLink domain of several hosts trains to the reference") {
  const int seed = GENERATE(range(700, 700 + seeds(12)));
  Case problem{random_runtime_spec(seed, 8)};
  problem.spec.topology.local_world_size = 1 + seed % 2;
  problem.spec.topology.nvlink_domain_size = seed % 3 == 0 ? 8 : 6;
  REQUIRE(problem.spec.topology.domain_size() == (seed % 3 == 0 ? 8 : 4));
  problem.plan = random_plan(problem.spec, seed);
  INFO("seed " << seed << "\n" << to_json(problem.spec) << to_json(problem.plan));
  CHECK(train(problem, random_script(problem.spec, 4, seed), {}).mismatch() == kNoMismatch);
}

TEST_CASE("routes follow the domain, and bytes across hosts follow the host", "[no-gpu]") {
  const Exchange exchange = GENERATE(Exchange::kPooled, Exchange::kHostRows);
  Table table{.name = "t", .num_embeddings = 5000, .embedding_dim = 16, .pooling_factor = 10};
  table.access = Access{.zipf = 1.1};
  const Case hosts = spread_over_hosts({table}, 32, 2, 4, exchange);
  Case racks = hosts;
  racks.spec.topology.local_world_size = 2;
  racks.spec.topology.nvlink_domain_size = 4;
  const Script script = drawn_script(hosts.spec, 2);
  const Outcome by_host = train(hosts, script, {});
  const Outcome by_rack = train(racks, script, {});
  CHECK(by_rack.mismatch() == kNoMismatch);
  for (int rank = 0; rank < 8; ++rank) {
    CHECK(by_rack.ranks[rank].counters.bytes_sent == by_host.ranks[rank].counters.bytes_sent);
    CHECK(by_rack.ranks[rank].counters.bytes_sent_across_hosts >
          by_host.ranks[rank].counters.bytes_sent_across_hosts);
  }
}

TEST_CASE("a row crosses the network once for each rank, or once for each host", "[no-gpu]") {
  const Exchange exchange = GENERATE(Exchange::kRows, Exchange::kHostRows);
  Table table{.name = "t", .num_embeddings = 50'000, .embedding_dim = 32, .pooling_factor = 20};
  table.pooling = GENERATE(Pooling::kSum, Pooling::kNone);
  table.access = Access{.zipf = GENERATE(0.9, 1.3)};
  const Case problem = spread_over_hosts({table}, 128, 2, 4, exchange);
  const Script script = drawn_script(problem.spec, 3);
  const Outcome outcome = train(problem, script, {});
  CHECK(outcome.mismatch() == kNoMismatch);

  double across = 0;
  for (const RankOutcome& rank : outcome.ranks) {
    across += static_cast<double>(rank.counters.bytes_sent_across_hosts);
    CHECK(rank.counters.spilled_batches == 0);
  }
  // Half of the rows lie on the other host; each goes there and back.
  const double rows = distinct_in_groups(script, exchange == Exchange::kRows ? 1 : 4) / 2;
  CHECK(across == Approx(rows * 2 * 32 * 4).epsilon(0.08));
}

TEST_CASE("a batch with far more distinct rows than were expected still trains") {
  const Machine machine = GENERATE(from_range(machines()));
  const Exchange exchange = GENERATE(Exchange::kRows, Exchange::kHostRows);
  Table table{.name = "t",
              .num_embeddings = 90'000,
              .embedding_dim = 8,
              .weighted = true,
              .pooling_factor = 8};
  table.access = Access{.zipf = 3};
  const Case problem = spread_over_hosts({table}, 40, 2, 3, exchange, OptimizerType::kAdam);
  // Uniform batches, between two that are as expected.
  Script script = plain_script(problem.spec, 8);
  for (const int step : {0, 7}) {
    for (HostBatch& batch : script[step].batches) std::ranges::fill(batch.ids, 5);
  }
  for (Step& step : script) step.weight_gradients = true;
  const Outcome outcome = train(problem, script, {machine, 3});
  CHECK(outcome.mismatch() == kNoMismatch);
  for (const RankOutcome& rank : outcome.ranks) CHECK(rank.counters.spilled_batches == 6);
}

TEST_CASE("a summed gradient neither overflows nor vanishes in fp16") {
  const Machine machine = GENERATE(from_range(machines()));
  const Exchange exchange = GENERATE(Exchange::kRows, Exchange::kHostRows);
  const float weight = GENERATE(0x1p15F, 0x1p-40F);
  Table table = small_table("t", 40, 6, 64);
  table.weighted = true;
  Case problem = spread_over_hosts({table}, 4, 2, 2, exchange);
  problem.spec.training.comms = {DataType::kFp16, DataType::kFp16};
  std::vector<float> found(4);
  emulator::configure({});
  run_ranks(4, [&](const Group& group) {
    Trainer trainer(problem, make_device(machine, group->rank()),
                    {.collectives = group, .tables = {{"t", {Initializer::constant(0)}}}});
    HostBatch batch = batch_of(std::vector(4, std::vector<std::int64_t>(64, 9)));
    batch.weights.assign(batch.ids.size(), weight);
    trainer.step(batch, {.learning_rate = 1});
    found[group->rank()] = trainer.row("t", 9)[5];
  });
  CHECK(std::reduce(found.begin(), found.end()) == -256 * weight);
}

TEST_CASE("a repeated batch's weights get gradients, and Adam leaves rows without one alone") {
  const Exchange exchange = GENERATE(Exchange::kRows, Exchange::kHostRows);
  Table table = small_table("t", 40, 4);
  table.weighted = true;
  table.features = {{"a"}, {"b"}};
  const Case problem = spread_over_hosts({table}, 1, 2, 2, exchange, OptimizerType::kAdam);
  constexpr int kRows = 8;
  std::vector<float> dots(4), moved(4), kept(4);
  run_ranks(4, [&](const Group& group) {
    const int rank = group->rank();
    Trainer trainer(problem, Machine::kCpu,
                    {.collectives = group, .tables = {{"t", {Initializer::constant(2)}}}});
    std::vector<float> ones(4, 1);
    const FeatureRows given{ones.data(), 16};
    const auto step = [&](std::int64_t id, bool all) {
      const std::vector<std::int64_t> a{id}, b{kRows + id};
      const std::vector<FeatureIds> features{{a}, {b}};
      trainer->prefetch({.features = features});
      trainer->forward_features({});
      float gradients[2];
      trainer->backward_features(
          std::vector{all || rank == 3 ? given : FeatureRows{}, all ? given : FeatureRows{}},
          {.learning_rate = 0.5, .weight_gradients = gradients});
      if (all) dots[rank] += gradients[0] + gradients[1];
    };
    for (int id = 0; id < kRows; ++id) step(id, true);
    for (int id = 0; id < kRows; ++id) {
      const float a = trainer.row("t", id)[0], b = trainer.row("t", kRows + id)[0];
      step(id, false);
      moved[rank] += trainer.row("t", id)[0] != a ? 1 : 0;
      kept[rank] += b != 0 && trainer.row("t", kRows + id)[0] == b ? 1 : 0;
    }
  });
  CHECK(dots == std::vector<float>(4, kRows * 2 * 4 * 2));
  CHECK(std::reduce(moved.begin(), moved.end()) == kRows);
  CHECK(std::reduce(kept.begin(), kept.end()) == kRows);
}

TEST_CASE("a hot row is trained if one use among many has a gradient, and only then", "[no-gpu]") {
  const Machine machine = GENERATE(Machine::kCpu, Machine::kEmulator);
  const Exchange exchange = GENERATE(from_range(all_values<Exchange>()));
  const int with_gradient = GENERATE(0, 1, 2);
  Table table = small_table("t", 40, 4);
  table.features = {{"a"}, {"b"}, {"c"}};
  const Case problem = spread_over_hosts({table}, 150, 2, 2, exchange, OptimizerType::kAdam);
  std::vector<int> moved_7(4), moved_9(4);
  emulator::configure({});
  run_ranks(4, [&](const Group& group) {
    const int rank = group->rank();
    Trainer trainer(problem, make_device(machine, rank), {.collectives = group});
    std::vector<std::int64_t> hot(150, 7);
    std::fill_n(hot.begin(), 70, 9);
    const std::vector<std::int64_t> once{7};
    std::vector<FeatureIds> features(3, FeatureIds{hot});
    features[with_gradient] = {once};
    std::vector<float> ones(4, 1);
    const FeatureRows given{ones.data(), 0};
    const auto step = [&](const std::vector<FeatureRows>& gradients) {
      Batch batch{.features = features};
      batch.on_device = true;
      trainer->prefetch(batch);
      trainer->forward_features({});
      trainer->backward_features(gradients);
      return std::pair(trainer.row("t", 7), trainer.row("t", 9));
    };
    const auto before = step({given, given, given});
    std::vector<FeatureRows> gradients(3);
    if (rank == 3) gradients[with_gradient] = given;
    const auto after = step(gradients);
    moved_7[rank] = after.first != before.first ? 1 : 0;
    moved_9[rank] = after.second != before.second ? 1 : 0;
  });
  CHECK(std::reduce(moved_7.begin(), moved_7.end()) == 1);
  CHECK(std::reduce(moved_9.begin(), moved_9.end()) == 0);
}

TEST_CASE("lists, ids and rows travel between addresses that are aligned", "[no-gpu]") {
  // Lists of odd and of even sizes.
  const int batch = GENERATE(range(20, 24));
  const Case problem =
      spread_over_hosts({small_table("t", 5000, 3)}, batch, 2, 3, Exchange::kHostRows);
  const Script script = plain_script(problem.spec, 2);
  std::vector<std::shared_ptr<AlignmentSpy>> spies(6);
  run_ranks(6, [&](const Group& group) {
    train_rank(problem, script, {}, spies[group->rank()] = std::make_shared<AlignmentSpy>(group));
  });
  for (const auto& spy : spies) {
    CHECK(spy->large > 0);
    CHECK(spy->misaligned == 0);
  }
}

TEST_CASE("the messages of a step do not grow with the tables, whatever their exchanges") {
  const auto messages = [](int tables) {
    std::vector<Table> listed;
    for (int t = 0; t < tables; ++t) {
      listed.push_back(small_table("t" + std::to_string(t), 900, 6, 40));
      listed.back().pooling = t / 3 % 2 == 0 ? Pooling::kNone : Pooling::kSum;
    }
    Case problem = spread_over_hosts(listed, 8, 2, 2, Exchange::kRows);
    for (int t = 0; t < tables; ++t) problem.plan.tables[t].exchange = static_cast<Exchange>(t % 3);
    std::size_t most = 0;
    Setup setup;
    setup.peers.observer = [&](std::span<const PeerCopy> copies) {
      most = std::max(most, copies.size());
    };
    CHECK(train(problem, plain_script(problem.spec, 2), setup).mismatch() == kNoMismatch);
    return most;
  };
  CHECK(messages(30) == messages(6));
}

TEST_CASE("a link domain may have more ranks than one group of gradients", "[no-gpu]") {
  const Case problem =
      spread_over_hosts({small_table("t", 200, 4)}, 6, 2, kGradientGroup + 2, Exchange::kHostRows);
  Script script = plain_script(problem.spec, 1);
  for (HostBatch& batch : script[0].batches) {
    for (std::int64_t& id : batch.ids) id %= 3;
  }
  if (!emulator::checks_races()) CHECK(train(problem, script, {}).mismatch() == kNoMismatch);
}

TEST_CASE("the observed spec has the distinct ids of a rank, a host and the whole batch",
          "[no-gpu]") {
  const Exchange exchange = GENERATE(from_range(all_values<Exchange>()));
  Table table = small_table("t", 5000, 4, 12);
  const Case problem = spread_over_hosts({table}, 50, 3, 2, exchange);
  Script script = plain_script(problem.spec, 4);
  // Each host has ids of its own, which no law of independent draws describes.
  for (Step& step : script) {
    for (int rank = 0; rank < 6; ++rank) {
      for (std::int64_t& id : step.batches[rank].ids) id = id % 400 + rank / 2 * 300;
    }
  }
  Spec observed;
  run_ranks(6, [&](const Group& group) {
    Trainer trainer(problem, Machine::kCpu, {.collectives = group});
    for (const Step& step : script) trainer.step(step.batches[group->rank()]);
    const Spec own = trainer->observed_spec();
    if (group->rank() == 5) observed = own;
  });
  const DistinctIds found = Layout(observed).table(0).distinct();
  CHECK(found.of_rank == Approx(distinct_in_groups(script, 1) / 24));
  CHECK(found.of_domain == Approx(distinct_in_groups(script, 2) / 12));
  CHECK(found.of_all == Approx(distinct_in_groups(script, 6) / 4));
}
