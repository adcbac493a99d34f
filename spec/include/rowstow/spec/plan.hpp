#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "rowstow/spec/enums.hpp"
#include "rowstow/spec/units.hpp"

namespace rowstow {

struct Extent {
  std::int64_t rows = 0;
  std::int64_t columns = 0;

  bool operator==(const Extent&) const = default;
};

/// A rectangle of a table on a rank. It may have no rows.
struct Shard {
  int rank = 0;
  Extent offset;
  Extent size;

  bool operator==(const Shard&) const = default;
};

struct TablePlan {
  std::string name;
  std::string module;
  ShardingType sharding_type = ShardingType::kTableWise;
  ComputeKernel compute_kernel = ComputeKernel::kFused;
  /// Each shard's cache as a share of its rows; present exactly for `kFusedUvmCaching`.
  std::optional<double> cache_load_factor;
  /// The order in which the rectangles' rows lie.
  RowOrder row_order = RowOrder::kIdentity;
  std::vector<Shard> shards;
  Exchange exchange = Exchange::kPooled;

  bool operator==(const TablePlan&) const = default;
};

/// Predicted embedding work of one step, without `dense_ms`.
struct Estimate {
  double cost_ms = 0;
  /// No valid plan costs less.
  double lower_bound_ms = 0;

  /// How far above the bound the cost is, as a share of the bound.
  double gap() const { return lower_bound_ms > 0 ? cost_ms / lower_bound_ms - 1 : 0; }
  /// Proved within 0.01% of the best possible plan.
  bool optimal() const { return cost_ms <= lower_bound_ms * (1 + 1e-4); }

  bool operator==(const Estimate&) const = default;
};

/// One trial of the cache scale-up.
struct BudgetProbe {
  /// HBM handed out above the smallest caches, over all ranks.
  Bytes budget = 0;
  /// Absent if the shards did not pack.
  std::optional<double> cost_ms;

  bool operator==(const BudgetProbe&) const = default;
};

/// How a plan was found.
struct SearchRecord {
  std::string proposer;
  /// In the order tried.
  std::vector<BudgetProbe> probes;

  bool operator==(const SearchRecord&) const = default;
};

struct Plan {
  std::optional<CostModelKind> cost_model;
  std::optional<Estimate> estimate;
  std::optional<SearchRecord> search;
  std::vector<TablePlan> tables;

  bool operator==(const Plan&) const = default;
};

/// One shard with the table it belongs to. Both point into the plan.
struct RankShard {
  const TablePlan* table = nullptr;
  const Shard* shard = nullptr;
};

/// What one rank holds, in the plan's order.
std::vector<RankShard> shards_on_rank(const Plan& plan, int rank);
std::vector<RankShard> shards_on_rank(Plan&& plan, int rank) = delete;

/// Null if the plan has no such table.
const TablePlan* find_table(const Plan& plan, const std::string& name,
                            const std::string& module = {});

}  // namespace rowstow
