#pragma once

// The order in which every device adds up a bag's rows, or a row's gradients.
//
// The terms are added one by one in *groups* of kGradientGroup. The sum is the first group's plus
// the *rest*: the later groups' sums, added in a tree that has kGradientGroup children to a node.
// With groups of 2, the terms a to g give (a+b) + (((c+d) + (e+f)) + g). So the longest chain of
// loads grows with the logarithm of the terms.
//
// A *window* is kGradientGroup neighbouring positions. At most one later group starts in each, so
// the window gives that group's sum its place. The tree is added in place, a level in each launch,
// and leaves the rest where the second group's sum was.

#include "ops/views.hpp"

namespace rowstow::ops {

/// Some terms of one bag or run, by position.
struct Stretch {
  int shard;
  uint32_t begin, end;

  ROWSTOW_HOST_DEVICE bool is_long() const { return end - begin > kGradientGroup; }
  ROWSTOW_HOST_DEVICE uint32_t first_group() const {
    return min<uint32_t>(end - begin, kGradientGroup);
  }
};

/// Lanes that share a row on a GPU, as a power of two: the most that leave few of them idle. Each
/// moves 4 columns at a time. Row-wise Adagrad's squares are added by column modulo 4 times the
/// lanes, and then by halving.
ROWSTOW_HOST_DEVICE int lane_bits_for(int columns) {
  const int vectors = (columns + 3) / 4;
  int bits = 5;
  while (bits > 1 && 6 * vectors < 5 * ((((vectors - 1) >> bits) + 1) << bits)) --bits;
  return vectors > 1 ? bits : 0;
}

/// The sums that one window adds at a level of the tree.
struct Node {
  /// Null if the window has none. At level 0 its terms are positions; above, they are earlier sums
  /// from `sum` onwards, `stride` floats apart.
  float* sum;
  Stretch terms;
  int64_t stride;
};

/// How many windows lie between the children of a node above level 0.
ROWSTOW_HOST_DEVICE int64_t child_distance(int level) {
  int64_t windows = 1;
  for (; level > 1; --level) windows *= kGradientGroup;
  return windows;
}

/// Whether the tree of this many terms has the level.
ROWSTOW_HOST_DEVICE bool has_level(int64_t terms, int level) {
  return terms > kGradientGroup * (level == 0 ? 1 : 1 + child_distance(level));
}

/// Of the bag or run `all`, whose rest is kept at `rest` and which holds the window's first
/// position.
ROWSTOW_HOST_DEVICE Node node_in(Stretch all, float* rest, int columns, int64_t window, int level) {
  const int64_t later =
      (window * kGradientGroup - all.begin + kGradientGroup - 1) / kGradientGroup - 1;
  const int64_t count = (all.end - all.begin - 1) / kGradientGroup;
  if (later < 0 || later >= count) return {};
  float* sum = rest + later * columns;
  if (level == 0) {
    const auto begin = static_cast<uint32_t>(all.begin + (later + 1) * kGradientGroup);
    return {sum, {all.shard, begin, min(begin + kGradientGroup, all.end)}};
  }
  const int64_t distance = child_distance(level);
  const int64_t children = min<int64_t>((count - later + distance - 1) / distance, kGradientGroup);
  if (later % (distance * kGradientGroup) != 0 || children == 1) return {};
  return {sum, {all.shard, 0, static_cast<uint32_t>(children)}, distance * columns};
}

}  // namespace rowstow::ops
