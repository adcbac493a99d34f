#include <algorithm>
#include <map>
#include <utility>

#include "rowstow/spec/layout.hpp"

namespace rowstow {

bool fills_hosts(const std::vector<int>& ranks, const Topology& topology) {
  const int local = topology.domain_size();
  if (local <= 1 || local == topology.world_size || std::ssize(ranks) % local != 0) return false;
  for (int i = 0; i < std::ssize(ranks); ++i) {
    const bool follows =
        i % local == 0 ? i == 0 || ranks[i] > ranks[i - 1] : ranks[i] == ranks[i - 1] + 1;
    if (!follows || ranks[i] % local != i % local) return false;
  }
  return true;
}

double blocks_per_sum(const std::vector<Shard>& shards, int row_parts, const Topology& topology) {
  const int most = std::min(row_parts, topology.domain_size());
  if (most == 1 || topology.domain_count() == 1) return 0;
  std::vector<std::pair<std::int64_t, int>> places;
  places.reserve(shards.size());
  for (const Shard& shard : shards) {
    if (shard.size.rows > 0)
      places.emplace_back(shard.offset.columns, topology.domain_of(shard.rank));
  }
  if (!std::ranges::is_sorted(places)) std::ranges::sort(places);
  const auto blocks = static_cast<int>(places.size());
  int groups = 0;
  for (int i = 0, first = 0; i < blocks; ++i) {
    if (places[i] != places[first]) first = i;
    if ((i - first) % most == 0) ++groups;
  }
  return blocks == groups * most ? 0 : static_cast<double>(blocks) / groups;
}

Split split_of(const TablePlan& table, const Topology& topology) {
  // Naming every field makes a new one fail to compile until it is carried over.
  const auto& [name, module, type, kernel, load_factor, row_order, shards, exchange] = table;
  Split split{.sharding_type = type,
              .compute_kernel = kernel,
              .row_order = row_order,
              .exchange = exchange};
  if (type == ShardingType::kDataParallel || shards.empty()) return split;
  std::map<std::int64_t, std::vector<const Shard*>> columns;
  for (const Shard& shard : shards) columns[shard.offset.columns].push_back(&shard);
  split.column_parts = static_cast<int>(columns.size());
  split.row_parts = static_cast<int>((shards.size() + columns.size() - 1) / columns.size());
  split.fills_hosts = std::ranges::all_of(columns, [&](auto& column) {
    std::ranges::sort(column.second, {}, [](const Shard* shard) { return shard->offset.rows; });
    std::vector<int> ranks;
    for (const Shard* shard : column.second) {
      if (shard->size.rows == 0) return false;
      ranks.push_back(shard->rank);
    }
    return fills_hosts(ranks, topology);
  });
  split.blocks_per_sum = blocks_per_sum(shards, split.row_parts, topology);
  return split;
}

}  // namespace rowstow
