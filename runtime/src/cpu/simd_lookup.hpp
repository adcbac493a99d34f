// The forward pass.
// Highway includes it once for each instruction set, so its guard toggles.

#if defined(ROWSTOW_SIMD_LOOKUP_HPP) == defined(HWY_TARGET_TOGGLE)
#ifdef ROWSTOW_SIMD_LOOKUP_HPP
#undef ROWSTOW_SIMD_LOOKUP_HPP
#else
#define ROWSTOW_SIMD_LOOKUP_HPP
#endif

#include <hwy/highway.h>

#include <algorithm>

#include "cpu/simd_rows.hpp"

HWY_BEFORE_NAMESPACE();
namespace rowstow::cpu::HWY_NAMESPACE {

// NOLINTBEGIN(misc-definitions-in-headers): only simd.cpp includes it

/// `rest` is null unless the terms are the first group of a long bag.
HWY_INLINE void write_output(const ops::ShardView& shard, const Rows& rows, uint32_t begin,
                             uint32_t end, const float* rest, void* output) {
  if (shard.output_type == kFp32) {
    sum(shard.type, rows, begin, end, 0, shard.columns, static_cast<float*>(output));
    if (rest != nullptr) add_rest(rest, shard.columns, static_cast<float*>(output));
    return;
  }
  for (int first = 0; first < shard.columns; first += kBlock) {
    HWY_ALIGN float sums[kBlock];
    const int stop = std::min(first + kBlock, shard.columns);
    sum(shard.type, rows, begin, end, first, stop, sums);
    if (rest != nullptr) add_rest(rest + first, stop - first, sums);
    narrow(sums, shard.output_type, stop - first, static_cast<uint16_t*>(output) + first);
  }
}

void sum_bag_groups(const ops::SumBagGroups& op, int, int64_t begin, int64_t end) {
  const ops::Lookups& lookups = op.bags.lookups;
  sum_level(op, lookups.shards, begin, end,
            [&](const ops::Node& node, const ops::ShardView& shard) HWY_ATTR {
              sum(shard.type, Rows(lookups, shard.row_bytes, *op.ids), node.terms.begin,
                  node.terms.end, 0, shard.columns, node.sum);
            });
}

void pool(const ops::Pool& op, int group, int64_t first_item, int64_t end_item) {
  const ops::Bags bags = op.bags;
  const ops::SegmentView segment = bags.segments[group];
  const ops::ShardView& shard = bags.lookups.shards[segment.shard];
  const Rows rows(bags.lookups, shard.row_bytes,
                  bags.lookups.offsets[segment.first_bag + segment.samples]);
  const ops::Rows target = op.outputs.segments[group];
  const int64_t first = op.slice.begin(segment.samples);
  const int64_t end = std::min(first + end_item, op.end_of(group));
  for (int64_t sample = first + first_item; sample < end; ++sample) {
    const ops::Stretch bag = bags.ids_of(segment, sample);
    write_output(shard, rows, bag.begin, bag.begin + bag.first_group(),
                 bag.is_long() ? bags.rest_of(segment, bag) : nullptr, target[sample]);
  }
}

void gather(const ops::Gather& op, int, int64_t begin, int64_t end) {
  for (auto i = static_cast<uint32_t>(begin); i < end; ++i) {
    const ops::Use use = op.lookups.uses[i];
    const ops::ShardView& shard = op.lookups.shards[use.shard];
    if (!op.writes(use)) continue;
    write_output(shard, Rows(op.lookups, shard.row_bytes, *op.grid.count), i, i + 1, nullptr,
                 ops::row_of(op.outputs, use));
  }
}

// NOLINTEND(misc-definitions-in-headers)

}  // namespace rowstow::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
