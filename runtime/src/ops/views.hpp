#pragma once

// The records that operations read, all trivially copyable and in device memory.
//
// Every rank is a *source*, which has a batch, and an *owner*, which has shards. The ids that one
// source sends to one shard are a *send split* there, and a *receive split* on the owner.
//
// Bags are numbered three ways. Take two ranks with two samples each. Table A is whole on rank 1;
// table B has rows 0-4 on rank 0 and rows 5-9 on rank 1. An id is sent as a row of its shard.
//
//   in rank 0's batch     0:[7]  1:[3 3]    2:[8 1]  3:[6]            feature by feature
//                         A                 B
//   as rank 0 sends       0:[1]  1:[]       2:[7]  3:[3 3]    4:[3]  5:[1]
//                         B to rank 0       A to rank 1       B to rank 1
//   as rank 1 receives    0:[7]  1:[3 3]    2:[3]  3:[1]      4:  5:        6:  7:
//                         A from rank 0     B from rank 0     A from 1      B from 1
//
// Id 8 has the *destination* {block 1, index 0}: the first id of the split for B's second row
// block. TorchRec calls the list of these the unbucketize permutation. A *segment* is the bags of
// one feature in one receive split, such as 2 and 3. Sorted by row, the uses of A's row 3 form one
// *run*, which the cache fetches once and the optimizer updates once.
//
// With one rank, bags are received as they are sent. Within a split the sequence features come
// first, so that their ids are a prefix of its ids. Short features are padded with empty bags.

#include "rowstow/runtime/internal/portable.hpp"
#include "rowstow/spec/layout.hpp"
#include "rowstow/spec/row_order.hpp"

namespace rowstow::ops {

/// Rows of a matrix, in elements from the start of a buffer.
struct Place {
  int64_t offset;
  int64_t stride;
};

/// The rows of an output or a gradient, for one pass. An absent gradient has none, and reads zeros.
struct alignas(16) Rows {
  std::byte* data;
  /// In bytes.
  uint32_t stride;
  uint32_t count;

  ROWSTOW_HOST_DEVICE std::byte* operator[](int64_t row) const { return data + row * stride; }
};

/// Where one pass writes its outputs, or reads its gradients.
struct Matrices {
  /// The caller's, by feature.
  Rows* features;
  /// What the shards use, by segment: the caller's rows, or some on the wire.
  Rows* segments;
  std::byte* wire;
  /// Whether all of the caller's rows that shards use start at whole Vec4s.
  bool aligned;
};

struct TableView {
  /// Of its ids; a pruned table has fewer rows than that. A hashed one takes only the salt.
  RowMap map;
  int64_t rows;
  /// Into the first positions of row blocks; empty blocks are left out.
  int first_block, blocks;
  /// The send split for row block r and column block c is `first_split + r * column_parts + c`.
  int first_split, column_parts;
  int first_feature, end_feature;
  /// In the batch.
  uint32_t first_bag, bags;
  uint32_t id_capacity;
  /// If its ids are sorted by block or lose their padding: the first of its counters behind the
  /// lengths, and how many each block has. A GPU counts there by chunk of kChunkIds ids.
  uint32_t first_chunk, chunks;
  /// Into the destinations, or -1 if the table keeps none.
  int64_t first_destination;
  /// Only if it is `padded`.
  int64_t padding;
  DataType output_type, forward_type, backward_type;
  bool direct, weighted, scored, pruned, hashed, padded;
  /// Its ids are not routed one by one: see ops/requests.hpp.
  bool deduplicated;
};

struct FeatureView {
  /// In the caller's one matrix, which a table's sequence features share from its start.
  Place output;
  int table;
  /// In the batch, and in each send split.
  uint32_t first_bag, split_bag, samples;
  /// Of ids that bring none.
  float score;
  bool sequence, mean;
};

struct SendSplit {
  uint32_t first_bag, bags, sequence_bags;
  int first_column, columns;
  int owner;
  /// The first of all bags that go to that owner.
  uint32_t owners_first_bag;
};

/// Where a peer's ids start in a buffer, given how many come before them. NCCL copies a byte at a
/// time unless both ends of a message are aligned to 16 bytes.
ROWSTOW_HOST_DEVICE uint32_t message_start(uint32_t earlier_ids, int peer) {
  return (earlier_ids + kMessageAlignment * (peer + 1) - 1) / kMessageAlignment * kMessageAlignment;
}

struct RecvSplit {
  uint32_t first_bag, bags, sequence_bags;
};

/// The rows of one split on the wire: one for each id of its sequences, or for each request. A
/// peer's lie side by side, with no gap but alignment, so that they are one message.
struct Payload {
  static constexpr int kAlignment = 32;
  /// Into `Inputs::sequence_counts` and `Inputs::payload_starts`.
  int split;
  /// Of a row: forward, and backward.
  int row_bytes[2];

  ROWSTOW_HOST_DEVICE int64_t bytes(uint32_t rows, bool backward) const {
    return (int64_t{rows} * row_bytes[backward] + kAlignment - 1) / kAlignment * kAlignment;
  }
};

/// The received bags of one send split and feature.
struct SegmentView {
  /// Of pooled sums on the wire. For requests that bring an IdCount, the offset is into
  /// `Requests::count_starts`.
  Place target;
  /// Requests are of no feature: -1.
  int shard, feature, source;
  uint32_t first_bag, samples;
  /// Of sequence rows on the wire: the send split's first bag, and the send split or receive split
  /// of its payload.
  uint32_t split_first_bag;
  int split;
  /// `mean` only where the shard sees whole bags.
  bool sequence, mean;
};

/// The sum of some matrices on the wire; backwards, a copy to each.
struct MergeView {
  /// On the wire; of the caller's rows, only the offset counts, and is the first column.
  Place target;
  int first_input, inputs, columns, feature;
  uint32_t samples;
  DataType output_type, forward_type, backward_type;
  bool to_caller;
};

struct OptimizerConfig {
  OptimizerType type;
  WeightDecayMode decay_mode;
  double learning_rate, beta1, beta2;
  float epsilon, decay;
  /// What optimizer state starts at.
  float first_state;
  /// The largest finite value of the weights' type.
  float largest;

  /// Whether a gradient of zeros would still change a row.
  ROWSTOW_HOST_DEVICE bool moves_by_itself() const {
    return type == OptimizerType::kAdam || decay != 0;
  }
};

/// An optimizer's constants for one step.
struct Rates {
  float learning_rate;
  float beta1, beta2, rest1, rest2;
  /// 1 / (1 - beta^step).
  float unbias1, unbias2;
  /// Multiplies a row's summed gradient.
  float factor;
  /// The step is skipped, because a gradient overflowed.
  bool skipped;
};

/// Weights and optimizer state, a row each. Adam's row is all first moments, then all second.
struct RowStorage {
  std::byte* weights;
  float* state;
};

struct alignas(8) LineUse {
  /// Twice the last batch that fetched the line, modulo 2^32, plus 1 if the line is dirty. It is
  /// pinned until that batch is finished.
  uint32_t stamp;
  /// The last batch that is known to want it.
  uint32_t wanted;

  ROWSTOW_HOST_DEVICE bool dirty() const { return (stamp & 1) != 0; }
  ROWSTOW_HOST_DEVICE uint32_t age(uint32_t batch) const { return (2 * batch - (stamp & ~1U)) / 2; }
};

struct CacheSet {
  /// Filters of the rows that found no free way in a period of `depth` batches, and in the one
  /// before it.
  uint32_t period, overflowed, overflowed_before;
};

struct ShardView {
  RowStorage home, cache;
  /// By line: the tag of its row, or 0.
  uint32_t* tags;
  /// By set: the complements of its first kCacheWays runs that missed, and 0 between batches.
  uint32_t* misses;
  LineUse* line_uses;
  CacheSet* sets;
  /// 0 without a cache.
  int64_t set_count;

  RowMap map;
  uint64_t table_key;
  int64_t rows, first_row;
  /// How many ids are routed to it: its rows, unless it is pruned.
  int64_t positions;
  /// The row that is never trained, or -1.
  int64_t padding_row = -1;
  /// A row's key for sorting is this plus the row. Cached shards come first.
  int64_t first_key;
  int table, columns, first_column, table_columns;
  int row_bytes, state_floats;
  /// Of the weights, of what lookups write, and of the gradients that updates read.
  DataType type, output_type, gradient_type;
  OptimizerConfig config;
  /// `packed` if its gradients lie in whole Vec4s, as far as the plan decides that.
  bool direct, weighted, packed, trains;
  /// As in RowFormat; both are false unless its ids are requests.
  bool scaled, counted;
  /// Its ids are keys, which arrive as they were given.
  bool hashed;

  /// Its receive splits are `first_recv_split` onwards, by source.
  int first_recv_split, sources;
  uint32_t id_capacity;
  /// Sums of the groups of long bags, and then of long runs: see ops/groups.hpp.
  float* group_sums;
  /// Row-wise Adagrad over column shards: `id_capacity` sums of squares for each column part.
  float* squares;
  int column_part, column_parts;
  /// A replica among several: its dense gradient, and then a count for each row.
  float* dense;
  /// A bit for each row that has changed since the last export; null before the first.
  uint32_t* changed;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void mark_changed(int64_t row, Lane lane) const {
    if (changed != nullptr && lane.index == 0) atomic_or(changed + (row >> 5), 1U << (row & 31));
  }
  ROWSTOW_HOST_DEVICE std::byte* weights_in(RowStorage store, int64_t index) const {
    return store.weights + index * row_bytes;
  }
  ROWSTOW_HOST_DEVICE float* state_in(RowStorage store, int64_t index) const {
    return store.state + index * state_floats;
  }
};

/// Where an id went: its row block, and its place in the send split. Dropped padding has block -1.
struct Destination {
  int32_t block;
  uint32_t index;
};

/// One received id: the row of its segment that holds its output, and so its gradient.
struct alignas(16) Use {
  uint32_t row;
  int32_t segment;
  float scale;
  int32_t shard;
};

/// One distinct row of a batch. Its uses are the sorted positions up to the next run's `begin`.
struct alignas(16) Run {
  int64_t row;
  uint32_t begin;
  int32_t shard;
};

/// One shard's figures for one batch.
struct ShardCounters {
  uint32_t first_run, first_position;
  uint32_t lookups, runs;
  uint32_t misses, evictions, write_backs, overflows, overflow_lookups;
  uint32_t shared_lookups, reassigned;
  /// Over all runs: the ranks, and the link domains, that use a row beyond the first.
  uint32_t extra_sources, extra_domains;
  uint64_t rejected_values;
};

struct Totals {
  uint32_t runs, cached_runs, cached_ids, moves, late_fills;
};

/// The most terms in a bag and in a run so far, if that is more than one group. They only let a
/// launch end early, so they are never reset.
struct Longest {
  uint32_t bag, run;
};

/// A batch on its owner, de-duplicated.
struct Lookups {
  const ShardView* shards;
  /// By received bag, with one more at the end.
  uint32_t* offsets;
  // By received id.
  Use* uses;
  const std::byte** addresses;
  /// The received ids by key, and by position among equal keys.
  uint32_t* order;
  Run* runs;
  /// By cached run: its line, or -1 if it stays in host memory.
  int64_t* lines;
  /// By sorted position of a cached id.
  uint32_t* run_of;
  ShardCounters* counters;
  Totals* totals;
  /// By kGradientGroup sorted positions: the run of the first.
  uint32_t* window_runs;
  Longest* longest;
};

/// In the order in which they are looked for.
enum class FaultKind : int32_t {
  kNone,
  /// The host's findings: the caller holds the batch back, or it does not fit the buffers.
  kWithheld,
  kTooLarge,
  /// A feature's own offsets do not span its ids.
  kFeatureBounds,
  kFirstOffset,
  kOffsetsDecrease,
  kLastOffset,
  kTooManyIds,
  kBadId,
  /// Its value is the bits of a float.
  kBadScore,
  kShardFull,
  /// An earlier batch was refused.
  kEarlier
};

/// One rank's verdict on one batch.
struct Fault {
  FaultKind kind;
  /// The feature; for `kShardFull` the table, and the position is the shard's first row.
  int32_t subject;
  int64_t position, value;
  uint32_t skipped_ids;
};

}  // namespace rowstow::ops
