#pragma once

#include <span>
#include <vector>

#include "smooth_cost.hpp"

namespace rowstow::internal {

struct Unit {
  int table = 0;
  int index = 0;
};

/// A placed assignment under local changes that keep to the tables' constraints. Changes are
/// staged, and then committed or rolled back: any number of moves, or one change of a choice.
class MoveEvaluator {
 public:
  MoveEvaluator(const SearchSpace& space, const Assignment& assignment, const Prices& prices,
                double scale_ms);

  const Assignment& assignment() const { return choices_; }
  const Candidate& candidate(int table) const { return *tables_[table].candidate; }
  int rank_of(Unit unit) const { return choices_[unit.table].ranks[unit.index]; }
  /// The load of the unit's first shard on the first class of device.
  const Load& first_load(int table) const { return tables_[table].loads.front(); }
  /// The units that have a choice of place, by first rank.
  const std::vector<Unit>& residents(int rank) const { return residents_[rank]; }
  /// The tables whose caches can change size.
  const std::vector<int>& resizable() const { return resizable_; }
  SmoothCost& cost() { return cost_; }

  /// Moves the unit to the site that holds `rank`, with all that must stay beside it. Returns
  /// false if that changes nothing or breaks a constraint.
  bool stage_move(Unit unit, int rank);
  /// Gives the table this candidate and cache size. Each unit goes to the best of the sites that
  /// hold `offered`, or one of its present ranks. Returns false if none is allowed.
  bool stage_choice(int table, int candidate, double cache_load_factor,
                    std::span<const int> offered);
  /// Keeps the shards where they are; the candidate must have the same ones.
  void stage_in_place(int table, int candidate, double cache_load_factor);

  /// By how many shards the staged change grows the plan.
  int staged_shard_change() const;
  bool commit();
  void rollback();

 private:
  struct TableState {
    const Candidate* candidate = nullptr;
    std::vector<Load> loads;
    /// Each unit's position among its rank's residents; empty if the units cannot move.
    std::vector<int> slots;
    int resizable_slot = -1;
  };
  struct Move {
    Unit unit;
    int from = 0;
  };

  int site_holding(const ShardingOption& option, int rank) const;
  void add_unit(const ShardingOption& option, const std::vector<Load>& loads, int first_rank);
  void remove_unit(const ShardingOption& option, const std::vector<Load>& loads, int first_rank);
  void shift(Unit unit, int first_rank);
  const Candidate& begin_choice(int table, int candidate, double cache_load_factor);
  int best_site(int table, const ShardingOption& option, std::span<const int> offered);
  void enlist(Unit unit);
  void unlist(Unit unit, int rank);
  void enlist_table(int table);
  void unlist_table(int table);

  const SearchSpace& space_;
  SmoothCost cost_;
  Assignment choices_;
  std::vector<TableState> tables_;
  std::vector<std::vector<Unit>> residents_;
  std::vector<int> resizable_;

  std::vector<Move> moves_;
  /// The table whose choice is staged, or -1.
  int staged_table_ = -1;
  Choice staged_choice_;
  std::vector<Load> staged_loads_;
};

}  // namespace rowstow::internal
