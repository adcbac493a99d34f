#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "rowstow/cost_model/cost_model.hpp"
#include "rowstow/cost_model/sharding_option.hpp"

namespace rowstow::internal {

/// Limits on single shards that steer a search, which only adds shards up, clear of the rules in
/// `torchrec_groups.hpp`. Tables are indices in plan order.
struct Tightening {
  /// The table's cache lines are charged at least this wide, under that sharding type.
  std::map<std::pair<std::size_t, ShardingType>, std::int64_t> line_width;
  /// No wider shard is cached, unless the table has no other option.
  std::map<std::size_t, std::int64_t> max_cached_width;
  /// Of one shard.
  std::map<std::size_t, double> max_lines;
  /// The only width of the table's `column_wise` shards.
  std::map<std::size_t, std::int64_t> column_width;
  /// Kept free on every rank.
  Bytes spare_hbm = 0;

  bool operator==(const Tightening&) const = default;

  /// Drops the options that are ruled out. `column_width` alone may leave none.
  void filter(std::size_t table, std::vector<ShardingOption>& options) const;
  /// `model` with the limits as margins of HBM. It refers to the spec.
  std::unique_ptr<CostModel> applied_to(std::unique_ptr<CostModel> model, const Spec& spec) const;
};

}  // namespace rowstow::internal
