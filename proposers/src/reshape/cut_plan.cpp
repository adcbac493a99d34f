#include "cut_plan.hpp"

#include <algorithm>
#include <span>
#include <tuple>
#include <utility>

#include "rowstow/spec/internal/sharding_rules.hpp"

namespace rowstow::internal {
namespace {

/// Asking the cost model takes about as long as touching this many ranks.
constexpr int kShardCostWork = 5;

}  // namespace

Cutting Cutting::of(const TablePlan& plan) {
  std::vector<Shard> shards = plan.shards;
  std::erase_if(shards, [](const Shard& shard) { return shard.size.rows == 0; });
  std::ranges::stable_sort(shards, {}, [](const Shard& shard) {
    return std::pair(shard.offset.columns, shard.offset.rows);
  });
  Cutting cutting{plan.compute_kernel, plan.exchange, plan.cache_load_factor.value_or(0)};
  for (const Shard& shard : shards) {
    if (shard.offset.columns == 0) cutting.rows.push_back(shard.size.rows);
    if (cutting.widths.empty() || (shard.offset.rows == 0 && !cutting.replicated())) {
      cutting.widths.push_back(shard.size.columns);
    }
    cutting.ranks.push_back(shard.rank);
  }
  return cutting;
}

Freedom::Freedom(const SearchSpace& space, int table) {
  const Spec& spec = space.spec();
  const Table& own = spec.tables[table];
  for (ShardingType type : requested_types(spec, own)) types |= 1U << static_cast<unsigned>(type);
  kernels = allowed_kernels(spec, own, ShardingType::kTableWise);
  if (space.cache_sizes(table).load_factors.empty())
    std::erase(kernels, ComputeKernel::kFusedUvmCaching);
  exchanges = distinct_exchanges(spec, own, ShardingType::kTableWise);
  rows = physical_rows(own);
  width = own.embedding_dim;
  narrowest = narrowest_width(spec, own);
  widest = widest_width(spec, own);
  if (maps_ids(own))
    std::tie(row_unit, row_order) = std::pair(rowstow::row_unit(own), RowOrder::kIdentity);
  has_hot_rows = !space.model().hot_rows(table, row_order).empty();
}

std::optional<ShardingType> Freedom::type_for(bool by_row, bool by_column, bool one_domain) const {
  using enum ShardingType;
  for (const auto& [type, suits] : {std::pair(kTableWise, !by_row && !by_column),
                                    {kTableColumnWise, !by_row && by_column && one_domain},
                                    {kColumnWise, !by_row},
                                    {kRowWise, !by_column},
                                    {kTableRowWise, !by_column && one_domain},
                                    {kTableColumnWise, !by_row && one_domain},
                                    {kGridShard, true}}) {
    if (suits && allows(type)) return type;
  }
  return std::nullopt;
}

CutPlan::CutPlan(const SearchSpace& space, const CostModel& timing, const Prices& prices,
                 double scale_ms)
    : space_(space),
      timing_(timing),
      cost_(space, RankLoads(space), prices, scale_ms),
      tables_(space.table_count()),
      residents_(space.rank_count()) {
  freedoms_.reserve(tables_.size());
  for (int table = 0; table < space.table_count(); ++table) freedoms_.emplace_back(space, table);
}

void CutPlan::assign(const std::vector<TablePlan>& tables) {
  for (int table = 0; table < space_.table_count(); ++table) {
    if (stage(table, Cutting::of(tables[table]))) commit();
  }
}

Load CutPlan::shard_load(int table, const Split& split, double cache_load_factor,
                         std::int64_t first_row, Extent size, int rank) {
  cost_.count_work(kShardCostWork);
  const ShardQuery query{
      static_cast<std::size_t>(table), split, first_row, size, cache_load_factor, rank};
  return space_load(space_, timing_,
                    [&](const CostModel& model) { return model.shard_cost(query); });
}

void CutPlan::lift(int table) {
  const State& state = tables_[table];
  for (std::size_t i = 0; i < state.loads.size(); ++i)
    cost_.remove(state.shards[i].rank, state.loads[i]);
}

bool CutPlan::describe(State& state) const {
  const Cutting& cutting = state.cutting;
  const Freedom& freedom = freedoms_[state.table];
  const Topology& topology = space_.spec().topology;
  const std::vector<int>& allowed = space_.allowed_ranks(state.table);
  const bool replicas = cutting.replicated();
  bool one_domain = true;
  bool fills = cutting.row_parts() > 1;
  state.shards.clear();
  auto rank = cutting.ranks.begin();
  std::int64_t column = 0;
  for (const std::int64_t width : cutting.widths) {
    if (width < freedom.narrowest || width > freedom.widest) return false;
    fills = fills && cutting.row_parts() % topology.domain_size() == 0 &&
            fills_hosts({rank, rank + cutting.row_parts()}, topology);
    std::int64_t row = 0;
    for (const std::int64_t rows : cutting.rows) {
      if (rows <= 0 || row % freedom.row_unit != 0) return false;
      if (!allowed.empty() && !std::ranges::binary_search(allowed, *rank)) return false;
      one_domain =
          one_domain && topology.domain_of(*rank) == topology.domain_of(cutting.ranks.front());
      state.shards.push_back({*rank++, {row, column}, {rows, width}});
      row += replicas ? 0 : rows;
    }
    column += width;
  }
  if (replicas) {
    state.split = {ShardingType::kDataParallel, ComputeKernel::kDense};
    return true;
  }
  const bool by_row = cutting.row_parts() > 1;
  const auto type = freedom.type_for(by_row, cutting.column_parts() > 1, one_domain);
  if (!type) return false;
  // Only pooled sums are added in a domain, so under other exchanges a move changes one shard.
  const bool pooled = cutting.exchange == Exchange::kPooled;
  state.split = {*type,
                 cutting.kernel,
                 cutting.row_parts(),
                 cutting.column_parts(),
                 by_row ? freedom.row_order : RowOrder::kIdentity,
                 fills && pooled,
                 cutting.exchange,
                 pooled ? blocks_per_sum(state.shards, cutting.row_parts(), topology) : 0};
  return true;
}

bool CutPlan::stage(int table, const Cutting& cutting) {
  State& next = staged_[staged_count_];
  const State& now = tables_[table];
  next.table = table;
  next.cutting = cutting;
  cost_.count_work(4 + cutting.shard_count() / 3);
  if (!describe(next)) return false;
  ++staged_count_;

  const bool same_split = next.split == now.split && !now.shards.empty();
  const bool same_kind = same_split && cutting.cache_load_factor == now.cutting.cache_load_factor;
  const bool place_matters = freedoms_[table].has_hot_rows && cutting.exchange == Exchange::kPooled;
  const auto costs_the_same = [&](const Shard& a, const Shard& b) {
    return a.size == b.size && (!place_matters || a.offset.rows == b.offset.rows) &&
           space_.rank(a.rank).device_class == space_.rank(b.rank).device_class;
  };
  next.loads.resize(next.shards.size());
  if (!same_kind) lift(table);
  for (std::size_t i = 0; i < next.shards.size(); ++i) {
    const Shard& shard = next.shards[i];
    if (same_kind && costs_the_same(shard, now.shards[i])) {
      next.loads[i] = now.loads[i];
      if (shard.rank == now.shards[i].rank) continue;
    } else if (i > 0 && costs_the_same(shard, next.shards[i - 1])) {
      next.loads[i] = next.loads[i - 1];
    } else {
      next.loads[i] = shard_load(table, next.split, cutting.cache_load_factor, shard.offset.rows,
                                 shard.size, shard.rank);
    }
    if (same_kind) cost_.remove(now.shards[i].rank, now.loads[i]);
    cost_.add(shard.rank, next.loads[i]);
  }
  next.every_rank = now.every_rank;
  if (same_split) return true;
  next.every_rank.clear();
  for (int index = 0; index < space_.class_count(); ++index) {
    cost_.count_work(kShardCostWork);
    next.every_rank.push_back(space_load(space_, timing_, [&](const CostModel& model) {
      return model.every_rank_cost(table, next.split, space_.first_of_class(index));
    }));
  }
  cost_.replace_everywhere(now.every_rank, next.every_rank);
  return true;
}

int CutPlan::staged_shard_change() const {
  int change = 0;
  for (int i = 0; i < staged_count_; ++i) {
    change += staged_[i].cutting.shard_count() - tables_[staged_[i].table].cutting.shard_count();
  }
  return change;
}

bool CutPlan::commit() {
  const int count = std::exchange(staged_count_, 0);
  if (!cost_.commit()) return false;
  for (State& next : std::span(staged_).first(count)) {
    const int table = next.table;
    const Cutting& before = tables_[table].cutting;
    const Cutting& after = next.cutting;
    const auto stays = [&](int i) {
      return i < std::min(before.shard_count(), after.shard_count()) &&
             before.ranks[i] == after.ranks[i] && !before.replicated() && !after.replicated();
    };
    for (int i = 0; i < before.shard_count() && !before.replicated(); ++i) {
      if (stays(i)) continue;
      std::vector<ShardId>& listed = residents_[before.ranks[i]];
      *std::ranges::find_if(
          listed, [&](ShardId id) { return id.table == table && id.index == i; }) = listed.back();
      listed.pop_back();
    }
    for (int i = 0; i < after.shard_count() && !after.replicated(); ++i) {
      if (!stays(i)) residents_[after.ranks[i]].push_back({table, i});
    }
    std::swap(tables_[table], next);
  }
  return true;
}

void CutPlan::rollback() {
  cost_.rollback();
  staged_count_ = 0;
}

std::vector<TablePlan> CutPlan::table_plans() const {
  std::vector<TablePlan> plans;
  plans.reserve(tables_.size());
  for (std::size_t i = 0; i < tables_.size(); ++i) {
    const State& state = tables_[i];
    const ShardingOption unplaced{.split = state.split};
    plans.push_back(
        unplaced.table_plan(space_.spec().tables[i], {}, state.cutting.cache_load_factor));
    plans.back().shards = state.shards;
  }
  return plans;
}

}  // namespace rowstow::internal
