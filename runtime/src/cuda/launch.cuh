#pragma once

// The two shapes of a kernel: some lanes for each item, or a warp for each *tile* of neighbouring
// items.

#include <cxxabi.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <typeinfo>

#include "cuda/gpu.hpp"
#include "libraries.hpp"
#include "warp.cuh"

namespace rowstow::ROWSTOW_GPU {

using std::int64_t;
using std::uint32_t;
using std::uint64_t;

inline constexpr int kWarp = 32;
/// Memory latency bounds every kernel, so registers are held to 64, at which half of a
/// multiprocessor's warps are resident.
inline constexpr int kResidentBlocks = 4;

__device__ inline int lane_in_warp() { return static_cast<int>(threadIdx.x) % kWarp; }
__device__ inline unsigned lanes_before() { return (1U << lane_in_warp()) - 1; }

/// One of the `count` neighbouring threads of a warp that share an item. The whole warp calls
/// these.
struct WarpLane {
  int index, count;

  __device__ float sum(float value) const {
    for (int mask = count / 2; mask > 0; mask /= 2) value += shuffle(value, lane_in_warp() ^ mask);
    return value;
  }
  __device__ uint32_t max(uint32_t value) const {
    for (int mask = count / 2; mask > 0; mask /= 2)
      value = ops::max(value, shuffle(value, lane_in_warp() ^ mask));
    return value;
  }
  template <class Integer>
  __device__ Integer running_sum(Integer value) const {
    for (int distance = 1; distance < count; distance *= 2) {
      const Integer earlier = shuffle(value, lane_in_warp() - distance);
      if (index >= distance) value += earlier;
    }
    return value;
  }
  __device__ int64_t last(int64_t value) const {
    return shuffle(value, lane_in_warp() | (count - 1));
  }
};

__device__ inline int64_t items_of(const ops::Grid& grid) {
  return grid.count != nullptr ? *grid.count : grid.items;
}

/// All lanes of a warp make the same turns of both loops.
template <class Op>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks)
    for_each_item(const __grid_constant__ Op op, int lane_bits) {
  constexpr bool kCooperates = requires { Op::kWarpCooperative; };
  const int64_t items = items_of(op.grid);
  for (auto group = static_cast<int>(blockIdx.y); group < op.grid.groups; group += gridDim.y) {
    if constexpr (requires { op.columns_of(group); })
      lane_bits = ops::lane_bits_for(op.columns_of(group));
    const WarpLane lane{static_cast<int>(threadIdx.x) & ((1 << lane_bits) - 1), 1 << lane_bits};
    const int64_t per_block = kBlockThreads >> lane_bits;
    for (int64_t first = blockIdx.x * per_block; first < items; first += gridDim.x * per_block) {
      const int64_t item = first + (threadIdx.x >> lane_bits);
      if (kCooperates || item < items) op(group, item < items ? item : -1, lane);
    }
  }
}

/// `Kernel::tiles(group)` counts a group's tiles, and the whole warp calls `kernel(group, tile)`.
template <class Kernel>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks)
    for_each_tile(const __grid_constant__ Kernel kernel, int first_group) {
  const int group = first_group + static_cast<int>(blockIdx.y);
  constexpr uint32_t kWarps = kBlockThreads / kWarp;
  LaneValues<uint32_t, struct Tile> tile;
  for (tile.set(blockIdx.x * kWarps + threadIdx.x / kWarp); tile.own() < kernel.tiles(group);
       tile.set(tile.own() + gridDim.x * kWarps)) {
    kernel(group, tile.own());
  }
}

template <class Integer>
ROWSTOW_HOST_DEVICE constexpr Integer divide_up(Integer count, int size) {
  return (count + size - 1) / size;
}

/// An NVTX range with the name of the operation's type, which is shorter than its kernel's.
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

/// Several waves of blocks, so that slow items even out and urgent streams get their turn. Groups
/// may differ much in size, so each gets several times its share.
inline dim3 blocks_for(int64_t needed, int groups, Queue queue) {
  constexpr int kMaxGroupBlocks = 65535;
  const int group_blocks = std::min(groups, kMaxGroupBlocks);
  const int64_t share =
      divide_up(int64_t{queue.multiprocessors} * 32 * std::min(group_blocks, 4), group_blocks);
  return {static_cast<unsigned>(std::min(needed, share)), static_cast<unsigned>(group_blocks)};
}

/// For the operations that have no form of their own.
template <class Op>
void run(const Op& op, Queue queue) {
  const ops::Grid& grid = op.grid;
  if (grid.items == 0) return;
  const auto lanes = static_cast<unsigned>(std::clamp<int64_t>(grid.lanes, 1, kWarp));
  const auto lane_bits = static_cast<int>(std::bit_width(lanes - 1));
  const dim3 blocks =
      blocks_for(divide_up(grid.items, kBlockThreads >> lane_bits), grid.groups, queue);
  const NamedRange<Op> range;
  launch_kernel(for_each_item<Op>, blocks, queue.stream, op, lane_bits);
  check(cudaGetLastError(), "a kernel launch");
}

/// `warps` is how many a group can use at most.
template <class Kernel>
void run_tiles(const Kernel& kernel, int64_t warps, int groups, Queue queue) {
  if (warps == 0 || groups == 0) return;
  const NamedRange<decltype(kernel.op)> range;
  for (int first = 0; first < groups;) {
    const dim3 blocks = blocks_for(divide_up(warps, kBlockThreads / kWarp), groups - first, queue);
    launch_kernel(for_each_tile<Kernel>, blocks, queue.stream, kernel, first);
    check(cudaGetLastError(), "a kernel launch");
    first += static_cast<int>(blocks.y);
  }
}

}  // namespace rowstow::ROWSTOW_GPU
