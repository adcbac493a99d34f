#include "rank_loads.hpp"

namespace rowstow::internal {

RankLoads::RankLoads(const SearchSpace& space)
    : space_(&space), loads_(space.rank_count()), pool_used_(space.pools().size()) {
  for (int rank = 0; rank < space.rank_count(); ++rank) add(rank, space.rank(rank).fixed);
}

RankLoads::RankLoads(const SearchSpace& space, const Assignment& assignment) : RankLoads(space) {
  std::vector<Load> loads;
  std::vector<Load> everywhere(space.class_count());
  for (int table = 0; table < space.table_count(); ++table) {
    const Choice& choice = assignment[table];
    const Candidate& candidate = space.candidate(table, choice);
    for (std::size_t i = 0; i < candidate.every_rank.size(); ++i) {
      everywhere[i] += candidate.every_rank[i];
    }
    if (choice.ranks.empty()) continue;
    space.unit_loads(table, candidate, choice.cache_load_factor, loads);
    for (int first_rank : choice.ranks) add_unit(candidate.option, loads, first_rank);
  }
  add_everywhere(everywhere);
}

RankLoads::RankLoads(const SearchSpace& space, const CostModel& timing,
                     const std::vector<TablePlan>& tables)
    : RankLoads(space) {
  std::vector<Load> everywhere(space.class_count());
  for (std::size_t table = 0; table < tables.size(); ++table) {
    const TablePlan& plan = tables[table];
    const Split split = split_of(plan, space.spec().topology);
    for (int i = 0; i < space.class_count(); ++i) {
      everywhere[i] += space_load(space, timing, [&](const CostModel& model) {
        return model.every_rank_cost(table, split, space.first_of_class(i));
      });
    }
    for (const Shard& shard : plan.shards) {
      const ShardQuery query{
          table,     split, shard.offset.rows, shard.size, plan.cache_load_factor.value_or(0),
          shard.rank};
      add(shard.rank, space_load(space, timing,
                                 [&](const CostModel& model) { return model.shard_cost(query); }));
    }
  }
  add_everywhere(everywhere);
}

bool RankLoads::add_unit(const ShardingOption& option, const std::vector<Load>& loads,
                         int first_rank) {
  bool within = true;
  space_->for_each_shard(option, loads, first_rank, [&](int rank, const Load& load) {
    within = within && has_room(rank, load);
    add(rank, load);
  });
  return within;
}

void RankLoads::remove_unit(const ShardingOption& option, const std::vector<Load>& loads,
                            int first_rank) {
  space_->for_each_shard(option, loads, first_rank,
                         [&](int rank, const Load& load) { remove(rank, load); });
}

void RankLoads::add_everywhere(const std::vector<Load>& by_class) {
  if (by_class.empty()) return;
  for (int rank = 0; rank < space_->rank_count(); ++rank) {
    add(rank, by_class[space_->rank(rank).device_class]);
  }
}

void RankLoads::remove_everywhere(const std::vector<Load>& by_class) {
  if (by_class.empty()) return;
  for (int rank = 0; rank < space_->rank_count(); ++rank) {
    remove(rank, by_class[space_->rank(rank).device_class]);
  }
}

bool RankLoads::fits() const {
  for (int rank = 0; rank < space_->rank_count(); ++rank) {
    if (!has_room(rank, {})) return false;
  }
  return true;
}

PhaseTimes RankLoads::slowest() const {
  PhaseTimes times{};
  for (const Load& load : loads_) {
    for (std::size_t phase = 0; phase < kPhases; ++phase) {
      times[phase] = std::max(times[phase], load.ms[phase]);
    }
  }
  return times;
}

}  // namespace rowstow::internal
