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
        placed.push_back({rank_of(first_rank, position++), {row, column}, {run.rows, width}});
      }
    }
    column += width;
  }
  return placed;
}

TablePlan ShardingOption::table_plan(const Table& table, const std::vector<int>& first_ranks,
                                     double cache_load_factor) const {
  // Naming every field makes a new one fail to compile until it is carried over.
  const auto& [type, kernel, row_parts, column_parts, row_order, fills_hosts, exchange] = split;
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
