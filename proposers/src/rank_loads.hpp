#pragma once

#include <vector>

#include "rowstow/proposers/search_space.hpp"

namespace rowstow::internal {

/// With the memory of the space's own model, and the times of `timing`.
template <class CostUnder>
Load space_load(const SearchSpace& space, const CostModel& timing, CostUnder cost_under) {
  Load load = space.model().load_of(cost_under(space.model()));
  if (&timing != &space.model()) load.ms = timing.load_of(cost_under(timing)).ms;
  return load;
}

/// What the placed shards put on each rank and each pool of host memory.
class RankLoads {
 public:
  /// Empty but for the fixed loads.
  explicit RankLoads(const SearchSpace& space);
  RankLoads(const SearchSpace& space, const Assignment& assignment);
  /// The tables are in the space's order. The times are those of `timing`.
  RankLoads(const SearchSpace& space, const CostModel& timing,
            const std::vector<TablePlan>& tables);

  const Load& operator[](int rank) const { return loads_[rank]; }
  Bytes pool_used(int pool) const { return pool_used_[pool]; }
  Bytes free_hbm(int rank) const { return space_->rank(rank).hbm - loads_[rank].hbm; }
  Bytes free_ddr(int rank) const {
    const int pool = space_->rank(rank).pool;
    return space_->pools()[pool] - pool_used_[pool];
  }
  bool has_room(int rank, const Load& load) const {
    return load.hbm <= free_hbm(rank) && load.ddr <= free_ddr(rank);
  }

  void add(int rank, const Load& load) {
    loads_[rank] += load;
    pool_used_[space_->rank(rank).pool] += load.ddr;
  }
  void remove(int rank, const Load& load) {
    loads_[rank] -= load;
    pool_used_[space_->rank(rank).pool] -= load.ddr;
  }
  void set(int rank, const Load& load) {
    pool_used_[space_->rank(rank).pool] += load.ddr - loads_[rank].ddr;
    loads_[rank] = load;
  }

  /// Returns whether the unit's ranks are still within their memory.
  bool add_unit(const ShardingOption& option, const std::vector<Load>& loads, int first_rank);
  void remove_unit(const ShardingOption& option, const std::vector<Load>& loads, int first_rank);
  /// Adds a load, given by class of device, to every rank. An empty list is no load.
  void add_everywhere(const std::vector<Load>& by_class);
  void remove_everywhere(const std::vector<Load>& by_class);

  bool fits() const;
  /// Of each phase.
  PhaseTimes slowest() const;
  double cost() const { return space_->model().rating()(slowest()); }

 private:
  const SearchSpace* space_;
  std::vector<Load> loads_;
  std::vector<Bytes> pool_used_;
};

}  // namespace rowstow::internal
