#pragma once

#include <vector>

#include "rowstow/planner/diff.hpp"

namespace rowstow::internal {

/// Where one table's rows lie now, from which the way to any other placement is measured.
class OldPlacement {
 public:
  /// `old_plan` is null for a new table.
  OldPlacement(const Spec& spec, const Table& table, const TablePlan* old_plan);

  Movement movement_to(const std::vector<Shard>& shards, ComputeKernel kernel,
                       RowOrder order) const;
  Movement movement_to(const TablePlan& plan) const {
    return movement_to(plan.shards, plan.compute_kernel, plan.row_order);
  }
  /// Of a rectangle's weights and optimizer state.
  double bytes_of(Extent size) const;

 private:
  /// By rank.
  std::vector<Shard> held_;
  Extent old_size_;
  RowOrder old_order_ = RowOrder::kIdentity;
  bool was_on_host_ = false;
  bool hashed_;
  std::int64_t rows_;
  int element_bytes_;
  OptimizerType optimizer_;
};

/// For each of the spec's tables, its part of the plan; null if it has none.
std::vector<const TablePlan*> plans_by_table(const Spec& spec, const Plan& plan);

}  // namespace rowstow::internal
