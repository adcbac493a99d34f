#include "rowstow/cost_model/sharding_option.hpp"

namespace rowstow {

std::vector<Shard> ShardingOption::shards(const std::vector<int>& first_ranks) const {
  const bool replicas = split.sharding_type == ShardingType::kDataParallel;
  std::vector<Shard> placed;
  placed.reserve(first_ranks.size() * span);
  std::int64_t column = 0;
  for (int first_rank : first_ranks) {
    int position = 0;
    for (const RowRun& run : runs) {
      for (int i = 0; i < run.count; ++i) {
        const std::int64_t row = replicas ? 0 : run.first_row + i * run.rows;
        placed.push_back({rank_of(first_rank, position++),
                          {row, column + run.first_column},
                          {run.rows, width_of(run)}});
      }
    }
    column += width;
  }
  return placed;
}

ShardingOption ShardingOption::of(const TablePlan& plan, const Topology& topology) {
  const auto span = static_cast<int>(plan.shards.size());
  ShardingOption option{.split = split_of(plan, topology), .span = span, .stride = span};
  for (const Shard& shard : plan.shards) {
    option.width = std::max(option.width, shard.size.columns);
    option.runs.push_back(
        {shard.offset.rows, shard.size.rows, 1, shard.offset.columns, shard.size.columns});
    option.fixed_ranks.push_back(shard.rank);
  }
  return option;
}

TablePlan ShardingOption::table_plan(const Table& table, const std::vector<int>& first_ranks,
                                     double cache_load_factor) const {
  // Naming every field makes a new one fail to compile until it is carried over.
  const auto& [type, kernel, row_parts, column_parts, row_order, fills_hosts, exchange,
               blocks_per_sum] = split;
  return {.name = table.name,
          .module = table.module,
          .sharding_type = type,
          .compute_kernel = kernel,
          .cache_load_factor = cached() ? std::optional(cache_load_factor) : std::nullopt,
          .row_order = row_order,
          .shards = shards(first_ranks),
          .exchange = exchange};
}

}  // namespace rowstow
