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
      domain_size_(spec.topology.domain_size()),
      domain_count_(spec.topology.domain_count()),
      maps_ids_(maps_ids(table)) {
  // For a hashed table, this order stands in for the hashes of keys that the spec does not give.
  const RowMap map(RowOrder::kScrambled, table.num_embeddings, qualified_name(table));
  const double even = 1 / static_cast<double>(table.num_embeddings);
  const auto leading = [&](std::int64_t ids) {
    return ids == 0 ? 0 : layout.zipf().top_share(static_cast<double>(ids));
  };
  for (std::int64_t id = 0; id < std::min({kMaxHotRows, rows_ - 1, id_count(table)}); ++id) {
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

ShardTraffic TableTraffic::in_order(const ShardQuery& shard, ShardTraffic whole) const {
  const auto of_leading = [&](std::int64_t rows) -> ShardTraffic {
    if (rows == 0 || rows == rows_) return rows == 0 ? ShardTraffic{} : whole;
    const double ids = whole.ids * layout_->busiest_share({}, rows);
    const auto count = static_cast<double>(rows);
    // Nearly all repeats are of the first few rows.
    const double repeats = std::max(whole.ids - whole.distinct_rows, 0.0);
    const double least = whole.distinct_rows * count / static_cast<double>(rows_);
    return {ids, std::min(std::max(ids - repeats, least), count)};
  };
  const ShardTraffic before = of_leading(shard.first_row);
  const ShardTraffic through = of_leading(shard.first_row + shard.size.rows);
  return {through.ids - before.ids, through.distinct_rows - before.distinct_rows};
}

ShardRequests TableTraffic::requests(const ShardQuery& shard) const {
  const auto part_of = [&](double ranks, double distinct) {
    if (is_in_order(shard.split.row_order)) {
      return in_order(shard, {ids_per_rank_ * ranks, distinct}).distinct_rows;
    }
    return distinct * static_cast<double>(shard.size.rows) / static_cast<double>(rows_);
  };
  const double per_rank = part_of(1, layout_->distinct().of_rank);
  const bool relayed = layout_->exchange_of(shard.split) == Exchange::kHostRows;
  return {per_rank,
          relayed ? part_of(domain_size_, layout_->distinct().of_domain) : domain_size_ * per_rank};
}

ShardTraffic TableTraffic::of(const ShardQuery& shard) const {
  double distinct = std::min(curve_.unique_lookups(), ids_);
  if (shard.split.sharding_type == ShardingType::kDataParallel) {
    return {ids_per_rank_, std::min(ids_per_rank_, distinct)};
  }
  const auto from_all = [&](ShardRequests asked) {
    return domain_size_ * asked.per_near_rank + (domain_count_ - 1) * asked.per_far_domain;
  };
  const bool deduplicated = layout_->deduplicates(shard.split);
  // The limit is on the table and not on the shard, so that any tiling has the same sum.
  if (deduplicated)
    distinct = std::min(distinct,
                        from_all(requests({.split = {.row_order = RowOrder::kScrambled,
                                                     .exchange = layout_->exchange_of(shard.split)},
                                           .size = {rows_}})));
  const std::int64_t end = shard.first_row + shard.size.rows;
  const double even = static_cast<double>(shard.size.rows) / static_cast<double>(rows_);
  ShardTraffic traffic{ids_ * cold_share_ * even, distinct * even};
  if (is_in_order(shard.split.row_order)) {
    traffic = in_order(shard, {ids_, distinct});
  } else {
    for (const HotRow& row : hot_) {
      if (row.position >= shard.first_row && row.position < end) traffic.ids += ids_ * row.share;
    }
  }
  if (deduplicated) traffic.ids = from_all(requests(shard));
  return traffic;
}

std::vector<std::int64_t> TableTraffic::hot_rows(RowOrder order) const {
  std::vector<std::int64_t> positions;
  if (is_in_order(order)) return positions;
  for (const HotRow& row : hot_) positions.push_back(row.position);
  return positions;
}

}  // namespace rowstow::internal
