// Tables at full size, in memory that is never backed: their bytes, and their farthest rows.

#include <sys/mman.h>

#include <algorithm>
#include <numeric>

#include "rowstow/planner/planner.hpp"
#include "rowstow/runtime/runtime.hpp"
#include "rowstow/spec/io.hpp"
#include "support/cases.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"
#include "support/ranks.hpp"

using namespace rowstow;
using namespace rowstow::testing;

namespace {

/// Addresses that take no memory until they are written to.
class Unbacked final : public Allocator {
 public:
  void* allocate(Bytes bytes, MemoryKind /*kind*/) override {
    void* data = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (data == MAP_FAILED) throw EnvironmentError("cannot map " + format_bytes(bytes));
    return data;
  }
  void deallocate(void* data, Bytes bytes, MemoryKind /*kind*/) noexcept override {
    ::munmap(data, bytes);
  }
};

/// Starts every rank at full size, but leaves its tables unwritten.
std::vector<MemoryBytes> carved_bytes(const Spec& spec, const Plan& plan) {
  std::vector<MemoryBytes> ranks(spec.topology.world_size);
  run_ranks(spec.topology.world_size, [&](const std::shared_ptr<Collectives>& group) {
    const auto device = std::make_shared<SpyDevice>(make_device(Machine::kCpu));
    device->drops_launches = device->drops_zeroing = true;
    Unbacked allocator;
    const Runtime runtime(spec, plan,
                          {.device = device, .collectives = group, .allocator = &allocator});
    ranks[group->rank()] = runtime.carved_bytes();
  });
  return ranks;
}

/// The most bytes that no array takes on one rank, as a share of the fullest rank's in that tier.
double slack_of(const Spec& spec) {
  const PlanResult result = plan(spec, {.search = {.effort = 0.02, .threads = 1}});
  REQUIRE(result.found());
  const std::vector<MemoryBytes> planned = plan_bytes(spec, result.plan);
  const std::vector<MemoryBytes> carved = carved_bytes(spec, result.plan);
  double slack = 0;
  for (const auto tier : {&MemoryBytes::hbm, &MemoryBytes::host}) {
    Bytes fullest = 0;
    Bytes unused = 0;
    for (std::size_t rank = 0; rank < planned.size(); ++rank) {
      const TierBytes& room = planned[rank].*tier;
      const TierBytes& taken = carved[rank].*tier;
      CHECK(taken.weights == room.weights);
      CHECK(taken.optimizer_state == room.optimizer_state);
      CHECK(taken.cache_lines == room.cache_lines);
      CHECK(taken.total() <= room.total());
      fullest = std::max(fullest, room.total());
      unused = std::max(unused, room.total() - taken.total());
    }
    slack = std::max(slack, static_cast<double>(unused) / static_cast<double>(fullest));
  }
  return slack;
}

}  // namespace

TEST_CASE("no rank of a large plan leaves unused 2% of what the fullest one is given") {
  using Settings = std::vector<std::string>;
  const char* example = GENERATE("dlrm_dcnv2.json", "dlrm_dcnv2_offload.json");
  const Settings settings = GENERATE(
      Settings{}, Settings{"topology.world_size=32"},
      Settings{"topology.world_size=32", "tables.constraints.sharding_types=row_wise"},
      Settings{"topology.world_size=16", "tables.constraints.sharding_types=grid_shard"},
      Settings{"topology.world_size=16", "training.optimizer=adam", "tables.data_type=fp16",
               "tables.weighted=true", "training.prefetch_depth=3"},
      Settings{"topology.world_size=16", "tables.pooling=none",
               R"(training.comms={"forward": "fp16", "backward": "fp32"})"},
      Settings{R"(tables[cat_0].pruning={"physical_rows": "4M", "keep_scores": true})"});
  CAPTURE(example, settings);
  CHECK(slack_of(load_spec(source_path("configs/examples") / example, {settings})) < 0.02);
}

TEST_CASE("shards that fill hosts have room for exactly the sums that they exchange") {
  const int hosts = GENERATE(1, 2, 3);
  Spec spec = spec_of({small_table("t", 1200, 64)}, 4096, OptimizerType::kSgd, 12);
  spec.topology.local_world_size = 4;
  std::vector<int> ranks(4 * static_cast<std::size_t>(hosts));
  std::iota(ranks.begin(), ranks.end(), 12 - 4 * hosts);
  const Plan placed{.tables = {grid_of(spec.tables[0], 1, ranks)}};
  REQUIRE(split_of(placed.tables[0], spec.topology).fills_hosts);
  const std::vector<MemoryBytes> planned = plan_bytes(spec, placed);
  const std::vector<MemoryBytes> carved = carved_bytes(spec, placed);
  // One matrix of sums is 1 MiB.
  for (int rank = 0; rank < 12; ++rank) {
    CHECK(planned[rank].hbm.exchange - carved[rank].hbm.exchange < 16 * kKiB);
  }

  std::swap(ranks[0], ranks[1]);
  CHECK_FALSE(split_of(grid_of(spec.tables[0], 1, ranks), spec.topology).fills_hosts);
}

TEST_CASE("rows whose numbers agree in 32 bits are kept apart", "[no-gpu]") {
  const Machine machine = GENERATE(Machine::kCpu, Machine::kEmulator);
  const Exchange exchange = GENERATE(from_range(all_values<Exchange>()));
  const bool cached = GENERATE(false, true);
  constexpr std::int64_t kWrap = std::int64_t{1} << 32;
  Case problem{spec_of({small_table("t", 5 * kWrap, 4, 10)}, 1, OptimizerType::kSgd, 4)};
  problem.spec.topology.local_world_size = 2;
  TablePlan& placed =
      problem.plan.tables.emplace_back(grid_of(problem.spec.tables[0], 1, {0, 1, 2, 3}));
  placed.exchange = exchange;
  if (cached) {
    placed.compute_kernel = ComputeKernel::kFusedUvmCaching;
    placed.cache_load_factor = 1e-7;
  }
  // The first two lie in one shard. The k-th is used k times.
  const std::vector<std::int64_t> ids{5, kWrap + 5, 4 * kWrap + 5, 5 * kWrap - 1};
  std::vector<std::int64_t> bag;
  for (std::size_t k = 0; k < ids.size(); ++k) bag.insert(bag.end(), k + 1, ids[k]);

  std::vector<std::vector<float>> rows(ids.size(), std::vector<float>(4));
  std::vector<float> outputs(4);
  emulator::configure({});
  run_ranks(4, [&](const Group& group) {
    const int rank = group->rank();
    const auto device = std::make_shared<SpyDevice>(make_device(machine, rank));
    // Without first values, every row is zeros.
    device->drops_launches = true;
    Unbacked allocator;
    Trainer trainer(problem, device, {.collectives = group, .allocator = &allocator});
    device->drops_launches = false;
    for (int step = 0; step < 2; ++step) trainer.step(batch_of({bag}), {.learning_rate = 1});
    outputs[rank] = trainer.output().get(0, 0, 3);
    for (std::size_t k = 0; k < ids.size(); ++k) rows[k][rank] = trainer.row("t", ids[k])[3];
  });
  CHECK(outputs == std::vector<float>(4, -(1 + 4 + 9 + 16)));
  for (std::size_t k = 0; k < ids.size(); ++k) {
    CHECK(std::reduce(rows[k].begin(), rows[k].end()) == -2 * static_cast<float>(k + 1));
  }
}
