#pragma once

#include <optional>
#include <vector>

#include "smooth_cost.hpp"

namespace rowstow::internal {

/// A table cut freely. Rows {70, 30}, widths {128} and ranks {5, 2} put the first 70 rows on rank 5
/// and the rest on rank 2. Replicas have one block of all rows for each rank.
struct Cutting {
  ComputeKernel kernel = ComputeKernel::kFused;
  Exchange exchange = Exchange::kPooled;
  double cache_load_factor = 0;
  std::vector<std::int64_t> rows;
  std::vector<std::int64_t> widths;
  /// Column block by column block.
  std::vector<int> ranks;

  int row_parts() const { return static_cast<int>(rows.size()); }
  int column_parts() const { return static_cast<int>(widths.size()); }
  int shard_count() const { return static_cast<int>(ranks.size()); }
  bool replicated() const { return kernel == ComputeKernel::kDense; }
  bool cached() const { return kernel == ComputeKernel::kFusedUvmCaching; }

  /// Leaves out empty shards.
  static Cutting of(const TablePlan& plan);
};

/// What a table's constraints leave free.
struct Freedom {
  Freedom(const SearchSpace& space, int table);

  /// The sharding types, as bits.
  unsigned types = 0;
  /// Of a table that is not replicated.
  std::vector<ComputeKernel> kernels;
  std::vector<Exchange> exchanges;
  std::int64_t rows = 0;
  /// Rows are cut at multiples of this.
  std::int64_t row_unit = 1;
  std::int64_t width = 0;
  std::int64_t narrowest = 1;
  std::int64_t widest = 0;
  RowOrder row_order = RowOrder::kScrambled;
  bool has_hot_rows = false;

  bool allows(ShardingType type) const { return (types >> static_cast<unsigned>(type) & 1U) != 0; }
  /// The first allowed type that has such blocks.
  std::optional<ShardingType> type_for(bool by_row, bool by_column, bool one_domain) const;
};

struct ShardId {
  int table = 0;
  int index = 0;
};

/// A plan of cuttings with its loads. Changes to up to two tables are staged, and then committed
/// or rolled back.
class CutPlan {
 public:
  /// No table has shards yet.
  CutPlan(const SearchSpace& space, const CostModel& timing, const Prices& prices, double scale_ms);
  void assign(const std::vector<TablePlan>& tables);

  const SearchSpace& space() const { return space_; }
  SmoothCost& cost() { return cost_; }
  const Cutting& operator[](int table) const { return tables_[table].cutting; }
  const Freedom& freedom(int table) const { return freedoms_[table]; }
  /// Replicas are left out.
  const std::vector<ShardId>& residents(int rank) const { return residents_[rank]; }
  const Load& load_of(ShardId shard) const { return tables_[shard.table].loads[shard.index]; }

  /// Of any one shard of a table that is cut like this.
  Load shard_load(int table, const Split& split, double cache_load_factor, std::int64_t first_row,
                  Extent size, int rank);
  /// Takes the table's shards off their ranks until the next rollback.
  void lift(int table);
  /// Returns false, having staged nothing, if the table's constraints forbid the cutting.
  bool stage(int table, const Cutting& cutting);
  const Split& staged_split() const { return staged_[staged_count_ - 1].split; }
  int staged_shard_change() const;
  bool commit();
  void rollback();

  std::vector<TablePlan> table_plans() const;

 private:
  struct State {
    int table = 0;
    Cutting cutting;
    Split split;
    std::vector<Shard> shards;
    std::vector<Load> loads;
    std::vector<Load> every_rank;
  };

  bool describe(State& state) const;

  const SearchSpace& space_;
  /// Gives the times; the memory is always that of the space's own model.
  const CostModel& timing_;
  SmoothCost cost_;
  std::vector<Freedom> freedoms_;
  std::vector<State> tables_;
  std::vector<std::vector<ShardId>> residents_;
  std::array<State, 2> staged_;
  int staged_count_ = 0;
};

}  // namespace rowstow::internal
