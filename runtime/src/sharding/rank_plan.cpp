#include "sharding/rank_plan.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <map>
#include <set>

#include "rowstow/base/internal/text.hpp"
#include "rowstow/spec/internal/placement_check.hpp"

namespace rowstow {

namespace {

BatchLayout lay_out(const Spec& spec, const Layout& sizes) {
  BatchLayout layout;
  layout.id_capacity.resize(spec.tables.size());
  // The bytes in a row of each matrix, by its samples and type.
  std::map<std::pair<std::int64_t, DataType>, Bytes> strides, starts;
  for (std::size_t index : table_order(spec)) {
    const Table& table = spec.tables[index];
    layout.id_capacity[index] = sizes.table(index).id_capacity();
    const DataType type = output_type_of(spec, table);
    for (const Feature& feature : features_of(table)) {
      FeatureLayout entry{feature.name,
                          index,
                          feature.batch_size.value_or(batch_per_rank(spec)),
                          pooling_of(table, feature) == Pooling::kNone,
                          type,
                          table.embedding_dim};
      entry.stride = entry.columns * size_of(type);
      entry.mean = pooling_of(table, feature) == Pooling::kMean;
      if (!entry.sequence) {
        Bytes& stride = strides[{entry.samples, type}];
        entry.offset = stride;
        stride += entry.stride;
      }
      layout.features.push_back(entry);
    }
  }

  const auto append = [&](Bytes bytes) {
    const Bytes start = (layout.output_bytes + 255) / 256 * 256;
    layout.output_bytes = start + bytes;
    return start;
  };
  for (const auto& [key, stride] : strides) starts[key] = append(key.first * stride);
  const FeatureLayout* previous = nullptr;  // sequence feature
  for (FeatureLayout& feature : layout.features) {
    if (!feature.sequence) {
      feature.offset += starts[{feature.samples, feature.data_type}];
      feature.stride = strides[{feature.samples, feature.data_type}];
      continue;
    }
    feature.offset = previous != nullptr && previous->table == feature.table
                         ? previous->offset
                         : append(layout.id_capacity[feature.table] * feature.stride);
    previous = &feature;
  }
  return layout;
}

}  // namespace

BatchLayout batch_layout(const Spec& spec) {
  validate(spec);
  return lay_out(spec, Layout(spec));
}

namespace runtime {
namespace {

void fill_grid(TableGrid& grid, const TablePlan& placement, int own_rank) {
  std::set<std::int64_t> rows{physical_rows(*grid.table)};
  std::set<std::int64_t> columns{grid.table->embedding_dim};
  std::map<std::pair<std::int64_t, std::int64_t>, int> ranks;
  for (const Shard& shard : placement.shards) {
    if (shard.size.rows == 0) continue;
    rows.insert(shard.offset.rows);
    columns.insert(shard.offset.columns);
    ranks[{shard.offset.rows, shard.offset.columns}] = grid.replicated ? own_rank : shard.rank;
  }
  grid.row_starts.assign(rows.begin(), rows.end());
  grid.column_starts.assign(columns.begin(), columns.end());
  for (const auto& [corner, rank] : ranks) grid.ranks.push_back(rank);
}

}  // namespace

void check_plan(const Spec& spec, const Plan& placement) {
  validate(spec);
  const std::vector<std::string> faults = placement_faults(spec, placement);
  if (faults.empty()) return;
  throw InputError("the plan is not one for this spec: " + internal::listed(faults, 3),
                   "plan the spec again; `rowstow check` lists every fault");
}

std::uint32_t checked_count(std::int64_t count, const char* what) {
  constexpr std::int64_t kMax = std::numeric_limits<std::int32_t>::max() - 1024;
  if (count <= kMax) return static_cast<std::uint32_t>(count);
  throw InputError(
      fmt::format("one rank would hold {} {} in a step, and the limit is {}", count, what, kMax),
      "use a smaller batch or id_headroom, or spread the tables over more ranks");
}

RankPlan::RankPlan(Spec problem, const Plan& placement, int own_rank)
    : spec(std::move(problem)),
      layout(spec),
      batch(lay_out(spec, layout)),
      pipeline(pipeline_shape(spec)),
      rank(own_rank),
      world_size(spec.topology.world_size),
      shards(world_size) {
  std::map<std::pair<std::string, std::string>, const TablePlan*> planned;
  for (const TablePlan& table : placement.tables) planned[{table.module, table.name}] = &table;

  int features = 0;
  for (std::size_t index : table_order(spec)) {
    const Table& table = spec.tables[index];
    const TablePlan& placed = *planned.at({table.module, table.name});
    TableGrid grid{&table,
                   index,
                   qualified_name(table),
                   &layout.table(index),
                   split_of(placed),
                   placed.cache_load_factor.value_or(0)};
    grid.replicated = placed.sharding_type == ShardingType::kDataParallel;
    grid.direct = grid.layout->is_direct(grid.split);
    grid.cached = placed.compute_kernel == ComputeKernel::kFusedUvmCaching;
    grid.scored = table.pruning && table.pruning->has_scores();
    grid.optimizer = optimizer_of(spec, table).type;
    grid.output_type = output_type_of(spec, table);
    const Comms comms = spec.training.comms.value_or(Comms{grid.output_type, grid.output_type});
    grid.exchange = grid.layout->exchange_of(grid.split);
    grid.forward_type = grid.deduplicated() ? grid.layout->row_format().row_type : comms.forward;
    grid.backward_type = comms.backward;
    fill_grid(grid, placed, rank);

    grid.first_feature = features;
    grid.end_feature = features += static_cast<int>(features_of(table).size());
    for (int f = grid.first_feature; f < grid.end_feature; ++f) {
      if (batch.features[f].sequence) grid.sequence_bags += batch.features[f].samples;
    }
    grid.first_split = send_split_count;
    grid.first_bag = bags;
    send_split_count += grid.blocks() * grid.parts();
    bags += grid.layout->bags();
    id_capacity += grid.layout->id_capacity();
    max_table_ids = std::max(max_table_ids, grid.layout->id_capacity() * world_size);
    weighted = weighted || table.weighted;
    scored = scored || grid.scored;
    for (int block = 0; block < grid.blocks(); ++block) {
      for (int part = 0; part < grid.parts(); ++part) {
        shards[grid.rank_of(block, part)].push_back({static_cast<int>(tables.size()), block, part});
      }
    }
    tables.push_back(std::move(grid));
  }
  for (std::vector<ShardId>& owned : shards) {
    std::stable_partition(owned.begin(), owned.end(),
                          [&](ShardId id) { return tables[id.table].cached; });
  }
}

int RankPlan::table_named(const std::string& name) const {
  const auto found = std::ranges::find(tables, name, &TableGrid::name);
  if (found != tables.end()) return static_cast<int>(found - tables.begin());
  std::vector<std::string> names;
  names.reserve(tables.size());
  for (const TableGrid& table : tables) names.push_back(table.name);
  throw InputError(fmt::format("the spec has no table \"{}\"", internal::printable(name)),
                   internal::suggestion(name, names));
}

}  // namespace runtime
}  // namespace rowstow
