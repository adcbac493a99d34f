#pragma once

// A GPU's form of the operations in ops/lookup.hpp.

#include "cuda/row_sums.cuh"

namespace rowstow::ROWSTOW_GPU {

/// The table rows of received ids.
struct TableRows {
  const ops::Bags& bags;

  template <class Op>
  __device__ explicit TableRows(const Op& op) : bags(op.bags) {}

  __device__ Term operator()(uint32_t i, int, bool wanted) const {
    if (!wanted) return {};
    return {bags.lookups.addresses[i], bags.scaled ? bags.lookups.uses[i].scale : 1};
  }
  __device__ const ops::ShardView& shard(int s) const { return bags.lookups.shards[s]; }
  __device__ static DataType type(const ops::ShardView& shard) { return shard.type; }
  __device__ static bool packed(const ops::ShardView& shard) { return shard.columns % 4 == 0; }
};

struct PoolTiles {
  /// A tile has about this many ids, so that long bags are spread over many warps.
  static constexpr int kIds = 128;
  ops::Pool op;

  __device__ int bags_in_tile(const ops::SegmentView& segment) const {
    const uint32_t* offsets = op.bags.lookups.offsets + segment.first_bag;
    const uint32_t mean = (offsets[segment.samples] - offsets[0]) / segment.samples;
    const int teams = kWarp >> ops::lane_bits_for(op.bags.lookups.shards[segment.shard].columns);
    const int bags = kIds / static_cast<int>(ops::min<uint32_t>(mean + 1, kGradientGroup));
    return ops::min(divide_up(bags, teams) * teams, kWarp);
  }
  __device__ int64_t tiles(int group) const {
    const ops::SegmentView& segment = op.bags.segments[group];
    const int64_t bags = op.end_of(group) - op.slice.begin(segment.samples);
    return bags > 0 ? divide_up(bags, bags_in_tile(segment)) : 0;
  }

  __device__ void operator()(int group, uint32_t tile) const {
    const ops::SegmentView& segment = op.bags.segments[group];
    const int size = bags_in_tile(segment);
    const int64_t first = op.slice.begin(segment.samples) + tile * size;
    const auto bags = static_cast<int>(ops::min<int64_t>(op.end_of(group) - first, size));
    const ops::Stretch bag =
        lane_in_warp() < bags ? op.bags.ids_of(segment, first + lane_in_warp()) : ops::Stretch{};
    LaneValues<const float*, struct Rests> rests;
    LaneValues<std::byte*, struct Targets> targets;
    rests.set(bag.is_long() ? op.bags.rest_of(segment, bag) : nullptr);
    targets.set(lane_in_warp() < bags ? op.outputs.segments[group][first + lane_in_warp()]
                                      : nullptr);
    RowSums sums(bag.begin, bag.first_group(), TableRows(op));

    const ops::ShardView& shard = op.bags.lookups.shards[segment.shard];
    const int width = shard.columns;
    const DataType type = shard.type, output_type = shard.output_type;
    const Teams teams{ops::lane_bits_for(width)};
    for (Round round{teams, 0, bags}; round.first < bags; round.first += teams.count()) {
      for (int start = 0; start < width; start += teams.stride()) {
        const Columns columns = teams.columns(type, width % 4 == 0, start, width);
        const ops::Vec4 sum = sums.sum(round, columns);
        const float* rest = round.of_item(rests);
        columns.as(output_type, true).store(round.of_item(targets), with_rest(sum, rest, columns));
      }
    }
  }
};

struct GatherTiles {
  static constexpr int kDepth = 4;
  ops::Gather op;

  __device__ int64_t tiles(int) const { return divide_up(items_of(op.grid), kWarp); }

  __device__ void operator()(int, uint32_t tile) const {
    const int64_t i = tile * kWarp + lane_in_warp();
    ops::Use use{.shard = -1};
    if (i < items_of(op.grid)) use = ops::same_bits<ops::Use>(load_16_bytes(op.lookups.uses + i));
    if (use.shard >= 0 && !op.writes(use)) use.shard = -1;
    LaneValues<const std::byte*, struct Sources> from;
    LaneValues<std::byte*, struct Targets> to;
    LaneValues<float, struct Scales> scales;
    from.set(use.shard >= 0 ? op.lookups.addresses[i] : nullptr);
    to.set(use.shard >= 0 ? ops::row_of(op.outputs, use) : nullptr);
    scales.set(use.scale);
    for_shards(use.shard, [&](int s, int first, int end) {
      const ops::ShardView& shard = op.lookups.shards[s];
      const int width = shard.columns;
      const DataType type = shard.type, output_type = shard.output_type;
      const Teams teams{ops::lane_bits_for(width)};
      for (; first < end; first += kDepth * teams.count()) {
        for (int start = 0; start < width; start += teams.stride()) {
          const Columns columns = teams.columns(type, width % 4 == 0, start, width);
          Words loaded[kDepth];
#pragma unroll
          for (int k = 0; k < kDepth; ++k) {
            const Round round{teams, first + k * teams.count(), end};
            if (round.first < end) loaded[k] = columns.load(round.of_item(from));
          }
#pragma unroll
          for (int k = 0; k < kDepth; ++k) {
            const Round round{teams, first + k * teams.count(), end};
            if (round.first >= end) continue;
            // A sum of one term, so that -0 becomes 0 as on the CPU.
            const ops::Vec4 row = ops::Vec4{} + columns.widen(loaded[k]) * round.of_item(scales);
            columns.as(output_type, true).store(round.of_item(to), row);
          }
        }
      }
    });
  }
};

inline void run(const ops::SumBagGroups& op, Queue queue) {
  run_tiles(GroupTiles<ops::SumBagGroups, TableRows>{op},
            divide_up(op.grid.items, op.level == 0 ? 1 : kWarp), 1, queue);
}

inline void run(const ops::Pool& op, Queue queue) {
  run_tiles(PoolTiles{op}, divide_up(op.grid.items, PoolTiles::kIds / kGradientGroup),
            op.grid.groups, queue);
}

inline void run(const ops::Gather& op, Queue queue) {
  run_tiles(GatherTiles{op}, divide_up(op.grid.items, kWarp), 1, queue);
}

}  // namespace rowstow::ROWSTOW_GPU
