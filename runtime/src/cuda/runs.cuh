#pragma once

// A GPU's de-duplication: CUB's sort, and then its scan over the first position of each key.

#include "cuda/launch.cuh"

namespace rowstow::ROWSTOW_GPU {

/// By id, up to the host's bound: numbers the ids, and gives those past the last no key.
struct NumberIds {
  ops::Grid grid;
  ops::Deduplicate sort;
  /// Null, or where the keys go in 32 bits.
  uint32_t* narrowed;

  __device__ void operator()(int, int64_t i, WarpLane) const {
    sort.positions[0][i] = static_cast<uint32_t>(i);
    const bool past = i >= *sort.count;
    if (narrowed != nullptr) {
      narrowed[i] = static_cast<uint32_t>(past ? sort.no_key : sort.keys[0][i]);
    } else if (past) {
      sort.keys[0][i] = sort.no_key;
    }
  }
};

/// By sorted position and one more, which ends the last run unless a keyless id does.
struct WriteRuns {
  ops::Grid grid;
  /// The first, unless it is null.
  SortedKeys<uint32_t> narrow;
  SortedKeys<uint64_t> wide;
  const uint32_t *positions, *earlier_heads;
  ops::Lookups lookups;
  uint64_t cached_keys;

  __device__ void operator()(int, int64_t i, WarpLane) const {
    narrow.keys != nullptr ? write(narrow, i) : write(wide, i);
  }

  template <class Key>
  __device__ void write(const SortedKeys<Key>& sorted, int64_t i) const {
    const Key key = sorted.at(i);
    const uint32_t head = sorted(i);
    const auto position = static_cast<uint32_t>(i);
    if (key == sorted.no_key) {
      if (head == 0) return;
      const uint32_t runs = i == 0 ? 0 : earlier_heads[i - 1] + sorted(i - 1);
      lookups.runs[runs] = {0, position, -1};
      *lookups.totals = {runs};
      return;
    }
    const uint32_t run = earlier_heads[i] + head - 1;
    lookups.order[i] = positions[i];
    if (key < cached_keys) lookups.run_of[i] = run;
    if (position % kGradientGroup == 0) lookups.window_runs[position / kGradientGroup] = run;
    if (head == 0) return;
    const int shard = lookups.uses[positions[i]].shard;
    lookups.runs[run] = {static_cast<int64_t>(key) - lookups.shards[shard].first_key, position,
                         shard};
  }
};

/// Returns the sorted keys, and fills in the positions and the heads.
template <class Key>
SortedKeys<Key> sort_ids(const ops::Deduplicate& op, Key* const (&keys)[2], WriteRuns& runs,
                         Queue queue) {
  const int side = op.max_count > 0 ? sort_pairs(op, keys, queue.stream) : 0;
  const SortedKeys<Key> sorted{keys[side], op.max_count, static_cast<Key>(op.no_key)};
  if (op.max_count > 0) count_heads(sorted, op.positions[1 - side], op.workspace, queue.stream);
  runs.positions = op.positions[side];
  runs.earlier_heads = op.positions[1 - side];
  return sorted;
}

inline void run(const ops::Deduplicate& op, Queue queue) {
  const NamedRange<ops::Deduplicate> range;
  auto* narrowed = op.no_key <= UINT32_MAX ? reinterpret_cast<uint32_t*>(op.keys[1]) : nullptr;
  run(NumberIds{{op.max_count}, op, narrowed}, queue);
  WriteRuns runs{.grid = {op.max_count + 1}, .lookups = op.lookups, .cached_keys = op.cached_keys};
  if (narrowed != nullptr) {
    runs.narrow =
        sort_ids<uint32_t>(op, {narrowed, reinterpret_cast<uint32_t*>(op.keys[0])}, runs, queue);
  } else {
    runs.wide = sort_ids(op, op.keys, runs, queue);
  }
  run(runs, queue);
}

inline void run(const ops::Scan& op, Queue queue) {
  const NamedRange<ops::Scan> range;
  scan(op, queue.stream);
}

}  // namespace rowstow::ROWSTOW_GPU
