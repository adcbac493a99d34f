#pragma once

// On the owner: the forward pass. The CPU has SIMD versions that give the same bits.

#include "ops/vec4.hpp"
#include "ops/views.hpp"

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

/// Σ scale × row over the terms in [begin, end), in order. Four are loaded before any is added, to
/// keep a GPU's memory system busy.
template <class Term>
ROWSTOW_HOST_DEVICE Vec4 sum_terms(uint32_t begin, uint32_t end, Term term) {
  Vec4 sum{};
  for (; begin + 4 <= end; begin += 4) {
    const Vec4 a = term(begin), b = term(begin + 1), c = term(begin + 2), d = term(begin + 3);
    sum = sum + a + b + c + d;
  }
  for (; begin < end; ++begin) sum = sum + term(begin);
  return sum;
}

/// By pooled segment and sample of the slice.
struct Pool {
  Grid grid;
  Lookups lookups;
  const SegmentView* segments;
  Matrices outputs;
  Slice slice;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int group, int64_t item, Lane lane) const {
    const SegmentView segment = segments[group];
    const int64_t sample = slice.begin(segment.samples) + item;
    const Rows target = outputs.segments[group];
    if (sample >= slice.end(segment.samples) || sample >= target.count) return;
    const ShardView& shard = lookups.shards[segment.shard];
    const uint32_t begin = lookups.offsets[segment.first_bag + sample];
    const uint32_t end = lookups.offsets[segment.first_bag + sample + 1];
    const int columns = shard.columns;
    for (int column = 4 * lane.index; column < columns; column += 4 * lane.count) {
      const Vec4 sum = with_format(shard.type, columns % 4 == 0, [&](auto format) {
        return sum_terms(begin, end, [&](uint32_t i) {
          return format.load(lookups.addresses[i], column, columns - column) *
                 lookups.uses[i].scale;
        });
      });
      store_vec4(target[sample], shard.output_type, column, columns - column, sum);
    }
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

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t i, Lane lane) const {
    const Use use = lookups.uses[i];
    const std::byte* row = lookups.addresses[i];
    const ShardView& shard = lookups.shards[use.shard];
    if (!writes(use)) return;
    const int columns = shard.columns;
    for (int column = 4 * lane.index; column < columns; column += 4 * lane.count) {
      store_vec4(row_of(outputs, use), shard.output_type, column, columns - column,
                 load_vec4(row, shard.type, column, columns - column) * use.scale);
    }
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
