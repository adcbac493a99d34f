#pragma once

// On the owner: the rows of a batch's keys. key_table.hpp says where a key may lie.
//
// A batch is mapped several steps before its lookup, so that its rows can be fetched. The keys are
// then ahead of the weights, and the batch's *log* can take its changes back. A row gets its new
// owner's first values only at the lookup, when all earlier batches have finished with it.
//
// One thread admits the new keys of a bucket, in rising order, and evicts no key of the batch. So
// nothing depends on the order of the ids, or on which rank sent them.

#include "ops/deduplicate.hpp"
#include "ops/key_set.hpp"
#include "ops/rows.hpp"
#include "rowstow/runtime/internal/key_table.hpp"

namespace rowstow::ops {

/// One shard's. Replicas, and column shards of one row block, keep equal copies.
struct KeyShard {
  /// The keys that have a row, and those that wait for one. Without `admit_after` nobody waits.
  KeyTable owners, candidates;
  /// By bucket: the first of its new keys, counted from 1, and 0 between batches.
  uint32_t* lists;
  int64_t padding;
  uint32_t admit_after, half_life;
  FirstValues first_values;
  bool padded, by_frequency;

  ROWSTOW_HOST_DEVICE const KeyTable& table(bool waits) const {
    return waits ? candidates : owners;
  }
  /// An owner's count, halved for each half-life since its last sighting.
  ROWSTOW_HOST_DEVICE uint32_t frequency(Sightings seen, uint32_t now) const {
    const uint32_t age = now - seen.last();
    return age < half_life ? seen.count() : seen.count() >> min(age / half_life, 31U);
  }
};

/// An entry's sightings before the batch.
struct Touch {
  Sightings before;
  uint64_t row : 41, waits : 1, shard : 22;
};

/// An entry that changed hands.
struct alignas(8) KeyChange {
  int64_t row, key, old_key;
  Sightings old_seen;
  /// One of the received ids with the new key.
  uint32_t id;
  uint32_t shard : 31, waits : 1;
};

/// One shard's figures for one batch.
struct KeyCounts {
  uint32_t admitted, evicted, rowless_keys, rowless_lookups;
};

struct KeyTotals {
  uint32_t misses, touches, changes;
};

/// One batch's.
struct KeyLog {
  Touch* touches;
  KeyChange* changes;
  KeyCounts* counts;
  KeyTotals* totals;
  /// By rank, and then by replica: how many ids its batch has, and their keys.
  int64_t* shared;
};

/// An id whose key had no row before the batch.
struct KeyMiss {
  /// For `id`: it is another rank's. For `first`: it is the first itself, and admits its bucket's.
  static constexpr uint32_t kForeign = ~0U, kLeads = ~0U;
  int64_t key;
  /// Its row among the candidates; and once it is listed or not, its own row. Or -1.
  int64_t row;
  uint32_t id;
  int32_t shard;
  /// The miss that stands for all with this key; and its bucket's next, counted from 1.
  uint32_t first, next;
};

/// What one batch after another uses.
struct KeyScratch {
  KeyMiss* misses;
  uint32_t* cells;
};

/// What the operations on one batch share.
struct KeyBatch {
  Lookups lookups;
  const KeyShard* shards;
  KeyLog log;
  KeyScratch scratch;
  RowKeys keys;
  const Fault* fault;
  /// Its number among the batches that admit keys.
  uint32_t now;
  bool admits;

  ROWSTOW_HOST_DEVICE bool sights(int s) const { return admits && lookups.shards[s].trains; }

  /// Counts a sighting of an entry that the batch has not touched yet, and returns its touch.
  /// Threads that race write the same.
  ROWSTOW_HOST_DEVICE Touch count(int s, bool waits, int64_t row, Sightings before) const {
    const uint32_t count = waits ? before.count() : shards[s].frequency(before, now);
    store_shared(&shards[s].table(waits).entries[row].seen.word,
                 Sightings::of(min(count + 1, Sightings::kMost), now).word);
    return {before, static_cast<uint64_t>(row), waits, static_cast<uint64_t>(s)};
  }
  ROWSTOW_HOST_DEVICE void sight(int s, bool waits, int64_t row) const {
    const Sightings before{load_shared(&shards[s].table(waits).entries[row].seen.word)};
    if (before.last() == now) return;
    log.touches[atomic_add(&log.totals->touches, 1U)] = count(s, waits, row, before);
  }

  /// The key's row; or -1, and then it is listed as a miss.
  ROWSTOW_HOST_DEVICE int64_t look_up(int s, int64_t key, uint32_t id) const {
    const KeyShard& shard = shards[s];
    const KeyPlace place = shard.owners.place_of(key);
    // After an aborted exchange the keys are whatever was there before.
    if (!shard.owners.holds(place)) return -1;
    if (shard.padded && key == shard.padding) {
      if (id != KeyMiss::kForeign) atomic_add(&log.counts[s].rowless_lookups, 1U);
      return -1;
    }
    const int64_t row = shard.owners.find(key, place);
    if (row < 0) return miss(s, key, place, id);
    if (sights(s)) sight(s, false, row);
    return row;
  }

  ROWSTOW_HOST_DEVICE int64_t miss(int s, int64_t key, KeyPlace place, uint32_t id) const {
    const bool waits = sights(s) && shards[s].admit_after > 1;
    const int64_t row = waits ? shards[s].candidates.find(key, place) : -1;
    if (row >= 0) sight(s, true, row);
    const int64_t m = atomic_add(&log.totals->misses, 1U);
    scratch.misses[m] = {key, row, id, s};
    scratch.cells[2 * m] = scratch.cells[2 * m + 1] = 0;
    return -1;
  }
};

/// By received id, of any shard: the part of DescribeIds that depends on the keys.
struct FindKeys {
  /// Threads that work far apart seldom share a table, and so the entries of its hot keys.
  static constexpr int64_t kGrain = 16384;
  Grid grid;
  KeyBatch batch;
  const SegmentView* segments;
  const int64_t* given;
  /// False if another map has seen to the shards that are not hashed.
  bool maps_all;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t i, Lane) const {
    const auto id = static_cast<uint32_t>(i);
    const int s = batch.lookups.uses[i].shard;
    const ShardView& shard = batch.lookups.shards[s];
    if (!shard.hashed) {
      if (maps_all) batch.keys.set(batch.lookups, id, shard, given[i]);
      return;
    }
    const bool sound = batch.fault->kind == FaultKind::kNone;
    batch.keys.set(batch.lookups, id, shard, sound ? batch.look_up(s, given[i], id) : -1);
  }
};

/// A hashed replica among several. All admit alike because each is told all ranks' keys.
struct KeyReplica {
  int shard;
  /// Its received bags.
  uint32_t first_bag, bags;
  /// Within a rank's share of `KeyLog::shared`.
  int64_t first_word;
};

struct KeyReplicas {
  const KeyReplica* list;
  int count, rank;
  /// The words of one rank.
  int64_t share;
};

/// By replica and id: fills this rank's share.
struct ShareKeys {
  Grid grid;
  KeyReplicas replicas;
  Lookups lookups;
  const int64_t* given;
  int64_t* shared;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int index, int64_t i, Lane) const {
    const KeyReplica replica = replicas.list[index];
    const uint32_t* offsets = lookups.offsets + replica.first_bag;
    const uint32_t count =
        min(offsets[replica.bags] - offsets[0], lookups.shards[replica.shard].id_capacity);
    int64_t* words = shared + replicas.rank * replicas.share + replica.first_word;
    if (i == 0) words[0] = count;
    if (i < count) words[1 + i] = given[offsets[0] + i];
  }
};

/// By rank and replica, and by id: sights the other ranks' keys.
struct FindSharedKeys {
  Grid grid;
  KeyBatch batch;
  KeyReplicas replicas;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int group, int64_t i, Lane) const {
    const int rank = group / replicas.count;
    const KeyReplica replica = replicas.list[group % replicas.count];
    if (rank == replicas.rank || i >= batch.lookups.shards[replica.shard].id_capacity) return;
    const int64_t first = rank * replicas.share + replica.first_word;
    if (i >= batch.log.shared[first]) return;
    batch.look_up(replica.shard, batch.log.shared[first + 1 + i], KeyMiss::kForeign);
  }
};

/// By miss: picks one for each key, and lists it under its bucket if it needs an entry.
struct ListNewKeys {
  Grid grid;
  KeyBatch batch;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t index, Lane) const {
    const auto m = static_cast<uint32_t>(index);
    KeyMiss* misses = batch.scratch.misses;
    KeyMiss& miss = misses[m];
    const KeySet set{batch.scratch.cells, batch.log.totals->misses};
    miss.first =
        set.claim(m, miss.key, miss.shard,
                  [&](uint32_t other) {
                    return misses[other].key == miss.key && misses[other].shard == miss.shard;
                  })
            .holder;
    const KeyShard& shard = batch.shards[miss.shard];
    if (miss.first != m || !batch.sights(miss.shard) ||
        (miss.row >= 0 && shard.candidates.entries[miss.row].seen.count() < shard.admit_after)) {
      miss.row = -1;
      return;
    }
    const int64_t bucket = shard.owners.place_of(miss.key).home / shard.owners.bucket_rows;
    miss.next = atomic_exchange(shard.lists + bucket, m + 1);
    if (miss.next == 0) miss.first = KeyMiss::kLeads;
  }
};

/// By miss: the one that leads a bucket gives entries to its listed keys.
struct AdmitKeys {
  static constexpr int64_t kGrain = 256;
  Grid grid;
  KeyBatch batch;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t m, Lane) const {
    const KeyMiss& leader = batch.scratch.misses[m];
    if (leader.first != KeyMiss::kLeads) return;
    const KeyShard& shard = batch.shards[leader.shard];
    uint32_t& list = shard.lists[shard.owners.place_of(leader.key).home / shard.owners.bucket_rows];
    for (uint32_t link = sorted(list); link != 0; link = at(link).next) admit(shard, at(link));
    list = 0;
  }

 private:
  ROWSTOW_HOST_DEVICE KeyMiss& at(uint32_t link) const { return batch.scratch.misses[link - 1]; }

  ROWSTOW_HOST_DEVICE uint32_t merged(uint32_t one, uint32_t other) const {
    uint32_t first = 0;
    uint32_t* last = &first;
    while (one != 0 && other != 0) {
      uint32_t& lower = at(one).key < at(other).key ? one : other;
      *last = lower;
      last = &at(lower).next;
      lower = *last;
    }
    *last = one | other;
    return first;
  }
  /// A merge sort, in which `runs[n]` is empty or has 2^n keys.
  ROWSTOW_HOST_DEVICE uint32_t sorted(uint32_t link) const {
    uint32_t runs[32];
    uint32_t count = 0;
    for (; link != 0; ++count) {
      uint32_t run = link;
      link = at(run).next;
      at(run).next = 0;
      int level = 0;
      for (; (count >> level & 1) != 0; ++level) run = merged(runs[level], run);
      runs[level] = run;
    }
    for (; count != 0; count &= count - 1) link = merged(runs[first_bit(count)], link);
    return link;
  }

  /// The policy: of the keys in both sets that the batch lacks, the rarest or else the oldest.
  /// Among equals the first goes, and the home's set comes first. Returns -1 if there is none.
  ROWSTOW_HOST_DEVICE int64_t victim(const KeyShard& shard, bool waits, KeyPlace place) const {
    const KeyTable& table = shard.table(waits);
    const bool by_frequency = shard.by_frequency && !waits;
    int64_t worst = -1;
    uint64_t highest = 0;
    for (int turn = 0; turn < 2; ++turn) {
      const int64_t set = turn == 0 ? place.home_set() : table.other_set(place);
      for (int64_t row = set, end = set + table.ways_of(set); row < end; ++row) {
        const Sightings seen = table.entries[row].seen;
        const uint32_t age = batch.now - seen.last();
        const uint32_t rarity = by_frequency && age != 0 ? ~shard.frequency(seen, batch.now) : 0;
        const uint64_t score = uint64_t{rarity} << 32 | age;
        worst = score > highest ? row : worst;
        highest = max(highest, score);
      }
    }
    return worst;
  }

  ROWSTOW_HOST_DEVICE void admit(const KeyShard& shard, KeyMiss& miss) const {
    const int64_t waited = miss.row;
    const uint32_t count = waited >= 0 ? shard.candidates.entries[waited].seen.count() : 1;
    const bool waits = count < shard.admit_after;
    const KeyTable& table = shard.table(waits);
    const KeyPlace place = table.place_of(miss.key);
    int64_t row = table.free_row(place);
    if (row < 0) row = victim(shard, waits, place);
    miss.row = waits ? -1 : row;
    if (row < 0) return;

    const KeyEntry old = table.entries[row];
    batch.log.changes[atomic_add(&batch.log.totals->changes, 1U)] = {
        row, miss.key, old.key, old.seen, miss.id, static_cast<uint32_t>(miss.shard), waits};
    table.put(row, {miss.key, Sightings::of(count, batch.now)});
    if (waits) return;
    // Its touch is in the log, and can restore it.
    if (waited >= 0) shard.candidates.put(waited, {miss.key, {}});
    KeyCounts& counts = batch.log.counts[miss.shard];
    atomic_add(&counts.admitted, 1U);
    if (old.seen.word != 0) atomic_add(&counts.evicted, 1U);
  }
};

/// By miss: gives the id its key's new row, or counts it.
struct MapNewKeys {
  Grid grid;
  KeyBatch batch;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t m, Lane) const {
    const KeyMiss& miss = batch.scratch.misses[m];
    const int64_t first = miss.first == KeyMiss::kLeads ? m : miss.first;
    const int64_t row = batch.scratch.misses[first].row;
    KeyCounts& counts = batch.log.counts[miss.shard];
    if (row < 0 && first == m) atomic_add(&counts.rowless_keys, 1U);
    if (miss.id == KeyMiss::kForeign) return;
    if (row < 0) atomic_add(&counts.rowless_lookups, 1U);
    if (row >= 0) batch.keys.set(batch.lookups, miss.id, batch.lookups.shards[miss.shard], row);
  }
};

/// By change, just before the lookup: first values for the new owner. Its home gets them as well as
/// its line, since the line may yet be filled late.
struct RenewKeyRows {
  Grid grid;
  Lookups lookups;
  const KeyShard* shards;
  const KeyChange* changes;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t i, Lane lane) const {
    const KeyChange change = changes[i];
    if (change.waits) return;
    const ShardView& shard = lookups.shards[change.shard];
    const FirstValues values = shards[change.shard].first_values;
    const uint64_t key = row_key(shard.table_key, change.key, 0);
    values.fill(shard, shard.home, change.row, key, lane);
    shard.mark_changed(change.row, lane);
    if (shard.set_count == 0) return;
    // Not by the tags, which the fetch of a later batch may be changing.
    const std::byte* used = lookups.addresses[change.id];
    if (used == shard.weights_in(shard.home, change.row)) return;
    values.fill(shard, shard.cache, (used - shard.cache.weights) / shard.row_bytes, key, lane);
  }
};

/// By change: takes it back. Touches are taken back after this.
struct UndoKeyChanges {
  Grid grid;
  const KeyShard* shards;
  const KeyChange* changes;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t i, Lane) const {
    const KeyChange change = changes[i];
    shards[change.shard].table(change.waits).put(change.row, {change.old_key, change.old_seen});
  }
};

/// By touch. Several may restore one entry alike.
struct UndoTouches {
  Grid grid;
  const KeyShard* shards;
  const Touch* touches;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t i, Lane) const {
    const Touch touch = touches[i];
    const KeyTable& table = shards[touch.shard].table(touch.waits);
    const auto row = static_cast<int64_t>(touch.row);
    store_shared(&table.entries[row].seen.word, touch.before.word);
    store_shared(table.tag_at(row), table.place_of(table.entries[row].key).tag());
  }
};

/// By listed key of one shard: replaces it by its row, or by -1.
struct FindKeyRows {
  Grid grid;
  KeyTable owners;
  int64_t* listed;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t i, Lane) const {
    listed[i] = owners.find(listed[i], owners.place_of(listed[i]));
  }
};

/// By row of one shard from `first`, outside a step: first values for its owner, in both copies.
struct StartKeyRows {
  Grid grid;
  const ShardView* shard;
  const KeyShard* keys;
  int64_t first;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t i, Lane lane) const {
    const KeyEntry owner = keys->owners.entries[first + i];
    if (owner.seen.word == 0) return;
    const FirstValues values = keys->first_values;
    const uint64_t key = row_key(shard->table_key, owner.key, 0);
    values.fill(*shard, shard->home, first + i, key, lane);
    shard->mark_changed(first + i, lane);
    const int64_t line = find_line(*shard, first + i);
    if (line >= 0) values.fill(*shard, shard->cache, line, key, lane);
  }
};

}  // namespace rowstow::ops
