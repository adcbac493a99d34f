#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "rowstow/runtime/batch.hpp"
#include "rowstow/runtime/internal/preflight.hpp"
#include "rowstow/spec/layout.hpp"

namespace rowstow::runtime {

/// A table as a grid of rectangles: row *blocks* by column *parts*. Table-wise sharding is 1 by 1,
/// row-wise n by 1, and column-wise 1 by n. Blocks without rows are left out.
struct TableGrid {
  const Table* table = nullptr;
  std::size_t spec_index = 0;
  std::string name;
  const TableLayout* layout = nullptr;
  Split split;
  double load_factor = 0;
  /// Each ends with the table's size.
  std::vector<std::int64_t> row_starts, column_starts;
  /// By row block and then column block. A replicated table lists this rank.
  std::vector<int> ranks;
  bool replicated = false, direct = false, cached = false, scored = false;
  /// The one that runs.
  Exchange exchange = Exchange::kPooled;
  OptimizerType optimizer = OptimizerType::kNone;
  DataType output_type{}, forward_type{}, backward_type{};
  int first_feature = 0, end_feature = 0, first_split = 0;
  std::int64_t first_bag = 0, sequence_bags = 0;

  int blocks() const { return static_cast<int>(row_starts.size()) - 1; }
  int parts() const { return static_cast<int>(column_starts.size()) - 1; }
  int rank_of(int block, int part) const { return ranks[block * parts() + part]; }
  int send_split_of(int block, int part) const { return first_split + block * parts() + part; }
  std::int64_t rows_of(int block) const { return row_starts[block + 1] - row_starts[block]; }
  int columns_of(int part) const {
    return static_cast<int>(column_starts[part + 1] - column_starts[part]);
  }
  std::int64_t id_capacity_of(int block) const {
    return layout->shard_id_capacity(split, rows_of(block));
  }
  /// The first of a block's ids, in the order in which they are routed.
  std::int64_t first_position(int block) const {
    if (!table->pruning) return row_starts[block];
    return Buckets(table->num_embeddings, *table->pruning).position_at_cut(row_starts[block]);
  }
  bool deduplicated() const { return exchange != Exchange::kPooled; }
  /// Whether its shards send an output for each bag, or for each id of a sequence.
  bool sends_outputs() const { return !direct && !deduplicated(); }
  bool sends_sequences() const { return sequence_bags > 0 && sends_outputs(); }
  /// In each of its splits. Requests are one bag, which the owner takes for a sequence.
  std::uint32_t sent_bags() const {
    return deduplicated() ? 1 : static_cast<std::uint32_t>(layout->bags());
  }
  std::uint32_t sent_sequence_bags() const {
    return deduplicated() ? 1 : static_cast<std::uint32_t>(sequence_bags);
  }
  bool shares_squares() const { return optimizer == OptimizerType::kRowwiseAdagrad && parts() > 1; }
};

/// A rectangle, by its table's place in the batch.
struct ShardId {
  int table = 0;
  int block = 0;
  int part = 0;
};

/// A spec and a plan as one rank sees them.
struct RankPlan {
  /// The plan has passed `check_plan`.
  RankPlan(Spec problem, const Plan& placement, int own_rank);
  RankPlan(const RankPlan&) = delete;
  RankPlan& operator=(const RankPlan&) = delete;

  const std::vector<ShardId>& local_shards() const { return shards[rank]; }
  /// By qualified name; throws InputError.
  int table_named(const std::string& name) const;

  template <class Predicate>
  bool any_table(Predicate predicate) const {
    return std::ranges::any_of(tables, predicate);
  }

  Spec spec;
  Layout layout;
  BatchLayout batch;
  PipelineShape pipeline;
  int rank, world_size;
  /// In the order of the batch.
  std::vector<TableGrid> tables;
  /// The shards that this rank sends ids to, by owner. Cached ones come first.
  std::vector<std::vector<ShardId>> shards;
  int send_split_count = 0;
  std::int64_t bags = 0, id_capacity = 0;
  /// The most ids that all ranks together can give one table.
  std::int64_t max_table_ids = 0;
  bool weighted = false, scored = false;
};

/// Throws InputError if one rank would have more of `what` in a step than 32 bits can count.
std::uint32_t checked_count(std::int64_t count, const char* what);

}  // namespace rowstow::runtime
