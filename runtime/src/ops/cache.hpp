#pragma once

// The set-associative cache. Every device runs this one source, so all make the same decisions.
//
// A row has one true copy at any time. Batch b is fetched once batch b - depth - 1 is finished, so
// a line that a later batch has fetched is pinned, and no pin is ever released by hand. A row that
// finds its set all pinned is used in host memory. If a later batch then gives it a line while the
// first may still update it, the line is filled late: just before that batch's lookup.

#include "ops/views.hpp"
#include "rowstow/runtime/internal/numbers.hpp"

namespace rowstow::ops {

/// Each stretch of `set_count` rows is rotated by its own amount. So neighbours never collide,
/// strides are spread, and no set has more rows than its share.
ROWSTOW_HOST_DEVICE int64_t set_of(const ShardView& shard, int64_t row) {
  const auto sets = static_cast<uint64_t>(shard.set_count);
  const auto bits = static_cast<uint64_t>(row);
  return static_cast<int64_t>((bits + (mix(bits / sets) >> 8)) % sets);
}

/// The line that holds the row, or -1.
ROWSTOW_HOST_DEVICE int64_t find_line(const ShardView& shard, int64_t set, int64_t row) {
  struct alignas(16) TagPair {
    int64_t first, second;
  };
  const auto* tags = reinterpret_cast<const TagPair*>(shard.tags + set * kCacheWays);
  int found = 0;
  for (int pair = 0; pair < kCacheWays / 2; ++pair) {
    const TagPair two = tags[pair];
    found |= (two.first == row + 1 ? 2 * pair + 1 : 0) | (two.second == row + 1 ? 2 * pair + 2 : 0);
  }
  return found == 0 ? -1 : set * kCacheWays + found - 1;
}

ROWSTOW_HOST_DEVICE int64_t find_line(const ShardView& shard, int64_t row) {
  return shard.set_count == 0 ? -1 : find_line(shard, set_of(shard, row), row);
}

template <class Lane>
ROWSTOW_HOST_DEVICE void copy_line(const ShardView& shard, RowStorage to, int64_t to_index,
                                   RowStorage from, int64_t from_index, Lane lane) {
  copy_bytes(shard.weights_in(to, to_index), shard.weights_in(from, from_index), shard.row_bytes,
             lane);
  copy_bytes(shard.state_in(to, to_index), shard.state_in(from, from_index), shard.state_floats * 4,
             lane);
}

/// A line that changes hands.
struct Move {
  /// The row to write back first, or -1.
  int64_t victim;
  uint32_t run;
  bool late;
};

/// By cached run of a batch that is not yet to be fetched: marks the lines that it will want.
struct MarkLookahead {
  Grid grid;
  Lookups lookups;
  uint32_t batch;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t r, Lane) const {
    const Run run = lookups.runs[r];
    const ShardView& shard = lookups.shards[run.shard];
    const int64_t line = find_line(shard, run.row);
    if (line >= 0) shard.line_uses[line].wanted = static_cast<uint16_t>(batch);
  }
};

/// In the list of a set's misses: no earlier run, or a run that hit.
inline constexpr int32_t kEndOfMisses = -1, kHit = -2;

/// By cached run: pins a hit, and lists a miss under its set.
struct Probe {
  Grid grid;
  Lookups lookups;
  int32_t* earlier_miss;
  uint32_t batch;
  bool training;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t r, Lane) const {
    const Run run = lookups.runs[r];
    const ShardView& shard = lookups.shards[run.shard];
    const int64_t set = set_of(shard, run.row);
    const int64_t line = find_line(shard, set, run.row);
    lookups.lines[r] = line;
    if (line < 0) {
      earlier_miss[r] = atomic_exchange(&shard.sets[set].misses, static_cast<int32_t>(r) + 1) - 1;
      return;
    }
    earlier_miss[r] = kHit;
    shard.line_uses[line].used = batch;
    if (training && shard.trains) shard.line_uses[line].dirty = true;
  }
};

/// By cached run: the run that ends a set's list gives lines to all its misses, in row order.
struct Reserve {
  Grid grid;
  Lookups lookups;
  const int32_t* earlier_miss;
  Move* moves;
  uint32_t* late_runs;
  uint32_t batch, period;
  uint32_t depth, lookahead;
  bool training;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t r, Lane) const {
    if (earlier_miss[r] != kEndOfMisses) return;
    const int s = lookups.runs[r].shard;
    const ShardView& shard = lookups.shards[s];
    const int64_t set_index = set_of(shard, lookups.runs[r].row);
    CacheSet set = shard.sets[set_index];
    if (set.period != period) {
      set = {set.misses, period, 0, set.period + 1 == period ? set.overflowed : 0};
    }
    const uint32_t maybe_in_use = depth > 0 ? set.overflowed | set.overflowed_before : 0;

    // The list is in the order in which threads arrived. No more than a set's worth can be placed.
    int32_t first[kCacheWays];
    int kept = 0;
    uint32_t misses = 0;
    for (int32_t run = set.misses - 1; run != kEndOfMisses; run = earlier_miss[run], ++misses) {
      if (kept == kCacheWays && run > first[kept - 1]) continue;
      int at = kept < kCacheWays ? kept++ : kept - 1;
      for (; at > 0 && first[at - 1] > run; --at) first[at] = first[at - 1];
      first[at] = run;
    }

    ShardCounters counted{};
    int placed = 0;
    for (; placed < kept; ++placed) {
      const int64_t line = choose_victim(shard, set_index);
      if (line < 0) break;
      take(shard, line, first[placed], maybe_in_use, counted);
    }
    counted.overflows = misses - placed;
    for (int32_t run = set.misses - 1; counted.overflows > 0 && run != kEndOfMisses;
         run = earlier_miss[run]) {
      if (lookups.lines[run] >= 0) continue;
      set.overflowed |= filter_bit(lookups.runs[run].row);
      counted.overflow_lookups += lookups.runs[run + 1].begin - lookups.runs[run].begin;
    }
    set.misses = 0;
    shard.sets[set_index] = set;

    ShardCounters& counts = lookups.counters[s];
    atomic_add(&counts.misses, misses);
    if (counted.evictions > 0) atomic_add(&counts.evictions, counted.evictions);
    if (counted.write_backs > 0) atomic_add(&counts.write_backs, counted.write_backs);
    if (counted.overflows == 0) return;
    atomic_add(&counts.overflows, counted.overflows);
    atomic_add(&counts.overflow_lookups, counted.overflow_lookups);
  }

 private:
  ROWSTOW_HOST_DEVICE static uint32_t filter_bit(int64_t row) { return 1U << (mix(row) & 31); }

  /// An empty line; else the least recently used that no known batch wants; else the least
  /// recently used of all, since a line tells only the last batch that wants it. -1 if all are
  /// pinned.
  ROWSTOW_HOST_DEVICE int64_t choose_victim(const ShardView& shard, int64_t set) const {
    uint64_t best = 0;
    for (int way = 0; way < kCacheWays; ++way) {
      const LineUse use = shard.line_uses[set * kCacheWays + way];
      const uint32_t age = batch - use.used;
      const uint32_t wanted_in = static_cast<uint16_t>(use.wanted - batch);
      uint64_t score = wanted_in - 1 < lookahead ? age : age + (uint64_t{1} << 32);
      if (age <= depth) score = 0;
      if (shard.tags[set * kCacheWays + way] == 0) score = uint64_t{1} << 40;
      score = score * kCacheWays + (kCacheWays - 1 - way);
      best = score > best ? score : best;
    }
    if (best < kCacheWays) return -1;
    return set * kCacheWays + (kCacheWays - 1 - static_cast<int>(best % kCacheWays));
  }

  ROWSTOW_HOST_DEVICE void take(const ShardView& shard, int64_t line, int32_t run,
                                uint32_t maybe_in_use, ShardCounters& counted) const {
    const int64_t row = lookups.runs[run].row;
    const int64_t evicted = shard.tags[line] - 1;
    const bool dirty = shard.line_uses[line].dirty;
    const bool late = (maybe_in_use & filter_bit(row)) != 0;
    counted.evictions += evicted >= 0;
    counted.write_backs += dirty;
    shard.tags[line] = row + 1;
    shard.line_uses[line] = {batch, static_cast<uint16_t>(batch), training && shard.trains};
    lookups.lines[run] = line;
    const auto index = static_cast<uint32_t>(run);
    moves[atomic_add(&lookups.totals->moves, 1U)] = {dirty ? evicted : -1, index, late};
    if (late) late_runs[atomic_add(&lookups.totals->late_fills, 1U)] = index;
  }
};

/// By move: writes the victim back, and fills the line unless that must wait.
struct MoveLines {
  /// The host link bounds it, so it leaves most of a GPU to the step that is running.
  static constexpr bool kBackground = true;
  Grid grid;
  Lookups lookups;
  const Move* moves;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t m, Lane lane) const {
    const Move move = moves[m];
    const Run run = lookups.runs[move.run];
    const ShardView& shard = lookups.shards[run.shard];
    const int64_t line = lookups.lines[move.run];
    if (move.victim >= 0) copy_line(shard, shard.home, move.victim, shard.cache, line, lane);
    if (!move.late) copy_line(shard, shard.cache, line, shard.home, run.row, lane);
  }
};

/// By cached run of a batch that goes ahead of the fetched ones: uses the lines that there are, and
/// takes none. Nothing is fetched until it is finished, so it needs no pins.
struct FindLines {
  Grid grid;
  Lookups lookups;
  bool training;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t r, Lane) const {
    const Run run = lookups.runs[r];
    const ShardView& shard = lookups.shards[run.shard];
    const int64_t line = lookups.lines[r] = find_line(shard, run.row);
    if (line >= 0) {
      if (training && shard.trains) shard.line_uses[line].dirty = true;
      return;
    }
    ShardCounters& counts = lookups.counters[run.shard];
    atomic_add(&counts.misses, 1U);
    atomic_add(&counts.overflows, 1U);
    atomic_add(&counts.overflow_lookups, lookups.runs[r + 1].begin - run.begin);
  }
};

/// By late fill. It may be repeated at any time before the batch's lookup.
struct FillLate {
  static constexpr bool kBackground = true;
  Grid grid;
  Lookups lookups;
  const uint32_t* late_runs;
  /// Copies the other way, after a batch that went ahead has updated the lines.
  bool back = false;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t i, Lane lane) const {
    const Run run = lookups.runs[late_runs[i]];
    const ShardView& shard = lookups.shards[run.shard];
    const int64_t line = lookups.lines[late_runs[i]];
    if (back) {
      copy_line(shard, shard.home, run.row, shard.cache, line, lane);
    } else {
      copy_line(shard, shard.cache, line, shard.home, run.row, lane);
    }
  }
};

/// By sorted position of a cached id: points it at its line.
struct PointAtLines {
  Grid grid;
  Lookups lookups;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t position, Lane) const {
    const uint32_t run = lookups.run_of[position];
    const int64_t line = lookups.lines[run];
    const ShardView& shard = lookups.shards[lookups.runs[run].shard];
    if (line >= 0) lookups.addresses[lookups.order[position]] = shard.weights_in(shard.cache, line);
  }
};

}  // namespace rowstow::ops
