// Turns the operations into kernels.

#include <cxxabi.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <typeinfo>

#include "cuda/gpu.hpp"
#include "libraries.hpp"
#include "warp.cuh"

namespace rowstow::ROWSTOW_GPU {
namespace {

using std::int64_t;
using std::uint32_t;
using std::uint64_t;

constexpr int kWarp = 32;
constexpr int kMaxGroupBlocks = 65535;

/// One of the `count` neighbouring threads of a warp that share an item.
struct WarpLane {
  int index, count;

  __device__ float sum(float value) const {
    for (int mask = count / 2; mask > 0; mask /= 2) value += shuffle(value, threadIdx.x ^ mask);
    return value;
  }
  __device__ uint32_t max(uint32_t value) const {
    for (int mask = count / 2; mask > 0; mask /= 2) {
      const auto other = shuffle(value, threadIdx.x ^ mask);
      value = other > value ? other : value;
    }
    return value;
  }
};

template <class Op>
constexpr bool kIsWarpCooperative = requires {
  Op::kWarpCooperative;
};
template <class Op>
constexpr bool kIsBackground = requires {
  Op::kBackground;
};

/// All lanes of a warp make the same turns of both loops. Memory latency bounds every operation,
/// so registers are held to what lets half of a multiprocessor's warps be resident. The
/// update would spill at that, and gets a third more.
template <class Op>
__global__ void __launch_bounds__(kBlockThreads, kIsWarpCooperative<Op> ? 3 : 4)
    for_each_item(const __grid_constant__ Op op, int lane_bits) {
  const int64_t items = op.grid.count != nullptr ? *op.grid.count : op.grid.items;
  const int lanes = 1 << lane_bits;
  const WarpLane lane{static_cast<int>(threadIdx.x) & (lanes - 1), lanes};
  const int in_block = static_cast<int>(threadIdx.x) >> lane_bits;
  const int64_t per_block = kBlockThreads >> lane_bits;
  for (auto group = static_cast<int>(blockIdx.y); group < op.grid.groups; group += gridDim.y) {
    for (int64_t first = blockIdx.x * per_block; first < items; first += gridDim.x * per_block) {
      const int64_t item = first + in_block;
      if (kIsWarpCooperative<Op> || item < items) op(group, item < items ? item : -1, lane);
    }
  }
}

/// An NVTX range with the name of the operation's type. A kernel's own name cannot come from a
/// template argument, so profilers take it from here.
template <class Op>
struct NamedRange {
  NamedRange() {
    static const char* const qualified =
        abi::__cxa_demangle(typeid(Op).name(), nullptr, nullptr, nullptr);
    nvtxRangePushA(std::strrchr(qualified, ':') + 1);
  }
  NamedRange(const NamedRange&) = delete;
  NamedRange& operator=(const NamedRange&) = delete;
  ~NamedRange() { nvtxRangePop(); }
};

template <class Op>
void run(const Op& op, Queue queue) {
  const ops::Grid& grid = op.grid;
  if (grid.items == 0) return;
  const auto lanes = static_cast<unsigned>(std::clamp<int64_t>(grid.lanes, 1, kWarp));
  const auto lane_bits = static_cast<int>(std::bit_width(lanes - 1));
  const int64_t per_block = kBlockThreads >> lane_bits;
  // Several waves of blocks, so that slow items even out and urgent streams get their turn.
  const int64_t most = int64_t{queue.multiprocessors} * (kIsBackground<Op> ? 1 : 32);
  const int group_blocks = std::min(grid.groups, kMaxGroupBlocks);
  const int64_t item_blocks =
      std::min((grid.items + per_block - 1) / per_block, (most + group_blocks - 1) / group_blocks);
  const NamedRange<Op> range;
  launch_kernel(for_each_item<Op>, dim3(item_blocks, group_blocks), queue.stream, op, lane_bits);
  check(cudaGetLastError(), "a kernel launch");
}

void run(const ops::Scan& op, Queue queue) {
  const NamedRange<ops::Scan> range;
  scan(op, queue.stream);
}

/// By id, up to the host's bound: numbers the ids, and gives those past the last no key.
struct NumberIds {
  ops::Grid grid;
  ops::Deduplicate sort;

  __device__ void operator()(int, int64_t i, WarpLane) const {
    sort.positions[0][i] = static_cast<uint32_t>(i);
    if (i >= *sort.count) sort.keys[0][i] = sort.no_key;
  }
};

/// The sorted keys. A head is the first of its key.
struct SortedKeys {
  const uint64_t* keys;
  int64_t count;
  uint64_t no_key;

  __device__ uint64_t at(int64_t i) const { return i < count ? keys[i] : no_key; }
  __device__ bool is_head(int64_t i) const { return i == 0 || at(i) != keys[i - 1]; }
};

struct MarkHeads {
  ops::Grid grid;
  SortedKeys sorted;
  uint32_t* heads;

  __device__ void operator()(int, int64_t i, WarpLane) const { heads[i] = sorted.is_head(i); }
};

/// By sorted position and one more, which ends the last run unless a keyless id does.
struct WriteRuns {
  ops::Grid grid;
  SortedKeys sorted;
  const uint32_t *positions, *earlier_heads;
  ops::Lookups lookups;
  uint64_t cached_keys;

  __device__ void operator()(int, int64_t i, WarpLane) const {
    const uint64_t key = sorted.at(i);
    const bool head = sorted.is_head(i);
    const auto position = static_cast<uint32_t>(i);
    if (key == sorted.no_key) {
      if (!head) return;
      const uint32_t runs = i == 0 ? 0 : earlier_heads[i - 1] + sorted.is_head(i - 1);
      lookups.runs[runs] = {0, position, -1};
      *lookups.totals = {runs};
      return;
    }
    const uint32_t run = earlier_heads[i] - (head ? 0 : 1);
    lookups.order[i] = positions[i];
    if (key < cached_keys) lookups.run_of[i] = run;
    if (!head) return;
    const int shard = lookups.uses[positions[i]].shard;
    lookups.runs[run] = {static_cast<int64_t>(key) - lookups.shards[shard].first_key, position,
                         shard};
  }
};

void run(const ops::Deduplicate& op, Queue queue) {
  const NamedRange<ops::Deduplicate> range;
  int side = 0;
  if (op.max_count > 0) {
    run(NumberIds{{op.max_count}, op}, queue);
    side = sort_pairs(op, static_cast<int>(std::bit_width(op.no_key)), queue.stream);
  }
  const SortedKeys sorted{op.keys[side], op.max_count, op.no_key};
  uint32_t* heads = op.positions[1 - side];
  if (op.max_count > 0) {
    run(MarkHeads{{op.max_count}, sorted, heads}, queue);
    scan({heads, heads, op.max_count, op.workspace}, queue.stream);
  }
  run(WriteRuns{{op.max_count + 1}, sorted, op.positions[side], heads, op.lookups, op.cached_keys},
      queue);
}

}  // namespace

void launch(const ops::Operation& operation, Queue queue) {
  std::visit([&](const auto& op) { run(op, queue); }, operation.value);
}

}  // namespace rowstow::ROWSTOW_GPU
