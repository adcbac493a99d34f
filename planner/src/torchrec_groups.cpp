#include "torchrec_groups.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include "movement.hpp"
#include "rowstow/cost_model/internal/fbgemm_cache.hpp"
#include "rowstow/spec/internal/sharding_rules.hpp"
#include "rowstow/spec/layout.hpp"

namespace rowstow::internal {

std::vector<int> cache_families(const Spec& spec) {
  // Settings that are left out may split a family further, which never takes more memory.
  // A named module is one collection; among other tables, weighted ones need their own.
  const auto key_of = [&](const Table& table) {
    const bool sequence = is_sequence_table(table);
    return std::tuple(std::string_view(table.module), sequence ? table.embedding_dim : 0,
                      table.weighted && !sequence && table.module.empty(), table.data_type,
                      cache_element_bytes(table), table.torchrec.cache_algorithm,
                      optimizer_of(spec, table).type);
  };
  std::map<decltype(key_of(Table{})), int> numbers;
  std::vector<int> families;
  families.reserve(spec.tables.size());
  for (const Table& table : spec.tables) {
    families.push_back(numbers.try_emplace(key_of(table), numbers.size()).first->second);
  }
  return families;
}

std::vector<SharedCache> shared_caches(const Spec& spec, const Plan& plan) {
  if (spec.cost_model != CostModelKind::kTorchRec) return {};
  const std::vector<int> families = cache_families(spec);
  const std::vector<const TablePlan*> planned = plans_by_table(spec, plan);
  const bool by_width = pipeline_of(spec) == Pipeline::kPrefetch;
  std::map<std::tuple<int, int, ShardingType, std::int64_t>, SharedCache> found;
  for (std::size_t i = 0; i < planned.size(); ++i) {
    const TablePlan& entry = *planned[i];
    if (!entry.cache_load_factor) continue;
    const Table& table = spec.tables[i];
    const int row_parts = split_of(entry).row_parts;
    for (const Shard& shard : entry.shards) {
      const std::int64_t width = shard.size.columns;
      const double lines = fbgemm_cache_lines(static_cast<double>(table.num_embeddings), row_parts,
                                              shard.size.rows, *entry.cache_load_factor);
      SharedCache& cache =
          found[{shard.rank, families[i], entry.sharding_type, by_width ? width : 0}];
      cache.rank = shard.rank;
      cache.sharding_type = entry.sharding_type;
      cache.members.push_back({i, width, lines});
      cache.width = std::max(cache.width, width);
      cache.lines += lines;
      cache.max_lines = fbgemm_max_cache_lines(table.torchrec.cache_algorithm);
    }
  }
  std::vector<SharedCache> caches;
  for (auto& [key, cache] : found) {
    for (SharedCache::Member& member : cache.members) {
      const std::int64_t unused =
          (cache.width - member.width) * cache_element_bytes(spec.tables[member.table]);
      member.padding = static_cast<Bytes>(std::ceil(member.lines * static_cast<double>(unused)));
    }
    caches.push_back(std::move(cache));
  }
  return caches;
}

bool in_one_collection(const Table& one, const Table& other) {
  return one.module == other.module && one.embedding_dim == other.embedding_dim &&
         is_sequence_table(one) && is_sequence_table(other);
}

std::vector<MixedWidths> mixed_widths(const Spec& spec, const Plan& plan) {
  if (spec.cost_model != CostModelKind::kTorchRec) return {};
  const std::vector<const TablePlan*> planned = plans_by_table(spec, plan);
  std::vector<MixedWidths> collections;
  for (std::size_t i = 0; i < planned.size(); ++i) {
    const Table& table = spec.tables[i];
    if (planned[i]->sharding_type != ShardingType::kColumnWise || !is_sequence_table(table))
      continue;
    auto own = std::ranges::find_if(collections, [&](const MixedWidths& collection) {
      return in_one_collection(spec.tables[collection.tables.front()], table);
    });
    if (own == collections.end()) own = collections.emplace(own);
    own->tables.push_back(i);
    own->widths.push_back(planned[i]->shards.front().size.columns);
  }
  std::erase_if(collections, [](const MixedWidths& collection) {
    return std::ranges::min(collection.widths) == std::ranges::max(collection.widths);
  });
  return collections;
}

}  // namespace rowstow::internal
