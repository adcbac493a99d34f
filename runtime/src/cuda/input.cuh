#pragma once

// A GPU's form of the operations on a batch's ids: a lane for each id, however long its bag is.
//
// To sort a table's ids by block and keep their order, they are cut into *chunks*. The scan that
// turns lengths into offsets also turns each block's count in each chunk into that chunk's first
// index.

#include "cuda/launch.cuh"

namespace rowstow::ROWSTOW_GPU {

/// The bag that holds an id, among `bags` whose bounds start at `offsets`.
__device__ inline uint32_t bag_of(const uint32_t* offsets, uint32_t bags, uint32_t id) {
  return ops::partition_point(bags - 1, [&](uint32_t bag) { return offsets[bag + 1] <= id; });
}

/// One feature of a sound batch.
struct FeatureChunks {
  const ops::Inputs& in;
  int index;
  const ops::FeatureView& feature = in.features[index];
  const ops::TableView& table = in.tables[feature.table];
  uint32_t begin = in.offsets[feature.first_bag];

  __device__ bool is_whole() const { return table.blocks == 1 && !in.drops_padding(feature); }
  __device__ bool drops(int64_t id) const {
    return in.drops_padding(feature) && id == table.padding;
  }
  __device__ uint32_t end() const { return in.offsets[feature.first_bag + feature.samples]; }
  /// No two chunks of a table share one, even if they are of different features.
  __device__ uint32_t counter_of(int block, int64_t chunk) const {
    const uint32_t earlier =
        (begin - in.offsets[table.first_bag]) / kChunkIds + (index - table.first_feature);
    return table.first_chunk + block * table.chunks + earlier + static_cast<uint32_t>(chunk);
  }
};

__device__ inline bool is_sound(const ops::ErrorFlags* errors) {
  return errors->in_offsets == 0 && errors->refusing == 0;
}

/// A tile is 32 bags of a feature that is sent whole, and else 32 ids.
struct CountTiles {
  ops::CountIds op;

  __device__ int64_t tiles(int f) const {
    const FeatureChunks ids{op.in, f};
    if (ids.table.deduplicated) return 0;
    if (ids.is_whole()) return divide_up(ids.feature.samples, kWarp);
    return is_sound(op.errors) ? divide_up(ids.end() - ids.begin, kWarp) : 0;
  }

  __device__ void operator()(int f, uint32_t tile) const {
    const ops::Inputs& in = op.in;
    const FeatureChunks ids{in, f};
    const ops::TableView& table = ids.table;
    const auto item = static_cast<uint32_t>(tile * kWarp + lane_in_warp());
    if (ids.is_whole()) return op(f, item, ops::OnlyLane{});
    if (ids.begin + item >= ids.end()) return;
    const int64_t id = in.ids[ids.begin + item];
    if (ids.drops(id)) return;
    const int block = in.block_of(table, ops::Inputs::position_of(table, id));
    const uint32_t bag = ids.feature.split_bag + bag_of(in.offsets + ids.feature.first_bag,
                                                        ids.feature.samples, ids.begin + item);
    const ops::SendSplit* splits = in.send_splits + table.first_split + block * table.column_parts;
    for (int part = 0; part < table.column_parts; ++part)
      ops::atomic_add(op.lengths + splits[part].first_bag + bag, 1U);
    ops::atomic_add(op.lengths + ids.counter_of(block, item / kChunkIds), 1U);
  }
};

/// A tile is a chunk.
struct RouteTiles {
  ops::RouteIds op;

  __device__ int64_t tiles(int f) const {
    const FeatureChunks ids{op.in, f};
    return ids.table.deduplicated || !is_sound(op.errors)
               ? 0
               : divide_up(ids.end() - ids.begin, kChunkIds);
  }

  __device__ void operator()(int f, uint32_t chunk) const {
    const ops::Inputs& in = op.in;
    const FeatureChunks ids{in, f};
    const ops::TableView& table = ids.table;
    const uint32_t begin = ids.begin + static_cast<uint32_t>(chunk) * kChunkIds;
    const uint32_t end = ops::min(begin + kChunkIds, ids.end());
    for (uint32_t first = begin; first < end; first += kWarp) {
      const uint32_t i = first + lane_in_warp();
      const int64_t id = in.ids[ops::min(i, end - 1)];
      const bool dropped = ids.drops(id);
      const int64_t position = ops::Inputs::position_of(table, id);
      const int block = i < end && !dropped ? in.block_of(table, position) : -1;
      const uint32_t index = ids.is_whole() ? i - ids.begin : index_in_block(ids, chunk, block);
      if (i < end && dropped) op.drop(table, i);
      if (block < 0) continue;
      const uint32_t* sent =
          op.sent_offsets +
          in.send_splits[table.first_split + block * table.column_parts].first_bag;
      op.send(table, ids.feature, i, position,
              {block, sent[ids.feature.split_bag] - sent[0] + index});
    }
  }

 private:
  /// Among the feature's ids of that block. The chunk's count runs down as its ids are placed.
  __device__ uint32_t index_in_block(const FeatureChunks& ids, int64_t chunk, int block) const {
    const unsigned peers = match(block);
    const uint32_t counter = ids.counter_of(block, chunk);
    const bool leads = block >= 0 && lowest_bit(peers) == lane_in_warp();
    const uint32_t left =
        shuffle(leads ? ops::atomic_add(op.lengths + counter, 0U - count_bits(peers)) : 0,
                lowest_bit(peers));
    if (block < 0) return 0;
    return op.sent_offsets[counter + 1] - op.sent_offsets[ids.counter_of(block, 0)] - left +
           count_bits(peers & lanes_before());
  }
};

/// A tile is 32 ids of a segment.
struct DescribeTiles {
  ops::DescribeIds op;

  __device__ int64_t tiles(int group) const {
    const ops::SegmentView& segment = op.segments[op.first_segment + group];
    const uint32_t* offsets = op.lookups.offsets + segment.first_bag;
    return divide_up(offsets[segment.samples] - offsets[0], kWarp);
  }

  __device__ void operator()(int group, uint32_t tile) const {
    const ops::DescribeIds::Shared in = op.shared(group);
    const uint32_t* offsets = op.lookups.offsets + in.segment.first_bag;
    const uint32_t i = offsets[0] + static_cast<uint32_t>(tile * kWarp) + lane_in_warp();
    if (i >= offsets[in.segment.samples]) return;
    op.describe(in, in.segment.sequence ? 0 : bag_of(offsets, in.segment.samples, i), i, i + 1);
  }
};

inline void run(const ops::CountIds& op, Queue queue) {
  if (op.zeroed > 0)
    check(cudaMemsetAsync(op.lengths, 0, 4 * op.zeroed, queue.stream), "cudaMemsetAsync");
  const int64_t items = std::max(op.grid.items, op.zeroed > 0 ? op.max_ids : 0);
  run_tiles(CountTiles{op}, divide_up(items, kWarp), op.grid.groups, queue);
}

inline void run(const ops::RouteIds& op, Queue queue) {
  run_tiles(RouteTiles{op}, divide_up(op.max_ids, kChunkIds), op.grid.groups, queue);
}

inline void run(const ops::DescribeIds& op, Queue queue) {
  run_tiles(DescribeTiles{op}, divide_up(op.max_ids, kWarp), op.grid.groups, queue);
}

}  // namespace rowstow::ROWSTOW_GPU
