#include "shard_traffic.hpp"

#include <algorithm>

#include "rowstow/spec/row_order.hpp"

namespace rowstow::internal {
namespace {

constexpr std::int64_t kMaxHotRows = 3;
/// A row is hot if it adds this much to the ids of a shard of the finest row split.
constexpr double kHotExcess = 0.1;

}  // namespace

TableTraffic::TableTraffic(const Spec& spec, const Table& table, const TableLayout& layout)
    : layout_(&layout),
      curve_(miss_curve(spec, table)),
      rows_(physical_rows(table)),
      ids_per_rank_(rowstow::ids_per_rank(spec, table)),
      ids_(ids_per_rank_ * spec.topology.world_size),
      pruned_(table.pruning.has_value()) {
  const RowMap map(RowOrder::kScrambled, table.num_embeddings, qualified_name(table));
  const double even = 1 / static_cast<double>(table.num_embeddings);
  const auto leading = [&](std::int64_t ids) {
    return ids == 0 ? 0 : layout.zipf().top_share(static_cast<double>(ids));
  };
  for (std::int64_t id = 0; id < std::min(kMaxHotRows, rows_ - 1); ++id) {
    const double share = leading(id + 1) - leading(id);
    if (share - even < kHotExcess / spec.topology.world_size) break;
    std::int64_t position = map.position_of(id);
    if (table.pruning) {
      const Buckets buckets(table.num_embeddings, *table.pruning);
      position = buckets.first_row(buckets.of_position(position));
    }
    hot_.push_back({position, share - even});
    cold_share_ -= share - even;
  }
}

ShardTraffic TableTraffic::of_leading(std::int64_t rows) const {
  const double ids = ids_ * layout_->busiest_share({}, rows);
  const double distinct = curve_.unique_lookups();
  const auto count = static_cast<double>(rows);
  // Nearly all repeats are of the first few rows.
  const double least = distinct * count / static_cast<double>(rows_);
  return {ids, std::min(std::max(ids - std::max(ids_ - distinct, 0.0), least), count)};
}

ShardTraffic TableTraffic::of(const ShardQuery& shard) const {
  const double distinct = curve_.unique_lookups();
  if (shard.split.sharding_type == ShardingType::kDataParallel) {
    return {ids_per_rank_, std::min(ids_per_rank_, distinct)};
  }
  const std::int64_t end = shard.first_row + shard.size.rows;
  const double even = static_cast<double>(shard.size.rows) / static_cast<double>(rows_);
  ShardTraffic traffic{ids_ * cold_share_ * even, distinct * even};
  if (shard.split.row_order == RowOrder::kIdentity && !pruned_) {
    const ShardTraffic before = of_leading(shard.first_row);
    const ShardTraffic through = of_leading(end);
    traffic = {through.ids - before.ids, through.distinct_rows - before.distinct_rows};
  } else {
    for (const HotRow& row : hot_) {
      if (row.position >= shard.first_row && row.position < end) traffic.ids += ids_ * row.share;
    }
  }
  traffic.distinct_rows = std::min(traffic.distinct_rows, traffic.ids);
  return traffic;
}

std::vector<std::int64_t> TableTraffic::hot_rows(RowOrder order) const {
  std::vector<std::int64_t> positions;
  if (order == RowOrder::kIdentity && !pruned_) return positions;
  for (const HotRow& row : hot_) positions.push_back(row.position);
  return positions;
}

}  // namespace rowstow::internal
