#pragma once

// On the owner: the forward pass. Each device has its own form of the hot operations, in
// cpu/simd_lookup.hpp and cuda/lookup.cuh, and both give the same bits.

#include "ops/groups.hpp"
#include "ops/vec4.hpp"

namespace rowstow::ops {

/// Microbatch `index` of `count`, for any number of samples.
struct Slice {
  int index = 0;
  int count = 1;

  ROWSTOW_HOST_DEVICE int64_t begin(int64_t samples) const { return bound(samples, index); }
  ROWSTOW_HOST_DEVICE int64_t end(int64_t samples) const { return bound(samples, index + 1); }
  int64_t longest(int64_t samples) const { return (samples + count - 1) / count; }

 private:
  ROWSTOW_HOST_DEVICE int64_t bound(int64_t samples, int i) const {
    return count == 1 ? samples * i : samples * i / count;
  }
};

ROWSTOW_HOST_DEVICE std::byte* row_of(const Matrices& matrices, const Use& use) {
  return matrices.segments[use.segment][use.row];
}

/// The bags of a rank's pooled segments.
struct Bags {
  Lookups lookups;
  const SegmentView* segments;
  /// Those of sequences follow them.
  int pooled_segments;
  /// The ids of each receive split; unused where a shard has one source.
  const uint32_t* recv_counts;
  /// False if every id counts once, so that a GPU need not read its Use.
  bool scaled;

  ROWSTOW_HOST_DEVICE Stretch ids_of(const SegmentView& segment, int64_t sample) const {
    const uint32_t* bounds = lookups.offsets + segment.first_bag + sample;
    return {segment.shard, bounds[0], bounds[1]};
  }
  /// A shard's ids are numbered as if those of all its sources lay together.
  ROWSTOW_HOST_DEVICE float* rest_of(const SegmentView& segment, Stretch bag) const {
    const ShardView& shard = lookups.shards[segment.shard];
    int64_t earlier = bag.begin - lookups.offsets[segment.split_first_bag];
    for (int source = 0; shard.sources > 1 && source < segment.source; ++source) {
      earlier += recv_counts[shard.first_recv_split + source];
    }
    return shard.group_sums + (earlier / kGradientGroup + 1) * shard.columns;
  }
};

/// By window of received ids: one level of the long bags' trees.
struct SumBagGroups {
  Grid grid;
  Bags bags;
  /// How many ids were received.
  const uint32_t* ids;
  int level;

  ROWSTOW_HOST_DEVICE bool is_needed() const { return has_level(bags.lookups.longest->bag, level); }
  ROWSTOW_HOST_DEVICE Node node(int64_t window) const {
    if (window * kGradientGroup >= *ids) return {};
    const Use use = bags.lookups.uses[window * kGradientGroup];
    if (use.segment >= bags.pooled_segments) return {};
    const SegmentView& segment = bags.segments[use.segment];
    const Stretch bag = bags.ids_of(segment, use.row);
    if (!bag.is_long()) return {};
    return node_in(bag, bags.rest_of(segment, bag), bags.lookups.shards[use.shard].columns, window,
                   level);
  }
};

/// By pooled segment and sample of the slice, once SumBagGroups has run.
struct Pool {
  Grid grid;
  Bags bags;
  Matrices outputs;
  Slice slice;

  /// The end of the slice's samples that have an output.
  ROWSTOW_HOST_DEVICE int64_t end_of(int segment) const {
    return min<int64_t>(slice.end(bags.segments[segment].samples), outputs.segments[segment].count);
  }
};

/// By received id: the rows of sequence features, whose segments follow the pooled ones.
struct Gather {
  Grid grid;
  Lookups lookups;
  Matrices outputs;
  int pooled_segments;

  ROWSTOW_HOST_DEVICE bool writes(const Use& use) const {
    return use.segment >= pooled_segments && use.row < outputs.segments[use.segment].count;
  }
};

/// By received id: the gradient of its weight over this shard's columns, before the update.
struct WeighGradients {
  static constexpr bool kWarpCooperative = true;
  Grid grid;
  Lookups lookups;
  Matrices gradients;
  float* weight_gradients;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t i, Lane lane) const {
    Vec4 products{};
    if (i >= 0) {
      const Use use = lookups.uses[i];
      const ShardView& shard = lookups.shards[use.shard];
      const int columns = shard.weighted ? shard.columns : 0;
      for (int column = 4 * lane.index; column < columns; column += 4 * lane.count) {
        products =
            products +
            load_vec4(lookups.addresses[i], shard.type, column, columns - column) *
                load_vec4(row_of(gradients, use), shard.gradient_type, column, columns - column);
      }
    }
    const float dot = lane.sum(total(products));
    if (i >= 0 && lane.index == 0) weight_gradients[i] = dot;
  }
};

}  // namespace rowstow::ops
