#pragma once

// The set-associative cache. Its rules are the functions here, so all devices make the same
// decisions; cuda/cache.cuh applies them with a warp for each set.
//
// A row has one true copy at any time. Batch b is fetched once batch b - depth - 1 is finished, so
// a line that a later batch has fetched is pinned, and no pin is ever released by hand. A row that
// finds its set all pinned is used in host memory. If a later batch then gives it a line while the
// first may still update it, the line is filled late: just before that batch's lookup.

#include "ops/views.hpp"
#include "rowstow/runtime/internal/numbers.hpp"

namespace rowstow::ops {

/// A row's set, and its tag: 1 + the number of its stretch of `set_count` rows.
struct CacheKey {
  int64_t set;
  uint32_t tag;
};

/// Each stretch is rotated by its own amount. So neighbours never collide, strides are spread, and
/// no set has more rows than its share.
ROWSTOW_HOST_DEVICE CacheKey cache_key(const ShardView& shard, int64_t row) {
  const auto sets = static_cast<uint64_t>(shard.set_count);
  const uint64_t stretch = static_cast<uint64_t>(row) / sets;
  return {static_cast<int64_t>((row + (mix(stretch) >> 8)) % sets),
          static_cast<uint32_t>(stretch + 1)};
}

/// Of a line that holds a row.
ROWSTOW_HOST_DEVICE int64_t row_in(const ShardView& shard, int64_t line, uint32_t tag) {
  const auto sets = static_cast<uint64_t>(shard.set_count);
  const uint64_t stretch = tag - 1;
  return static_cast<int64_t>(stretch * sets +
                              (line / kCacheWays + sets - (mix(stretch) >> 8) % sets) % sets);
}

/// The line that holds the row, or -1.
ROWSTOW_HOST_DEVICE int64_t find_line(const ShardView& shard, CacheKey key) {
  const uint32_t* tags = shard.tags + key.set * kCacheWays;
  int found = 0;
  for (int way = 0; way < kCacheWays; ++way) found |= tags[way] == key.tag ? way + 1 : 0;
  return found == 0 ? -1 : key.set * kCacheWays + found - 1;
}

ROWSTOW_HOST_DEVICE int64_t find_line(const ShardView& shard, int64_t row) {
  return shard.set_count == 0 ? -1 : find_line(shard, cache_key(shard, row));
}

ROWSTOW_HOST_DEVICE uint32_t filter_bit(int64_t row) { return 1U << (mix(row) & 31); }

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

/// The operations by cached run that start with a search for its line, and go on in `visit`.
template <class Op>
struct LineSearch {
  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t r, Lane) const {
    const Op& op = static_cast<const Op&>(*this);
    const Run run = op.lookups.runs[r];
    const ShardView& shard = op.lookups.shards[run.shard];
    const CacheKey key = cache_key(shard, run.row);
    op.visit(shard, r, key.set, find_line(shard, key));
  }
};

/// For a batch that is not yet to be fetched: marks the lines that it will want.
struct MarkLookahead : LineSearch<MarkLookahead> {
  Grid grid;
  Lookups lookups;
  uint32_t batch;

  ROWSTOW_HOST_DEVICE void visit(const ShardView& shard, int64_t, int64_t, int64_t line) const {
    if (line >= 0) shard.line_uses[line].wanted = batch;
  }
};

/// Pins a hit, and lists a miss under its set.
struct Probe : LineSearch<Probe> {
  Grid grid;
  Lookups lookups;
  /// By run: whether it was the first to miss in its set, and so acts for the set in Reserve.
  bool* leads;
  uint32_t batch;
  bool training;

  ROWSTOW_HOST_DEVICE void visit(const ShardView& shard, int64_t r, int64_t set,
                                 int64_t line) const {
    lookups.lines[r] = line;
    leads[r] = line < 0 && list(shard.misses + set * kCacheWays, ~static_cast<uint32_t>(r));
    if (line < 0) return;
    LineUse& use = shard.line_uses[line];
    use.stamp = 2 * batch + ((training && shard.trains) || use.dirty());
  }

 private:
  /// Each place keeps the larger entry and passes the other on, so the list ends up sorted whatever
  /// the order of the threads. Returns whether it was empty.
  ROWSTOW_HOST_DEVICE static bool list(uint32_t* entries, uint32_t entry) {
    for (int place = 0; place < kCacheWays; ++place) {
      const uint32_t old = atomic_max(entries + place, entry);
      if (old == 0) return place == 0;
      entry = min(entry, old);
    }
    return false;
  }
};

/// For a batch that goes ahead of the fetched ones: uses the lines that there are, and takes none.
/// Nothing is fetched until it is finished, so it needs no pins.
struct FindLines : LineSearch<FindLines> {
  Grid grid;
  Lookups lookups;
  bool training;

  ROWSTOW_HOST_DEVICE void visit(const ShardView& shard, int64_t r, int64_t, int64_t line) const {
    lookups.lines[r] = line;
    if (line >= 0 && training && shard.trains) shard.line_uses[line].stamp |= 1;
  }
};

/// By cached run: the run that leads a set gives lines to its misses, in row order.
struct Reserve {
  Grid grid;
  Lookups lookups;
  const bool* leads;
  Move* moves;
  uint32_t* late_runs;
  uint32_t batch, period;
  uint32_t depth, lookahead;
  bool training;

  /// The cache's policy. The way with the highest score goes first: an empty line; else the least
  /// recently used that no known batch wants; else the least recently used of all, since a line
  /// tells only the last batch that wants it. A pinned line scores 0.
  ROWSTOW_HOST_DEVICE uint64_t eviction_score(uint32_t tag, LineUse use, int way) const {
    const uint32_t age = use.age(batch);
    if (tag != 0 && age <= depth) return 0;
    const bool wanted = use.wanted - batch - 1 < lookahead;
    const uint64_t score = tag == 0 ? uint64_t{1} << 40 : wanted ? age : age + (uint64_t{1} << 32);
    return score * kCacheWays + (kCacheWays - 1 - way);
  }

  /// Moves the set's filters on to this period. Returns that of the rows which a batch in flight
  /// may be using in host memory.
  ROWSTOW_HOST_DEVICE uint32_t start_period(CacheSet& set) const {
    if (set.period != period) set = {period, 0, set.period + 1 == period ? set.overflowed : 0};
    return depth > 0 ? set.overflowed | set.overflowed_before : 0;
  }

  /// Gives a line, which had this tag and use, to a run.
  ROWSTOW_HOST_DEVICE Move take(const ShardView& shard, int64_t line, uint32_t tag, LineUse use,
                                uint32_t run, uint32_t maybe_in_use) const {
    const int64_t row = lookups.runs[run].row;
    const bool late = (maybe_in_use & filter_bit(row)) != 0;
    shard.tags[line] = cache_key(shard, row).tag;
    shard.line_uses[line] = {2 * batch + (training && shard.trains), batch};
    lookups.lines[run] = line;
    if (late) late_runs[atomic_add(&lookups.totals->late_fills, 1U)] = run;
    return {use.dirty() ? row_in(shard, line, tag) : -1, run, late};
  }

  /// Returns where the moves go.
  ROWSTOW_HOST_DEVICE uint32_t count(int shard, uint32_t taken, uint32_t evictions,
                                     uint32_t write_backs) const {
    ShardCounters& counts = lookups.counters[shard];
    atomic_add(&counts.misses, taken);
    if (evictions > 0) atomic_add(&counts.evictions, evictions);
    if (write_backs > 0) atomic_add(&counts.write_backs, write_backs);
    return atomic_add(&lookups.totals->moves, taken);
  }

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t r, Lane) const {
    if (!leads[r]) return;
    const Run leader = lookups.runs[r];
    const ShardView& shard = lookups.shards[leader.shard];
    const int64_t set = cache_key(shard, leader.row).set;
    const int64_t first_line = set * kCacheWays;
    const uint32_t maybe_in_use = start_period(shard.sets[set]);
    uint32_t* misses = shard.misses + first_line;
    Move made[kCacheWays];
    uint32_t taken = 0, evictions = 0, write_backs = 0;
    for (; taken < kCacheWays && misses[taken] != 0; ++taken) {
      uint64_t best = 0;
      for (int way = 0; way < kCacheWays; ++way) {
        best = max(best, eviction_score(shard.tags[first_line + way],
                                        shard.line_uses[first_line + way], way));
      }
      if (best == 0) break;
      const int64_t line = first_line + (kCacheWays - 1 - static_cast<int>(best % kCacheWays));
      evictions += shard.tags[line] != 0;
      made[taken] =
          take(shard, line, shard.tags[line], shard.line_uses[line], ~misses[taken], maybe_in_use);
      write_backs += made[taken].victim >= 0;
    }
    for (int way = 0; way < kCacheWays; ++way) misses[way] = 0;
    Move* to = moves + count(leader.shard, taken, evictions, write_backs);
    for (uint32_t i = 0; i < taken; ++i) to[i] = made[i];
  }
};

/// What a line's turn in MoveLines or FillLate copies.
struct LineCopy {
  int shard;
  int64_t line;
  /// The rows that it is written back to first, and is then filled from; -1 for neither.
  int64_t to_row, from_row;
};

template <class Op>
struct LineMover {
  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t i, Lane lane) const {
    const Op& op = static_cast<const Op&>(*this);
    const LineCopy copy = op.copy_of(i);
    const ShardView& shard = op.lookups.shards[copy.shard];
    if (copy.to_row >= 0) copy_line(shard, shard.home, copy.to_row, shard.cache, copy.line, lane);
    if (copy.from_row >= 0)
      copy_line(shard, shard.cache, copy.line, shard.home, copy.from_row, lane);
  }
};

/// By move: writes the victim back, and fills the line unless that must wait.
struct MoveLines : LineMover<MoveLines> {
  Grid grid;
  Lookups lookups;
  const Move* moves;

  ROWSTOW_HOST_DEVICE LineCopy copy_of(int64_t m) const {
    const Move move = moves[m];
    const Run run = lookups.runs[move.run];
    return {run.shard, lookups.lines[move.run], move.victim, move.late ? -1 : run.row};
  }
};

/// By late fill. It may be repeated at any time before the batch's lookup.
struct FillLate : LineMover<FillLate> {
  Grid grid;
  Lookups lookups;
  const uint32_t* late_runs;
  /// Copies the other way, after a batch that went ahead has updated the lines.
  bool back = false;

  ROWSTOW_HOST_DEVICE LineCopy copy_of(int64_t i) const {
    const Run run = lookups.runs[late_runs[i]];
    return {run.shard, lookups.lines[late_runs[i]], back ? run.row : -1, back ? -1 : run.row};
  }
};

/// By sorted position of a cached id: points it at its line, or counts its row as an overflow.
struct PointAtLines {
  Grid grid;
  Lookups lookups;
  /// Whether later batches may be fetched while this one uses rows in host memory.
  bool filters;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t position, Lane) const {
    const uint32_t r = lookups.run_of[position];
    const int64_t line = lookups.lines[r];
    const Run run = lookups.runs[r];
    const ShardView& shard = lookups.shards[run.shard];
    if (line >= 0) lookups.addresses[lookups.order[position]] = shard.weights_in(shard.cache, line);
    if (line >= 0 || position != run.begin) return;
    ShardCounters& counts = lookups.counters[run.shard];
    atomic_add(&counts.misses, 1U);
    atomic_add(&counts.overflows, 1U);
    atomic_add(&counts.overflow_lookups, lookups.runs[r + 1].begin - run.begin);
    if (filters)
      atomic_or(&shard.sets[cache_key(shard, run.row).set].overflowed, filter_bit(run.row));
  }
};

}  // namespace rowstow::ops
