#pragma once

#include <cstdint>
#include <vector>

#include "rowstow/spec/layout.hpp"
#include "rowstow/spec/plan.hpp"

namespace rowstow {

/// Neighbouring row blocks that cost the same.
struct RowRun {
  std::int64_t first_row = 0;
  /// In each block.
  std::int64_t rows = 0;
  int count = 1;
  /// Only where one unit holds columns of several blocks.
  std::int64_t first_column = 0;
  std::int64_t columns = 0;

  bool operator==(const RowRun&) const = default;
};

/// One way to cut and store a table, not yet placed. Each of its equal column blocks is a *unit*:
/// `span` shards that are placed together, on neighbouring ranks. A table of 100 rows and 128
/// columns, cut into 2 column blocks of 4 row blocks, has 2 units with `width` 64, `span` 4 and one
/// run of 4 blocks of 25 rows. With first ranks 0 and 4, the units lie on ranks 0-3 and 4-7.
struct ShardingOption {
  Split split;
  /// Of each column block.
  std::int64_t width = 0;
  /// A unit's shards, in rank order. Replicas are one run that does not advance.
  std::vector<RowRun> runs;
  int span = 1;
  /// A unit's first rank is a multiple of this.
  int stride = 1;
  /// If not empty, the ranks of the one unit's shards; its first rank is then given as 0.
  std::vector<int> fixed_ranks;

  /// Exactly these shards on these ranks, as one unit.
  static ShardingOption of(const TablePlan& plan, const Topology& topology);

  int units() const { return fixed_ranks.empty() ? split.column_parts : 1; }
  std::int64_t width_of(const RowRun& run) const { return run.columns > 0 ? run.columns : width; }
  int shard_count() const { return units() * span; }
  bool cached() const { return split.compute_kernel == ComputeKernel::kFusedUvmCaching; }
  /// Whether all units must share a link domain.
  bool one_domain() const {
    return split.sharding_type == ShardingType::kTableColumnWise && fixed_ranks.empty();
  }
  int rank_of(int first_rank, int position) const {
    return fixed_ranks.empty() ? first_rank + position : fixed_ranks[position];
  }

  /// The rectangles, given each unit's first rank.
  std::vector<Shard> shards(const std::vector<int>& first_ranks) const;
  /// The only way from an option to a plan; `split_of` is the way back.
  TablePlan table_plan(const Table& table, const std::vector<int>& first_ranks,
                       double cache_load_factor) const;

  bool operator==(const ShardingOption&) const = default;
};

}  // namespace rowstow
