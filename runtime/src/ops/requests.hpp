#pragma once

// On the source, under the `rows` and `host_rows` exchanges: turn a batch's ids into *requests*,
// one for each distinct id. An owner serves them as it would a sequence of one bag.
//
// Under `host_rows`, a hash of each id picks its *relay* among the ranks of the link domain. Take a
// domain of two ranks, where rank 0 relays even ids and rank 1 odd ones:
//
//                  batch        first tier   list to the other   second tier: its requests
//     rank 0    [4 7 4 2]       [2 4 7]          [7]                 [2 4]
//     rank 1    [7 4 7 9]       [4 7 9]          [4]                 [7 9]
//
// So 8 ids become 6 distinct ones, and then 4 requests. A *tier* is one de-duplication, and has the
// form of an owner's: a Lookups with one whole shard for each table. A list has a fixed size, so
// that it is sent before the host knows any count. An id that does not fit its list, or whose row
// lies in the domain, is its own rank's to request.
//
// A hashed table's keys are too wide to sort beside their table's number. Within a tier, a key's
// position is therefore made of its row block and of the first of the tier's ids that has the key.

#include "ops/deduplicate.hpp"
#include "ops/input_dist.hpp"
#include "ops/key_set.hpp"

namespace rowstow::ops {

/// Sums of scores stop here, far enough from overflow for all threads of a GPU to overshoot at
/// once.
inline constexpr uint64_t kMaxScoreSum = uint64_t{1} << 62;

ROWSTOW_HOST_DEVICE uint64_t score_units(float score) {
  // NOLINTNEXTLINE(bugprone-incorrect-roundings): it is never negative
  return static_cast<int64_t>(double{score} * (1 / double{kScoreUnit}) + 0.5);
}

/// Once a sum has reached the limit every later add passes it, so the last word is the limit. For
/// values that are small beside the limit.
template <class Sum>
ROWSTOW_HOST_DEVICE void add_small(Sum* sum, Sum value, Sum limit) {
  if (atomic_add(sum, value) + value > limit) atomic_min(sum, limit);
}

/// What a request for an id of a pruned table stands for.
struct IdCount {
  uint64_t uses, score;
};

/// A de-duplicated table. A tier's `ShardView::table` is an index into these.
struct RowsView {
  RowFormat format;
  /// In the batch.
  int table;
  /// The split whose payload holds a copy of each of the first tier's rows.
  int kept;
  /// -1 unless it is relayed: its index among such tables, and the splits between this rank and
  /// each relay, which those between each source and this rank follow.
  int relayed, first_link;
  /// Into `Requests::count_starts`, by row block and column part.
  int first_count;
  uint32_t list_capacity;
  /// Of its list in a message, and among the lists that this rank keeps. A list is its length and
  /// then its entries: a position, and an IdCount if the format is `counted`.
  int64_t first_word, first_own_word;
  /// How many positions a tier has for it; and if it is hashed, how many of them each block has.
  int64_t positions, block_positions;

  ROWSTOW_HOST_DEVICE bool hashed() const { return block_positions > 0; }
  ROWSTOW_HOST_DEVICE int entry_words() const { return format.counted ? 3 : 1; }
};

struct Tier {
  Lookups lookups;
  /// By run: its row block, or in the first tier of a relayed table its relay; and its place there.
  Destination* destinations;
};

/// One batch's.
struct Requests {
  const RowsView* views;
  /// The ranks of a domain, and this one's place among them.
  int members, member;
  Tier first, second;
  /// Those that this rank sends, and then those that it receives.
  IdCount* counts;
  uint32_t* count_starts;

  ROWSTOW_HOST_DEVICE const Tier& tier(bool is_second) const { return is_second ? second : first; }
  ROWSTOW_HOST_DEVICE const RowsView& view_of(const Tier& tier, int shard) const {
    return views[tier.lookups.shards[shard].table];
  }
  /// On the owner.
  ROWSTOW_HOST_DEVICE IdCount count_of(const SegmentView* segments, const Use& use) const {
    return counts[count_starts[segments[use.segment].target.offset] + use.row];
  }
};

/// The buffers that one batch after another uses on its way to the relays.
struct Lists {
  /// A message for each other member, in their order.
  int64_t *sent, *received, *own;
  int64_t message_stride;
  /// By relayed table and member: the first run for that relay, and then the table's end.
  uint32_t* first_runs;
  /// By relayed table and member: the ids from that source.
  uint32_t* lengths;
  /// By run of the first tier, if any table keeps scores.
  uint64_t* scores;
  /// By id of the first tier: its position, or its key.
  const int64_t* own_ids;

  ROWSTOW_HOST_DEVICE int64_t* list(const Requests& requests, const RowsView& view, int member,
                                    bool outgoing) const {
    if (member == requests.member) return own + view.first_own_word;
    const int message = member - (member > requests.member);
    return (outgoing ? sent : received) + message * message_stride + view.first_word;
  }
  /// Of a tier's id whose table is hashed.
  ROWSTOW_HOST_DEVICE int64_t key_of(const Requests& requests, bool is_second, uint32_t id) const {
    if (!is_second) return own_ids[id];
    const Use use = requests.second.lookups.uses[id];
    const RowsView& view = requests.view_of(requests.second, use.shard);
    return list(requests, view, use.segment % requests.members, false)[1 + int64_t{use.row}];
  }
  ROWSTOW_HOST_DEVICE IdCount count_of(const Requests& requests, int64_t run) const {
    const Run* runs = requests.first.lookups.runs;
    return {runs[run + 1].begin - runs[run].begin, scores != nullptr ? scores[run] : 0};
  }
};

/// The first run of the shard whose row is at least this.
ROWSTOW_HOST_DEVICE uint32_t first_run_from(const Lookups& lookups, int shard, int64_t row) {
  const ShardCounters& counts = lookups.counters[shard];
  const Run* runs = lookups.runs + counts.first_run;
  return counts.first_run +
         partition_point(counts.runs, [&](uint32_t r) { return runs[r].row < row; });
}

/// The member that requests an id, given as its position or its key.
struct RelayChoice {
  /// By row block of all tables: whether the block lies wholly in this rank's domain.
  const uint8_t* near;

  ROWSTOW_HOST_DEVICE int64_t operator()(const Requests& requests, const TableView& table,
                                         int block, int64_t id) const {
    if (near[table.first_block + block]) return requests.member;
    return static_cast<int64_t>((mix(id) >> 32) * requests.members >> 32);
  }
};

/// By id of the first tier: its sort key. A relayed table's sort by relay, and then by position.
struct KeyByRelay {
  Grid grid;
  Inputs in;
  Requests requests;
  const int64_t* positions;
  RelayChoice relay_of;
  RowKeys keys;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t i, Lane) const {
    const Lookups& lookups = requests.first.lookups;
    const ShardView& shard = lookups.shards[lookups.uses[i].shard];
    const RowsView& view = requests.views[shard.table];
    if (view.hashed()) return;
    int64_t row = positions[i];
    if (row < 0) {
      keys.keys[i] = keys.no_key;
      lookups.addresses[i] = keys.zero_row;
      return;
    }
    if (view.relayed >= 0) {
      const TableView& table = in.tables[view.table];
      row += view.positions * relay_of(requests, table, in.block_of(table, row), row);
    }
    keys.keys[i] = shard.first_key + row;
  }
};

/// By id of a tier, in hashed tables: finds its key's cell, which ends up with the first such id.
struct ClaimKeys {
  Grid grid;
  Requests requests;
  Lists lists;
  bool is_second;
  KeySet set;
  uint32_t* cell_of;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t i, Lane) const {
    const Lookups& lookups = requests.tier(is_second).lookups;
    const int shard = lookups.uses[i].shard;
    if (!lookups.shards[shard].hashed) return;
    const auto id = static_cast<uint32_t>(i);
    const int64_t key = lists.key_of(requests, is_second, id);
    const KeySet::Claim claim = set.claim(id, key, shard, [&](uint32_t other) {
      return lookups.uses[other].shard == shard && lists.key_of(requests, is_second, other) == key;
    });
    if (id < claim.holder) atomic_max(set.cells + claim.cell, ~id);
    cell_of[i] = claim.cell;
  }
};

/// By the same ids: its sort key.
struct NumberKeys {
  Grid grid;
  Inputs in;
  Requests requests;
  Lists lists;
  bool is_second;
  const uint32_t *cells, *cell_of;
  RelayChoice relay_of;
  uint64_t* keys;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t i, Lane) const {
    const Lookups& lookups = requests.tier(is_second).lookups;
    const ShardView& shard = lookups.shards[lookups.uses[i].shard];
    if (!shard.hashed) return;
    const RowsView& view = requests.views[shard.table];
    const TableView& table = in.tables[view.table];
    const int64_t key = lists.key_of(requests, is_second, static_cast<uint32_t>(i));
    const int block = in.block_of(table, Inputs::position_of(table, key));
    const int64_t relay =
        !is_second && view.relayed >= 0 ? relay_of(requests, table, block, key) : 0;
    keys[i] = shard.first_key + relay * view.positions + block * view.block_positions +
              ~cells[cell_of[i]];
  }
};

/// By sorted position of the first tier: adds the id's score to its run's.
struct SumScores {
  Grid grid;
  Requests requests;
  const float* given;
  uint64_t* sums;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t position, Lane) const {
    const Lookups& lookups = requests.first.lookups;
    const uint32_t run = lookups.run_of[position];
    const float score = given[lookups.order[position]];
    // A bad score refuses the batch, and a table without scores has not checked its own.
    if (score >= 0 && score <= kLargestScore)
      add_small(sums + run, score_units(score), kMaxScoreSum);
  }
};

/// By relayed table and member: finds the runs for that relay, and starts its list.
struct StartLists {
  Grid grid;
  Inputs in;
  Requests requests;
  Lists lists;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int relayed, int64_t item, Lane) const {
    const auto member = static_cast<int>(item);
    const int shard = requests.second.lookups.shards[relayed].table;
    const RowsView& view = requests.views[shard];
    const int64_t ids = view.positions;
    const uint32_t first = first_run_from(requests.first.lookups, shard, member * ids);
    const uint32_t end = first_run_from(requests.first.lookups, shard, (member + 1) * ids);
    uint32_t* first_runs = lists.first_runs + relayed * (requests.members + 1);
    first_runs[member] = first;
    if (member + 1 == requests.members) first_runs[member + 1] = end;
    if (member == requests.member) return;
    const uint32_t listed = min(end - first, view.list_capacity);
    lists.list(requests, view, member, true)[0] = in.sequence_counts[view.first_link + member] =
        listed;
  }
};

/// By run of the first tier: lists it for its relay.
struct FillLists {
  Grid grid;
  Inputs in;
  Requests requests;
  Lists lists;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t r, Lane) const {
    const Run run = requests.first.lookups.runs[r];
    const RowsView& view = requests.views[run.shard];
    if (view.relayed < 0) return;
    const int64_t ids = view.positions;
    const uint32_t* first_runs = lists.first_runs + view.relayed * (requests.members + 1);
    const auto length = [&](int member) { return first_runs[member + 1] - first_runs[member]; };
    auto relay = static_cast<int>(run.row / ids);
    const int64_t position = run.row - relay * ids;
    uint32_t index = static_cast<uint32_t>(r) - first_runs[relay];
    if (relay != requests.member && index >= view.list_capacity) {
      // It follows this rank's own share, and what the earlier lists could not take.
      index += length(requests.member) - view.list_capacity;
      for (int earlier = 0; earlier < relay; ++earlier) {
        if (earlier != requests.member)
          index += length(earlier) - min(length(earlier), view.list_capacity);
      }
      relay = requests.member;
    }
    requests.first.destinations[r] = {relay, index};
    int64_t* entry =
        lists.list(requests, view, relay, true) + 1 + int64_t{index} * view.entry_words();
    entry[0] = view.hashed() ? lists.own_ids[position % view.block_positions] : position;
    if (!view.format.counted) return;
    const IdCount count = lists.count_of(requests, r);
    entry[1] = static_cast<int64_t>(count.uses);
    entry[2] = static_cast<int64_t>(count.score);
  }
};

/// By relayed table and member: how many ids that source has listed for this rank.
struct MeasureLists {
  Grid grid;
  Inputs in;
  Requests requests;
  Lists lists;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int relayed, int64_t item, Lane) const {
    const auto member = static_cast<int>(item);
    const int shard = requests.second.lookups.shards[relayed].table;
    const RowsView& view = requests.views[shard];
    uint32_t* links = in.sequence_counts + view.first_link;
    uint32_t& length = lists.lengths[relayed * requests.members + member];
    if (member != requests.member) {
      // After an aborted exchange the list holds whatever was there before.
      const auto stated = static_cast<uint64_t>(lists.list(requests, view, member, false)[0]);
      links[requests.members + member] = length =
          static_cast<uint32_t>(min<uint64_t>(stated, view.list_capacity));
      return;
    }
    uint32_t kept = requests.first.lookups.counters[shard].runs;
    for (int other = 0; other < requests.members; ++other)
      kept -= other != member ? links[other] : 0;
    links[member] = length = kept;
  }
};

/// By id of the second tier, whose bags and segments are the lists: its use and its key.
struct DescribeListed {
  Grid grid;
  Inputs in;
  Requests requests;
  Lists lists;
  int list_count;
  RowKeys keys;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t i, Lane) const {
    const Lookups& lookups = requests.second.lookups;
    const auto list = static_cast<int>(partition_point(
        list_count - 1, [&](uint32_t earlier) { return lookups.offsets[earlier + 1] <= i; }));
    const int shard = list / requests.members;
    const RowsView& view = requests.view_of(requests.second, shard);
    const uint32_t index = static_cast<uint32_t>(i) - lookups.offsets[list];
    const auto position = static_cast<uint64_t>(lists.list(
        requests, view, list % requests.members, false)[1 + int64_t{index} * view.entry_words()]);
    lookups.uses[i] = {index, list, 1, shard};
    if (view.hashed()) return;
    keys.keys[i] =
        lookups.shards[shard].first_key + min<uint64_t>(position, lookups.shards[shard].rows - 1);
  }
};

/// By de-duplicated table and row block: the length of the one bag in its send splits.
struct CountRequests {
  Grid grid;
  Inputs in;
  Requests requests;
  /// By row block of all tables.
  uint32_t* first_runs;
  uint32_t* lengths;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int index, int64_t block, Lane) const {
    const RowsView& view = requests.views[index];
    const TableView& table = in.tables[view.table];
    if (block >= table.blocks) return;
    const Lookups& lookups = requests.tier(view.relayed >= 0).lookups;
    const int shard = view.relayed >= 0 ? view.relayed : index;
    const auto first_run_of = [&](int64_t which) {
      const int64_t position = which == table.blocks ? view.positions
                               : view.hashed()       ? which * view.block_positions
                                                     : in.block_starts[table.first_block + which];
      return first_run_from(lookups, shard, position);
    };
    const uint32_t first = first_run_of(block);
    const uint32_t end = first_run_of(block + 1);
    first_runs[table.first_block + block] = first;
    const SendSplit* splits = in.send_splits + table.first_split + block * table.column_parts;
    for (int part = 0; part < table.column_parts; ++part)
      lengths[splits[part].first_bag] = end - first;
    if (block > 0) return;
    in.split_counts[view.kept] = requests.first.lookups.counters[index].lookups;
    in.sequence_counts[view.kept] = requests.first.lookups.counters[index].runs;
  }
};

/// The IdCounts of one split, and where its start is kept in `Requests::count_starts`.
struct CountedSplit {
  int split, index;
};

/// Once: packs the IdCounts of the splits, in their order.
struct PlaceCounts {
  Grid grid;
  Inputs in;
  const CountedSplit* splits;
  int count;
  uint32_t* starts;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t, Lane lane) const {
    pack(
        count, lane, [&](int i) { return in.sequence_counts[splits[i].split]; },
        [&](int i, int64_t start) { starts[splits[i].index] = static_cast<uint32_t>(start); });
  }
};

/// The ids that a rank sends, with their weights and scores unless these are null.
struct SentIds {
  int64_t* rows;
  float *weights, *scores;
};

/// By run of a tier that is its table's last: writes the request into the send splits of its block.
struct WriteRequests {
  Grid grid;
  Inputs in;
  Requests requests;
  Lists lists;
  bool is_second;
  const uint32_t* first_runs;
  SentIds sent;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t r, Lane) const {
    const Tier& tier = requests.tier(is_second);
    const Run run = tier.lookups.runs[r];
    const RowsView& view = requests.view_of(tier, run.shard);
    if (!is_second && view.relayed >= 0) return;
    const TableView& table = in.tables[view.table];
    const int block = view.hashed() ? static_cast<int>(run.row / view.block_positions)
                                    : in.block_of(table, run.row);
    const int64_t id = view.hashed()
                           ? lists.key_of(requests, is_second, tier.lookups.order[run.begin])
                           : run.row - in.block_starts[table.first_block + block];
    const uint32_t index = static_cast<uint32_t>(r) - first_runs[table.first_block + block];
    tier.destinations[r] = {block, index};
    const IdCount count = view.format.counted ? count_of(view, r) : IdCount{};
    for (int i = block * table.column_parts; i < (block + 1) * table.column_parts; ++i) {
      const uint32_t to = in.split_starts[table.first_split + i] + index;
      sent.rows[to] = id;
      if (sent.weights != nullptr) sent.weights[to] = 1;
      if (sent.scores != nullptr) sent.scores[to] = 0;
      if (view.format.counted)
        requests.counts[requests.count_starts[view.first_count + i] + index] = count;
    }
  }

 private:
  ROWSTOW_HOST_DEVICE IdCount count_of(const RowsView& view, int64_t r) const {
    if (!is_second) return lists.count_of(requests, r);
    const Lookups& lookups = requests.second.lookups;
    IdCount sum{};
    for (uint32_t position = lookups.runs[r].begin; position < lookups.runs[r + 1].begin;
         ++position) {
      const Use use = lookups.uses[lookups.order[position]];
      const int64_t* entry = lists.list(requests, view, use.segment % requests.members, false) + 1 +
                             int64_t{use.row} * 3;
      sum = {sum.uses + entry[1], min(sum.score + entry[2], kMaxScoreSum)};
    }
    return sum;
  }
};

}  // namespace rowstow::ops
