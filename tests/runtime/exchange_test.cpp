#include <algorithm>
#include <latch>

#include "emulator/emulator.hpp"
#include "emulator/include/nccl.h"
#include "ops/deduplicate.hpp"
#include "rowstow/runtime/internal/key_window.hpp"
#include "rowstow/spec/row_order.hpp"
#include "support/catch.hpp"
#include "support/ranks.hpp"

using namespace rowstow;
using namespace rowstow::testing;

namespace {

/// The ids of a table's sequence or pooled features that go to a shard.
std::vector<std::int64_t> ids_in(const Spec& spec, const Table& table, const TablePlan& plan,
                                 const Shard& shard, const HostBatch& batch, bool sequence) {
  std::int64_t first = shard.offset.rows, end = first + shard.size.rows;
  if (table.pruning) {
    const Buckets buckets(table.num_embeddings, *table.pruning);
    first = buckets.position_at_cut(first);
    end = buckets.position_at_cut(end);
  }
  const RowMap map(maps_ids(table) ? RowOrder::kScrambled : plan.row_order, table.num_embeddings,
                   qualified_name(table));
  std::vector<std::int64_t> ids;
  std::int64_t bag = 0;
  for (const FeatureLayout& feature : batch_layout(spec).features) {
    for (auto i = batch.offsets[bag]; i < batch.offsets[bag + feature.samples]; ++i) {
      if (&spec.tables[feature.table] != &table || feature.sequence != sequence) break;
      if (!sequence && batch.ids[i] == padding_id(table)) continue;
      const std::int64_t position =
          table.hashing
              ? runtime::key_table_of(table, 0, table.num_embeddings).place_of(batch.ids[i]).home
              : map.position_of(batch.ids[i]);
      if (position >= first && position < end) ids.push_back(batch.ids[i]);
    }
    bag += feature.samples;
  }
  return ids;
}

/// Of a requested row, and of its gradient.
std::pair<Bytes, Bytes> requested_bytes(const Spec& spec, const Table& table, Bytes columns) {
  const DataType output = output_type_of(spec, table);
  const Comms comms = spec.training.comms.value_or(Comms{output, output});
  const Optimizer& optimizer = optimizer_of(spec, table);
  const bool scaled = comms.backward == DataType::kFp16 || optimizer.type == OptimizerType::kAdam ||
                      optimizer.weight_decay != 0;
  return {columns * std::min(size_of(table.data_type), size_of(comms.forward)),
          optimizer.type == OptimizerType::kNone
              ? 0
              : columns * size_of(comms.backward) + (scaled ? 2 : 0)};
}

/// The bytes that each rank sends in a step on one host, from the plan's rectangles alone.
void add_implied_bytes(const Case& problem, const Step& step, std::vector<Bytes>& sent) {
  const Spec& spec = problem.spec;
  const int ranks = spec.topology.world_size;
  const Bytes id_bytes =
      (std::ranges::any_of(spec.tables, &Table::weighted) ? 12 : 8) + (keeps_scores(spec) ? 4 : 0);
  const auto quads = [](Bytes floats) { return (floats + 3) / 4 * 4; };
  Bytes replicated = 0, shared_words = 0;
  // By owner: the lengths that each source sends it.
  std::vector<Bytes> lengths(ranks);
  for (std::size_t t = 0; t < spec.tables.size(); ++t) {
    const Table& table = spec.tables[t];
    const TablePlan& plan = problem.plan.tables[t];
    const OptimizerType optimizer = optimizer_of(spec, table).type;
    if (plan.sharding_type == ShardingType::kDataParallel) {
      if (table.hashing) shared_words += (Layout(spec).table(t).id_capacity() + 2) / 2 * 2;
      if (optimizer == OptimizerType::kNone) continue;
      replicated += quads(table.num_embeddings * (table.embedding_dim + 1));
      continue;
    }
    const DataType output = output_type_of(spec, table);
    const Comms comms = spec.training.comms.value_or(Comms{output, output});
    const Bytes bags = Layout(spec).table(t).bags();
    Bytes pooled_bags = 0;
    for (const FeatureLayout& feature : batch_layout(spec).features) {
      if (feature.table == t && !feature.sequence) pooled_bags += feature.samples;
    }
    for (const Shard& shard : plan.shards) {
      Bytes all_ids = 0;
      if (shard.size.rows > 0) lengths[shard.rank] += plan.exchange == Exchange::kPooled ? bags : 1;
      for (int source = 0; source < ranks && shard.size.rows > 0; ++source) {
        const auto sequences = ids_in(spec, table, plan, shard, step.batches[source], true);
        const auto pooled = ids_in(spec, table, plan, shard, step.batches[source], false);
        if (plan.exchange != Exchange::kPooled) {
          std::set<std::int64_t> distinct(sequences.begin(), sequences.end());
          distinct.insert(pooled.begin(), pooled.end());
          if (table.pruning && table.padding_idx) distinct.erase(*padding_id(table));
          all_ids += std::ssize(distinct);
          if (source == shard.rank) continue;
          const auto [row, gradient] = requested_bytes(spec, table, shard.size.columns);
          const auto payload = [&](Bytes each) {
            return (std::ssize(distinct) * each + 31) / 32 * 32;
          };
          sent[source] +=
              (id_bytes + (table.pruning ? 16 : 0)) * std::ssize(distinct) + payload(gradient);
          sent[shard.rank] += payload(row);
          continue;
        }
        const Bytes in_sequences = std::ssize(sequences);
        const Bytes ids = in_sequences + std::ssize(pooled);
        all_ids += ids;
        if (source == shard.rank) continue;
        // Sequence rows are padded to 32 bytes, so that a peer's can be one message.
        const auto rows = [&](DataType type) {
          const Bytes row = shard.size.columns * size_of(type);
          return pooled_bags * row + (in_sequences * row + 31) / 32 * 32;
        };
        sent[source] += id_bytes * ids + rows(comms.backward);
        sent[shard.rank] += rows(comms.forward);
      }
      for (const Shard& other : plan.shards) {
        const bool beside = other.offset.rows == shard.offset.rows && other.size.rows > 0;
        if (optimizer == OptimizerType::kRowwiseAdagrad && beside && other.rank != shard.rank) {
          sent[shard.rank] += 4 * all_ids;
        }
      }
    }
  }
  for (int pair = 0; pair < ranks * ranks; ++pair) {
    if (pair / ranks != pair % ranks) sent[pair / ranks] += 4 * quads(lengths[pair % ranks]);
  }
  constexpr Bytes kVerdict = 32;
  for (Bytes& bytes : sent) {
    bytes += 8 * shared_words * (ranks - 1);
    bytes += (ranks - 1) * (kVerdict + 2 * 4 * quads((replicated + ranks - 1) / ranks));
  }
}

}  // namespace

TEST_CASE("mean pooling over row shards and row-wise Adagrad over column shards are exact") {
  const Machine machine = GENERATE(from_range(machines()));
  Case problem = GENERATE(split_table(4, 1, {0, 1, 2, 3}), split_table(4, 4, {3, 2, 1, 0}),
                          split_table(4, 2, {0, 1, 2, 3, 1, 1}));
  problem.spec.topology.local_world_size = GENERATE(2, 4);
  problem.spec.tables[0].pooling = Pooling::kMean;
  CHECK(train(problem, plain_script(problem.spec, 6), {machine}).mismatch() == kNoMismatch);
}

TEST_CASE("each rank sends the bytes that the plan's rectangles imply", "[no-gpu]") {
  const int seed = GENERATE(range(0, seeds(60)));
  Case problem{random_runtime_spec(seed, 2 + seed % 7)};
  problem.spec.topology.local_world_size = problem.spec.topology.world_size;
  problem.plan = random_plan(problem.spec, seed);
  const Script script = plain_script(problem.spec, 2, seed);
  std::vector<Bytes> implied(problem.spec.topology.world_size), counted, carried(implied.size());
  for (const Step& step : script) add_implied_bytes(problem, step, implied);

  // What is carried outside the steps is the same with no steps at all.
  Bytes sign = 1;
  Setup setup{.options = {.microbatches = 1 + seed % 3}};
  setup.peers.observer = [&](std::span<const PeerCopy> copies) {
    for (const PeerCopy& copy : copies) carried[copy.from] += sign * copy.bytes;
  };
  for (const RankOutcome& rank : train(problem, script, setup).ranks) {
    counted.push_back(rank.counters.bytes_sent);
  }
  sign = -1;
  train(problem, {}, setup);
  INFO("seed " << seed);
  CHECK(counted == implied);
  CHECK(carried == implied);
}

TEST_CASE("the sequence rows of any number of shards are one message for each peer") {
  const auto most_copies = [](int tables) {
    Case problem{spec_of({}, 8, OptimizerType::kSgd, 3)};
    for (int t = 0; t < tables; ++t) {
      Table& table = problem.spec.tables.emplace_back(small_table("t" + std::to_string(t), 90, 6));
      table.pooling = Pooling::kNone;
      problem.plan.tables.push_back(grid_of(table, 1, {0, 1, 2}));
    }
    std::size_t most = 0;
    Setup setup;
    setup.peers.observer = [&](std::span<const PeerCopy> copies) {
      most = std::max(most, copies.size());
    };
    CHECK(train(problem, plain_script(problem.spec, 2), setup).mismatch() == kNoMismatch);
    return most;
  };
  CHECK(most_copies(16) == most_copies(1));
}

TEST_CASE("ids that an aborted exchange left behind address no row") {
  const ops::ShardView shard{.rows = 10, .positions = 10, .direct = true};
  const ops::SegmentView segment{.samples = 1};
  const ops::Fault fault{};
  const std::int64_t rows[] = {9, 10, -7, INT64_MAX};
  std::uint32_t offsets[] = {0, 4};
  ops::Use uses[4];
  const std::byte* addresses[4];
  std::vector<std::uint64_t> keys(4);
  const ops::Lookups lookups{&shard, offsets, uses, addresses};
  ops::DescribeIds{{1}, lookups, &segment, rows, nullptr, &fault, {keys.data(), 99}}(
      0, 0, ops::OnlyLane{});
  CHECK(keys == std::vector<std::uint64_t>{9, 99, 99, 99});
}

TEST_CASE("row shards add their sums within a host before these cross the network") {
  Case problem = split_table(8, 1, {0, 1, 2, 3});
  problem.spec.topology.local_world_size = 4;
  Script script = plain_script(problem.spec, 1);
  script[0].action = Action::kEvaluate;
  constexpr Bytes kSums = 10 * 8 * 4;
  int within = 0;
  int across = 0;
  Setup setup;
  setup.peers.observer = [&](std::span<const PeerCopy> copies) {
    for (const PeerCopy& copy : copies) {
      if (copy.from < 4 && copy.bytes % kSums == 0)
        (copy.to < 4 ? within : across) += copy.bytes / kSums;
    }
  };
  CHECK(train(problem, script, setup).mismatch() == kNoMismatch);
  CHECK(across == 4);
  CHECK(within == 8 * 3);
}

TEST_CASE("a copy is pushed to a single destination, and pulled by several") {
  const bool fans_out = GENERATE(false, true);
  std::vector<int> queues;
  std::array<std::array<int, 9>, 9> data{};
  const auto observer = [&](std::span<const PeerCopy> copies) {
    for (const PeerCopy& copy : copies) queues.push_back(copy.queue);
  };
  run_ranks(9,
            [&](const Group& group) {
              const int rank = group->rank();
              data[rank].fill(rank);
              std::vector<Message> messages;
              for (int peer = 0; peer < 9; ++peer) {
                if ((rank == 0) != (peer == 0)) messages.push_back({peer, &data[rank][peer], 4});
              }
              const std::span<const Message> all = messages;
              const bool sends = (rank == 0) == fans_out;
              group->exchange_async(*make_cpu_device(1), nullptr, sends ? all : all.first(0),
                                    sends ? all.first(0) : all);
            },
            {.observer = observer});
  CHECK(queues == std::vector{1, 2, 3, 4, 5, 6, 7, 8});
  CHECK(data[5][0] == (fans_out ? 0 : 5));
  CHECK(data[0][5] == (fans_out ? 0 : 5));
}

TEST_CASE("NCCL's stand-in trains random plans to the bits that peer copies give", "[no-gpu]") {
  const int seed = GENERATE(range(0, seeds(21)));
  const Case problem = random_case(500 + seed, 2 + seed % 7);
  const Script script = random_script(problem.spec, 6, seed);
  const Outcome nccl = train(problem, script,
                             {.machine = Machine::kEmulator,
                              .seed = std::uint64_t(seed),
                              .options = {.microbatches = 2},
                              .nccl = true});
  INFO("seed " << seed);
  CHECK(nccl.mismatch() == kNoMismatch);
  CHECK(nccl.weights() == train(problem, script, {}).weights());
}

TEST_CASE("a wrong count or order of messages fails, under NCCL's stand-in and peer copies",
          "[no-gpu]") {
  const bool nccl = GENERATE(false, true);
  const std::vector<Bytes> received =
      GENERATE(std::vector<Bytes>{8, 12}, std::vector<Bytes>{16, 8}, std::vector<Bytes>{8, 16});
  std::latch done(2);
  const auto errors = errors_of(2, [&](const Group& peers) {
    const auto device = make_device(Machine::kEmulator);
    const Buffer buffer(*device, 32);
    const Group group = nccl ? emulated::make_nccl(*peers, *device) : peers;
    const bool sends = group->rank() == 0;
    std::vector<Message> messages, none;
    for (const Bytes bytes : sends ? std::vector<Bytes>{8, 16} : received) {
      auto* own = static_cast<std::byte*>(buffer.data()) + 16 * messages.size();
      messages.push_back({1 - group->rank(), own, bytes});
    }
    std::exception_ptr error;
    try {
      Stream stream = device->create_stream(StreamPriority::kNormal);
      const std::shared_ptr<void> owner(stream, [&](Stream own) { device->destroy_stream(own); });
      group->exchange_async(*device, stream, sends ? messages : none, sends ? none : messages);
      device->finish(stream);
      group->check();
    } catch (const Error&) {
      error = std::current_exception();
    }
    done.arrive_and_wait();
    device->finish(nullptr);
    emulator::configure({});
    if (error) std::rethrow_exception(error);
  });
  for (const std::string& error : errors) CHECK(error.empty() == (received[1] == 16));
}

TEST_CASE("NCCL at world size 1 carries a message to itself, and trains") {
  const Machine machine = gpu_machine();
  const auto device = make_device(machine);
  const Group alone = make_peer_group(1)[0];
  const Group nccl = machine == Machine::kCuda ? make_nccl_collectives(*alone, *device)
                                               : emulated::make_nccl(*alone, *device);
  const Buffer from(*device, 4), to(*device, 4);
  int value = 42;
  int found = 0;
  device->copy_async(from.data(), &value, 4, nullptr);
  nccl->exchange_async(*device, nullptr, std::array{Message{0, from.data(), 4}},
                       std::array{Message{0, to.data(), 4}});
  device->copy_async(&found, to.data(), 4, nullptr);
  device->finish(nullptr);
  CHECK(found == 42);
  const Case problem = random_case(3, 1);
  CHECK(train(problem, plain_script(problem.spec, 3), {.machine = machine, .nccl = true})
            .mismatch() == kNoMismatch);
}

TEST_CASE("a trainer's NCCL communicator is adopted, and outlives the runtime", "[no-gpu]") {
  const Case problem = split_table(2, 2, {0, 1});
  const Script script = plain_script(problem.spec, 3);
  emulator::ncclUniqueId id{};
  REQUIRE(emulator::ncclGetUniqueId(&id) == emulator::ncclSuccess);
  std::array<bool, 2> right{};
  const auto errors = errors_of(2, [&](const Group& peers) {
    emulator::ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    emulator::ncclComm_t own = nullptr;
    make_device(Machine::kEmulator, peers->rank())->activate();
    bool sound = emulator::ncclCommInitRankConfig(&own, 2, id, peers->rank(), &config) == 0;
    for (int use = 0; use < 2; ++use) {
      sound &=
          train_rank(problem, script, {Machine::kEmulator}, emulated::adopt_nccl(own, Timeout(60)))
              .deviation.within_rounding();
    }
    right[peers->rank()] = sound && emulator::ncclCommDestroy(own) == 0;
  });
  CHECK(errors == std::vector<std::string>(2));
  CHECK(right == std::array{true, true});
}

TEST_CASE("a runtime that cannot start says so on all ranks, and leaves the collectives usable",
          "[no-gpu]") {
  const bool nccl = GENERATE(false, true);
  const bool on_both = GENERATE(false, true);
  const bool lacks_memory = GENERATE(false, true);
  struct Exhausted final : Allocator {
    void* allocate(Bytes, MemoryKind) override { throw EnvironmentError("no memory"); }
    void deallocate(void*, Bytes, MemoryKind) noexcept override {}
  } exhausted;
  const Case problem = split_table(2, 2, {0, 1});
  const Script script = plain_script(problem.spec, 3);
  emulator::ncclUniqueId id{};
  REQUIRE(emulator::ncclGetUniqueId(&id) == emulator::ncclSuccess);
  std::array<std::string, 2> refusals;
  std::array<bool, 2> right{};
  const auto errors = errors_of(2, [&](const Group& peers) {
    const int rank = peers->rank();
    emulator::ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    emulator::ncclComm_t own = nullptr;
    make_device(Machine::kEmulator, rank)->activate();
    if (emulator::ncclCommInitRankConfig(&own, 2, id, rank, &config) != 0) return;
    const Group group = nccl ? emulated::adopt_nccl(own, Timeout(60)) : peers;
    RuntimeOptions options{.device = make_device(Machine::kEmulator, rank), .collectives = group};
    if ((on_both || rank == 1) && lacks_memory) options.allocator = &exhausted;
    if ((on_both || rank == 1) && !lacks_memory) options.microbatches = 0;
    try {
      const Runtime runtime(problem.spec, problem.plan, options);
    } catch (const InputError& error) {
      refusals[rank] = std::string("input, ") + error.what();
    } catch (const EnvironmentError& error) {
      refusals[rank] = std::string("environment, ") + error.what();
    }
    right[rank] =
        train_rank(problem, script, {Machine::kEmulator}, group).deviation.within_rounding() &&
        emulator::ncclCommDestroy(own) == 0;
  });
  const std::string kind = lacks_memory ? "environment, " : "input, ";
  const std::string cause =
      lacks_memory ? "no memory" : "microbatches is 0, and must be at least 1";
  CHECK(refusals[0] == kind + (on_both ? "" : "rank 1: ") + cause);
  CHECK(refusals[1] == kind + cause);
  CHECK(errors == std::vector<std::string>(2));
  CHECK(right == std::array{true, true});
}

TEST_CASE("prefetching between forward and backward gives the same bits, with no more waits") {
  const int seed = GENERATE(range(0, seeds(16)));
  const Case problem = random_case(700 + seed, 1 + seed % 4);
  const Script script = plain_script(problem.spec, 8, seed);
  Setup setup{.machine = gpu_machine(), .seed = std::uint64_t(seed)};
  const Outcome before = train(problem, script, setup);
  setup.prefetch_after_forward = true;
  const Outcome between = train(problem, script, setup);
  INFO("seed " << seed);
  CHECK(between.weights() == before.weights());
  CHECK(between.outputs() == before.outputs());
  CHECK(between.ranks[0].counters.host_waits == before.ranks[0].counters.host_waits);
}

TEST_CASE("ranks with different specs, plans or options find out at start-up") {
  const std::string what = GENERATE("specs", "plans", "runtime options");
  const auto errors = errors_of(3, [&](const Group& group) {
    const bool odd = group->rank() == 2;
    Case problem = split_table(3, 1, {0, odd && what == "plans" ? 2 : 1});
    if (odd && what == "specs") problem.spec.training.optimizer.learning_rate = 0.5;
    Trainer(problem, Machine::kCpu, {.collectives = group, .seed = odd && what[0] == 'r'});
  });
  CHECK(errors == std::vector<std::string>(3, "ranks 0 and 2 hold different " + what));
}

TEST_CASE("a bad id or a full shard on one rank stops all at the same step, and they can go on") {
  const Machine machine = GENERATE(from_range(machines()));
  const bool bad_id = GENERATE(false, true);
  Case problem = split_table(3, 1, {0, 1, 2});
  problem.spec.tables[0].max_pooling_factor.reset();
  problem.spec.training.batch_size = 100;
  std::array<std::uint64_t, 3> before{}, after{};
  std::array<std::string, 3> refusals;
  const auto errors = errors_of(3, [&](const Group& group) {
    const int rank = group->rank();
    const HostBatch good = batch_of({{1, 50}, {100}});
    const HostBatch bad =
        bad_id ? batch_of({{rank == 1 ? 120 : 0}}) : batch_of({std::vector<std::int64_t>(300, 50)});
    Trainer trainer(problem, machine, {.collectives = group});
    trainer.step(good);
    before[rank] = trainer->weights_checksum();
    try {
      for (int next = 0; next < 10; trainer.backward()) {
        while (trainer->in_flight() < trainer->window()) trainer.prefetch(next++ == 0 ? bad : good);
        trainer.forward();
      }
    } catch (const BatchError& error) {
      refusals[rank] = error.what();
    }
    after[rank] = trainer->weights_checksum();
    trainer->recover();
    trainer.step(good);
    trainer->synchronize();
  });
  CHECK(errors == std::vector<std::string>(3));
  CHECK(before == after);
  for (const std::string& refusal : refusals) {
    CHECK_THAT(refusal, mentions("batch 1 on rank 1: ") && mentions("last step applied is 1") &&
                            mentions(bad_id ? "ids[0] is 120" : "from row 40 got 900 ids"));
  }
}

TEST_CASE("a rank that ends or hangs ends the others with a message") {
  const auto [machine, nccl] = GENERATE(table<Machine, bool>(
      {{Machine::kCpu, false}, {gpu_machine(), false}, {Machine::kEmulator, true}}));
  const bool hangs = GENERATE(false, true);
  const Case problem = split_table(3, 1, {0, 1, 2});
  const Machine kind = machine;
  const bool over_nccl = nccl;
  std::latch others(2);
  const auto errors = errors_of(
      3,
      [&](const Group& peers) {
        const bool faulty = peers->rank() == 2;
        const std::shared_ptr<void> at_exit(nullptr,
                                            [&](void*) { others.count_down(faulty ? 0 : 1); });
        const auto device = make_device(kind, peers->rank());
        Trainer trainer(problem, device,
                        {.collectives = over_nccl ? emulated::make_nccl(*peers, *device) : peers});
        for (int step = 0; step < (faulty ? 1 : 10); ++step) trainer.step(batch_of({{1, 50, 100}}));
        if (faulty && hangs) others.wait();
      },
      Timeout(2));
  // Under NCCL the first rank to give up is all that the second hears of.
  CHECK_THAT(errors[0] + errors[1], mentions(hangs || nccl ? "waited 2 s" : "rank 2 ended"));
  CHECK_FALSE(errors[0].empty());
  CHECK_FALSE(errors[1].empty());
}
