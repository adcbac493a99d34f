#pragma once

#include <optional>
#include <string>
#include <vector>

#include "rowstow/planner/check.hpp"

namespace rowstow {

/// What it takes to get from one placement to another. Bytes are weights with their optimizer
/// state; caches refill by themselves.
struct Movement {
  /// Must reach a rank that did not hold them.
  Bytes moved = 0;
  /// Stay on their rank, but cross between HBM and host memory.
  Bytes retiered = 0;
  /// Did not exist: new tables, rows and columns.
  Bytes created = 0;
  /// Whether `moved` is an expectation, because rows that were split lie in a new order.
  bool estimated = false;

  Movement& operator+=(const Movement& other);
};

struct TableChange {
  /// With its module.
  std::string name;
  /// One is absent for a table that was added or removed.
  std::optional<TablePlan> before;
  std::optional<TablePlan> after;
  Movement movement;
};

struct PlanDiff {
  /// If the old plan's rectangles do not match the old spec, it holds only those faults.
  Evaluation before;
  /// If the new plan's rectangles are at fault, nothing else is filled.
  Evaluation after;
  /// The tables that differ, those that move most first.
  std::vector<TableChange> tables;
  std::size_t unchanged_tables = 0;
  Movement movement;
  /// All weights and optimizer state under the new plan.
  Bytes total_bytes = 0;
};

/// `old_spec` serves only to rate the old plan. Throws InputError for an invalid spec.
PlanDiff diff(const Spec& old_spec, const Plan& old_plan, const Spec& spec, const Plan& plan);

}  // namespace rowstow
