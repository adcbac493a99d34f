#pragma once

// On the owner: which ids of a pruned table have a row, and what each id has been worth.
//
// The ids and rows of a table are cut into buckets, and an id only uses rows of its bucket. With 6
// ids and 3 rows in a bucket, the map [2 0 2 2 1 2] gives row 0 to the second id and row 1 to the
// fifth; the other four share row 2. An id's *worth* is its decayed count, or its sum of scores.
//
// A position is an id's place in the table's scrambled order, counted from the shard's first. All
// sums are integers, so they do not depend on the order of adding, the device or the plan.

#include "ops/requests.hpp"
#include "ops/rows.hpp"
#include "rowstow/runtime/scores.hpp"

namespace rowstow::ops {

/// What one occurrence adds to a utility; the low bits keep what decay leaves of it.
inline constexpr uint32_t kOccurrence = 16;
/// Utilities stop here, far enough from overflow for all threads of a GPU to overshoot at once.
inline constexpr uint32_t kMaxUtility = 1U << 31;
inline constexpr int kDecayBits = 16;
inline constexpr int kWorthBins = 256;

/// Four bins for each doubling. Ids in one bin are equal, so noise does not move rows.
ROWSTOW_HOST_DEVICE int bin_of(uint64_t worth) {
  const int shift = bit_width(worth | 4) - 3;
  return 4 * shift + static_cast<int>(worth >> shift);
}

/// One shard's. Column shards of one row block keep equal copies.
struct RemapTable {
  // By position: the index of its row in its bucket, and its sums. Null where there are none.
  uint8_t* map;
  uint32_t* utilities;
  uint64_t* scores;
  /// By row: whether the last reassignment gave it to another id.
  bool* fresh;

  Buckets buckets;
  RowMap order;
  int64_t first_bucket, bucket_count, first_position, positions;
  int64_t interval, sample_interval;
  FirstValues first_values;
  /// In units of 2^-kDecayBits.
  uint32_t decay;
  bool by_scores;

  /// The shard starts with a bucket, so counting from its start gives the same buckets.
  ROWSTOW_HOST_DEVICE int64_t row_of(int64_t position) const {
    return buckets.first_row(buckets.of_position(position)) + map[position];
  }
  ROWSTOW_HOST_DEVICE bool is_shared(int64_t row) const {
    return buckets.is_shared(buckets.first_row(first_bucket) + row);
  }
  ROWSTOW_HOST_DEVICE int64_t start_of(int64_t bucket) const {
    return buckets.first_position(first_bucket + bucket) - first_position;
  }
};

/// By position of one shard: the first ids of each bucket get its rows.
struct StartRemap {
  Grid grid;
  const RemapTable* remap;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t position, Lane) const {
    const int64_t bucket = remap->buckets.of_position(position);
    remap->map[position] = static_cast<uint8_t>(min<int64_t>(
        position - remap->start_of(bucket), remap->buckets.own_rows(remap->first_bucket + bucket)));
  }
};

/// By listed position of one shard: replaces it by its row.
struct MapPositions {
  Grid grid;
  const RemapTable* remap;
  int64_t* listed;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t i, Lane) const {
    listed[i] = remap->row_of(listed[i]);
  }
};

/// By received id, of any shard: the part of DescribeIds that depends on the maps.
struct MapIds {
  Grid grid;
  Lookups lookups;
  const RemapTable* remaps;
  const int64_t* positions;
  RowKeys keys;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t i, Lane) const {
    const int s = lookups.uses[i].shard;
    if (lookups.shards[s].hashed) return;
    const int64_t position = positions[i];
    const bool mapped = position >= 0 && remaps[s].map != nullptr;
    keys.set(lookups, static_cast<uint32_t>(i), lookups.shards[s],
             mapped ? remaps[s].row_of(position) : position);
  }
};

/// By run: counts the lookups of ids without a row of their own.
struct CountShared {
  Grid grid;
  Lookups lookups;
  const RemapTable* remaps;
  Requests requests;
  const SegmentView* segments;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t r, Lane) const {
    const Run run = lookups.runs[r];
    if (remaps[run.shard].fresh == nullptr || !remaps[run.shard].is_shared(run.row)) return;
    const uint32_t end = lookups.runs[r + 1].begin;
    const bool counted = lookups.shards[run.shard].counted;
    uint64_t uses = counted ? 0 : end - run.begin;
    for (uint32_t position = run.begin; counted && position < end; ++position) {
      uses += requests.count_of(segments, lookups.uses[lookups.order[position]]).uses;
    }
    atomic_add(&lookups.counters[run.shard].shared_lookups, static_cast<uint32_t>(uses));
  }
};

/// By shard: moves the count of reassigned rows into the batch's counters.
struct CountReassigned {
  Grid grid;
  Lookups lookups;
  uint32_t* reassigned;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t s, Lane) const {
    lookups.counters[s].reassigned = reassigned[s];
    reassigned[s] = 0;
  }
};

/// By received id of a batch that has trained: adds its score, and its occurrence if it is sampled.
struct AddUp {
  Grid grid;
  Lookups lookups;
  const RemapTable* remaps;
  const int64_t* positions;
  const float* scores;
  /// Whether the host found that any table samples this step.
  bool sampled;
  int64_t step_hash;
  Requests requests;
  const SegmentView* segments;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t i, Lane) const {
    const int s = lookups.uses[i].shard;
    const RemapTable& remap = remaps[s];
    const int64_t position = positions[i];
    if (position < 0 || remap.map == nullptr || !lookups.shards[s].trains) return;
    const bool occurs = sampled && step_hash % remap.sample_interval == 0;
    if (!lookups.shards[s].counted) {
      if (remap.scores != nullptr)
        add_small(remap.scores + position, score_units(scores[i]), kMaxScoreSum);
      if (occurs) add_small(remap.utilities + position, kOccurrence, kMaxUtility);
      return;
    }
    const IdCount count = requests.count_of(segments, lookups.uses[i]);
    const auto utility =
        static_cast<uint32_t>(min<uint64_t>(count.uses * kOccurrence, kMaxUtility));
    if (remap.scores != nullptr)
      atomic_add_up_to(remap.scores + position, count.score, kMaxScoreSum);
    if (occurs) atomic_add_up_to(remap.utilities + position, utility, kMaxUtility);
  }
};

/// The pruned shards after one step, as the groups of a grid.
struct Upkeep {
  const ShardView* shards;
  const RemapTable* remaps;
  const int* listed;
  int64_t step;

  /// Null unless its rows are reassigned now.
  ROWSTOW_HOST_DEVICE const RemapTable* due(int group) const {
    const RemapTable* remap = remaps + listed[group];
    return shards[listed[group]].trains && step % remap->interval == 0 ? remap : nullptr;
  }
};

/// By pruned shard and bucket: gives the rows to the worthiest ids, and decays the sums. A
/// histogram finds the bin at which the rows run out. Within it, owners come first, and then the
/// earlier positions. An id that is worth nothing takes no row.
struct Reassign {
  /// A bucket is thousands of ids.
  static constexpr int64_t kGrain = 16;
  Grid grid;
  Upkeep upkeep;
  /// Of the step's batch: a lone rank's host may not know yet that it was refused.
  const Fault* fault;
  /// By shard.
  uint32_t* reassigned;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int group, int64_t bucket, Lane) const {
    const RemapTable* remap = upkeep.due(group);
    if (remap == nullptr || bucket >= remap->bucket_count) return;
    const Buckets buckets = remap->buckets;
    const int64_t in_table = remap->first_bucket + bucket;
    bool* fresh = remap->fresh + buckets.first_row(bucket);
    const int64_t rows = buckets.first_row(in_table + 1) - buckets.first_row(in_table);
    for (int64_t row = 0; row < rows; ++row) fresh[row] = false;
    if (fault->kind != FaultKind::kNone) return;

    const int64_t first = remap->start_of(bucket);
    const int64_t ids = remap->start_of(bucket + 1) - first;
    uint8_t* map = remap->map + first;
    const int keep = buckets.own_rows(in_table);
    const int moved = remap->by_scores ? choose(remap->scores + first, ids, keep, map, fresh)
                                       : choose(remap->utilities + first, ids, keep, map, fresh);
    if (moved > 0) atomic_add(reassigned + upkeep.listed[group], static_cast<uint32_t>(moved));
    decay(remap->utilities + first, ids, remap->decay);
    if (remap->scores != nullptr) decay(remap->scores + first, ids, remap->decay);
  }

 private:
  /// Returns how many rows change hands. `keep` is also the index of the shared row.
  template <class Sum>
  ROWSTOW_HOST_DEVICE static int choose(const Sum* worth, int64_t ids, int keep, uint8_t* map,
                                        bool* fresh) {
    // Counts above the rows of a bucket make no difference.
    uint16_t counts[kWorthBins] = {};
    for (int64_t i = 0; i < ids; ++i) {
      if (worth[i] == 0) continue;
      uint16_t& count = counts[bin_of(worth[i])];
      count += count < keep;
    }
    int threshold = kWorthBins - 1;
    int places = keep;
    for (; threshold > 0 && counts[threshold] < places; --threshold) places -= counts[threshold];

    uint8_t freed[256];
    int count = 0;
    for (int64_t i = 0; i < ids; ++i) {
      if (map[i] == keep) continue;
      const int bin = bin_of(worth[i]);
      if (bin > threshold || (bin == threshold && places-- > 0)) continue;
      freed[count++] = map[i];
      map[i] = static_cast<uint8_t>(keep);
    }
    for (int64_t i = 0, taken = 0; taken < count && i < ids; ++i) {
      if (map[i] != keep) continue;
      const int bin = bin_of(worth[i]);
      if (bin > threshold || (bin == threshold && places-- > 0)) {
        fresh[map[i] = freed[taken++]] = true;
      }
    }
    return count;
  }

  template <class Sum>
  ROWSTOW_HOST_DEVICE static void decay(Sum* sums, int64_t ids, uint32_t factor) {
    constexpr Sum kLow = (Sum{1} << kDecayBits) - 1;
    for (int64_t i = 0; i < ids; ++i) {
      sums[i] = (sums[i] >> kDecayBits) * factor + ((sums[i] & kLow) * factor >> kDecayBits);
    }
  }
};

/// By pruned shard and cache line: forgets the line of a reassigned row, and no other.
struct DropLines {
  Grid grid;
  Upkeep upkeep;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int group, int64_t line, Lane) const {
    const RemapTable* remap = upkeep.due(group);
    const ShardView& shard = upkeep.shards[upkeep.listed[group]];
    if (remap == nullptr || line >= shard.set_count * kCacheWays) return;
    if (shard.tags[line] == 0 || !remap->fresh[row_in(shard, line, shard.tags[line])]) return;
    shard.tags[line] = 0;
    shard.line_uses[line].stamp &= ~1U;
  }
};

/// By pruned shard and row: first values and zero state for a reassigned row.
struct RenewRows {
  Grid grid;
  Upkeep upkeep;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int group, int64_t row, Lane lane) const {
    const int s = upkeep.listed[group];
    const ShardView& shard = upkeep.shards[s];
    const bool* fresh = upkeep.remaps[s].fresh;
    if (row >= shard.rows || !fresh[row] || upkeep.due(group) == nullptr) return;
    upkeep.remaps[s].first_values.write(shard, row, upkeep.step, lane);
    shard.mark_changed(row, lane);
  }
};

/// By position, and by row, of some buckets of one shard: each row's owner and its sums.
struct ListScores {
  Grid grid;
  const RemapTable* remap;
  int64_t first_position, positions, first_row, rows;
  RowScore* listed;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t i, Lane) const {
    if (i < rows && remap->is_shared(first_row + i)) listed[i] = {-1, 0, 0};
    if (i >= positions) return;
    const int64_t position = first_position + i;
    const int64_t bucket = remap->first_bucket + remap->buckets.of_position(position);
    if (remap->map[position] == remap->buckets.own_rows(bucket)) return;
    listed[remap->row_of(position) - first_row] = {
        remap->order.id_at(remap->first_position + position),
        static_cast<float>(remap->scores[position]) * kScoreUnit,
        static_cast<float>(remap->utilities[position]) / kOccurrence};
  }
};

}  // namespace rowstow::ops
