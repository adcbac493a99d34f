#pragma once

#include <vector>

#include "rowstow/proposers/proposer.hpp"

namespace rowstow::internal {

/// A placed plan's caches at every budget, with its shards left where they are. From the smallest
/// caches it climbs to the plan's own, then on as far as each rank has room, and then beyond that.
/// Within each stretch the steps that save the most time for a byte come first.
class CacheLadder {
 public:
  /// The tables are in the space's order. `timing` says what a step saves. The second stretch takes
  /// at most `fill` of each rank's free HBM.
  CacheLadder(const SearchSpace& space, const CostModel& timing, std::vector<TablePlan> tables,
              double fill = 1);

  /// HBM above that of the smallest caches, over all ranks: at the end of each stretch.
  double planned_budget() const { return ends_[0]; }
  double fitting_budget() const { return ends_[1]; }
  double largest_budget() const { return ends_[2]; }

  std::vector<TablePlan> at(double budget) const;

 private:
  struct Step {
    int table = 0;
    double from = 0;
    double to = 0;
    double saved_per_byte = 0;
  };
  struct Cache {
    double smallest = 0;
    /// The HBM for each unit of load factor: of every shard, and of all.
    std::vector<double> by_shard;
    double bytes = 0;
  };

  /// Along the lower convex hull of time against size, which bridges the flat stretch before a
  /// cliff.
  void add_steps(int table, double from, double to, std::vector<Step>& steps) const;
  std::vector<Step> steps_between(const std::vector<double>& from,
                                  const std::vector<double>& to) const;
  std::vector<double> free_hbm(double fill) const;

  const SearchSpace& space_;
  const CostModel& timing_;
  std::vector<TablePlan> tables_;
  std::vector<Split> splits_;
  std::vector<Cache> caches_;
  std::vector<Step> steps_;
  std::array<double, 3> ends_{};
};

/// The scale-up's search, run from a finished plan's splits over the budgets that fit.
std::vector<BudgetProbe> probe_budgets(const Search& search, const CacheLadder& ladder);

}  // namespace rowstow::internal
