#pragma once

// The records that operations read, all trivially copyable and in device memory.
//
// A rank is a source, which has a batch, and an owner, which has shards. A piece is what one
// source sends to one shard. Bags are numbered three ways: in the batch (feature by feature, short
// features padded), as sent (owner by owner, then piece by piece), and as received (source by
// source, then piece by piece). With one rank the last two are the same.

#include "ops/portable.hpp"
#include "rowstow/spec/layout.hpp"
#include "rowstow/spec/row_order.hpp"

namespace rowstow::ops {

/// Rows of a matrix, in elements from the start of a buffer.
struct Place {
  int64_t offset;
  int64_t stride;
};

/// An output or a gradient: the caller's, and the one that is exchanged.
struct Matrices {
  void* caller;
  void* wire;
};

struct TableView {
  /// Of its ids; a pruned table has fewer rows than that.
  RowMap map;
  int64_t rows;
  /// Into the first positions of row blocks; empty blocks are left out.
  int first_block, blocks;
  /// The piece for row block r and column block c is `first_piece + r * column_parts + c`.
  int first_piece, column_parts;
  int end_feature;
  /// In the batch.
  uint32_t first_bag, bags;
  uint32_t id_capacity;
  /// Into the trail, or -1 if the table leaves none.
  int64_t first_trail;
  /// Of a sequence table in the caller's buffer.
  Place output;
  DataType output_type, forward_type, backward_type;
  bool direct, sequence, mean, weighted, scored;
};

struct FeatureView {
  int table;
  /// In the batch.
  uint32_t first_bag, samples;
  /// Of ids that bring none.
  float score;
};

/// A piece as its source sees it.
struct PieceView {
  uint32_t first_bag, bags;
  int first_column, columns;
  /// Where a sequence table's rows of this column block arrive, row block after row block.
  int64_t wire_offset;
};

/// A piece as its owner sees it.
struct ArrivalView {
  uint32_t first_bag, bags;
};

/// The received bags of one piece and feature.
struct SegmentView {
  int shard;
  uint32_t first_bag, samples, piece_first_bag;
  /// Into the first rows of pieces, for a sequence table.
  int piece;
  Place target;
};

/// The sum of some matrices on the wire; backwards, a copy to each.
struct MergeView {
  Place target;
  int first_input, inputs, columns;
  uint32_t samples;
  /// The feature's first bag in the batch, whose lengths a mean divides by.
  uint32_t first_bag;
  DataType output_type, forward_type, backward_type;
  bool to_caller, mean;
};

struct Rule {
  OptimizerType type;
  WeightDecayMode decay_mode;
  double learning_rate, beta1, beta2;
  float epsilon, decay;
};

/// A rule's constants for one step.
struct Rates {
  float learning_rate;
  float beta1, beta2, rest1, rest2;
  /// 1 / (1 - beta^step).
  float unbias1, unbias2;
};

/// Weights and optimizer state, a row each. Adam's row is all first moments, then all second.
struct Store {
  std::byte* weights;
  float* state;
};

struct LineUse {
  /// The last batch that fetched the line, modulo 2^32. It is pinned until that one is finished.
  uint32_t used;
  /// The last batch that is known to want it, modulo 2^16.
  uint16_t wanted;
  bool dirty;
};

struct CacheSet {
  /// 1 + the last run that missed here in this batch; 0 between batches.
  int32_t misses;
  /// Filters of the rows that found no free way in a period of `depth` batches, and in the one
  /// before it.
  uint32_t period, overflowed, overflowed_before;
};

struct ShardView {
  Store home, cache;
  /// 1 + the row in each line, or 0.
  int64_t* tags;
  LineUse* line_uses;
  CacheSet* sets;
  /// 0 without a cache.
  int64_t set_count;

  RowMap map;
  uint64_t table_key;
  int64_t rows, first_row;
  /// A row's key for sorting is this plus the row. Cached shards come first.
  int64_t first_key;
  int table, columns, first_column, table_columns;
  int row_bytes, state_floats;
  /// Of the weights, of what lookups write, and of the gradients that updates read.
  DataType type, output_type, gradient_type;
  Rule rule;
  /// `mean` only where the shard sees whole bags; `packed` if all gradients lie in whole quads.
  bool direct, sequence, mean, weighted, packed, trains;

  /// Its arrivals are `first_arrival` onwards, by source.
  int first_arrival, sources;
  uint32_t id_capacity;
  /// Sums of the groups of long runs.
  float* group_sums;
  /// Row-wise Adagrad over column shards: `id_capacity` sums of squares for each column part.
  float* squares;
  int column_part, column_parts;
  /// A replica among several: its dense gradient, and then a count for each row.
  float* dense;

  ROWSTOW_SHARED std::byte* weights_in(Store store, int64_t index) const {
    return store.weights + index * row_bytes;
  }
  ROWSTOW_SHARED float* state_in(Store store, int64_t index) const {
    return store.state + index * state_floats;
  }
};

/// Where an id went: its row block, and its place in the piece.
struct Trail {
  int32_t block;
  uint32_t index;
};

/// One received id: the element at which its output row, and so its gradient, starts.
struct Use {
  int64_t target;
  float scale;
  int32_t shard;
};

/// One distinct row of a batch. Its uses are the sorted positions up to the next run's `begin`.
struct Run {
  int64_t row;
  uint32_t begin;
  int32_t shard;
};

/// One shard's figures for one batch.
struct Tally {
  uint32_t first_run, first_position;
  uint32_t lookups, runs;
  uint32_t misses, evictions, write_backs, overflows, overflow_lookups;
  uint32_t shared_lookups, reassigned;
};

struct Totals {
  uint32_t runs, cached_runs, cached_ids, moves, late_fills;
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
  Tally* tallies;
  Totals* totals;
};

/// In the order in which they are looked for.
enum class FaultKind : int32_t {
  kNone,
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
