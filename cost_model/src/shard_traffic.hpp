#pragma once

#include <cstdint>
#include <vector>

#include "rowstow/cost_model/cost_model.hpp"

namespace rowstow::internal {

/// What reaches a shard in one step.
struct ShardTraffic {
  /// Under an exchange of rows, one for each request.
  double ids = 0;
  double distinct_rows = 0;
};

/// The requests that reach a shard under an exchange of rows.
struct ShardRequests {
  /// From each rank of its own link domain, and from each other domain.
  double per_near_rank = 0;
  double per_far_domain = 0;
};

/// How a table's ids fall on its shards. Lower ids are taken to be the more frequent.
class TableTraffic {
 public:
  TableTraffic(const Spec& spec, const Table& table, const TableLayout& layout);

  ShardTraffic of(const ShardQuery& shard) const;
  ShardRequests requests(const ShardQuery& shard) const;
  /// The positions of the rows that are costed one by one.
  std::vector<std::int64_t> hot_rows(RowOrder order) const;

  /// The fewest ids that the shard of the hottest row gets, under `pooled`.
  double hottest_ids() const { return hot_.empty() ? 0 : ids_ * hot_.front().share; }

  const MissCurve& curve() const { return curve_; }
  double ids_per_rank() const { return ids_per_rank_; }

 private:
  struct HotRow {
    std::int64_t position;
    double share;
  };

  /// The shard's part of these lookups and of their distinct ids, if the most frequent lie first.
  ShardTraffic in_order(const ShardQuery& shard, ShardTraffic whole) const;
  bool is_in_order(RowOrder order) const { return order == RowOrder::kIdentity && !maps_ids_; }

  const TableLayout* layout_;
  MissCurve curve_;
  std::int64_t rows_;
  double ids_per_rank_;
  double ids_;
  double domain_size_;
  double domain_count_;
  /// Under the scrambled order.
  std::vector<HotRow> hot_;
  double cold_share_ = 1;
  /// Such a table's ids are scrambled whatever the order of its rows.
  bool maps_ids_;
};

}  // namespace rowstow::internal
