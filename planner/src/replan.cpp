#include "rowstow/planner/replan.hpp"

#include <fmt/format.h>

#include <cmath>

#include "movement.hpp"
#include "problem.hpp"
#include "rowstow/proposers/internal/bound.hpp"
#include "rowstow/proposers/internal/revision.hpp"

namespace rowstow {
namespace {

/// A copy over the host link is not counted as moved, but should not be made for nothing.
constexpr double kRetieringWeight = 0.03;

class Replanner {
 public:
  Replanner(const Spec& spec, const Plan& old_plan, const Plan& fresh, const PlanOptions& options)
      : problem_(spec, options, {old_plan, fresh}),
        old_plans_(internal::plans_by_table(problem_.spec, old_plan)) {
    for (std::size_t i = 0; i < old_plans_.size(); ++i) {
      old_placements_.emplace_back(problem_.spec, problem_.spec.tables[i], old_plans_[i]);
    }
  }

  /// The tables must be in plan order.
  Movement movement_to(const Plan& plan) const {
    Movement movement;
    for (std::size_t i = 0; i < old_placements_.size(); ++i) {
      movement += old_placements_[i].movement_to(plan.tables[i]);
    }
    return movement;
  }

  /// The old plan's own rectangles, which no option may match if another planner made them.
  std::vector<TablePlan> unchanged() const {
    std::vector<TablePlan> tables;
    for (const TablePlan* table : old_plans_) {
      if (table != nullptr) tables.push_back(*table);
    }
    return tables;
  }

  std::vector<TablePlan> revised(const Plan& fresh, double limit_ms) const {
    const SearchSpace& space = problem_.space;
    if (std::isinf(problem_.search.relaxation.lower_bound_ms)) return fresh.tables;
    internal::MovementProblem task{.limit_ms = limit_ms};
    task.moved = [&](int table, const Choice& choice) {
      const ShardingOption& option = space.candidate(table, choice).option;
      const Movement movement = old_placements_[table].movement_to(
          option.shards(choice.ranks), option.split.compute_kernel, option.split.row_order);
      return static_cast<double>(movement.moved) +
             kRetieringWeight * static_cast<double>(movement.retiered);
    };
    for (int table = 0; table < space.table_count(); ++table) {
      const auto choice = internal::matching_choice(space, table, fresh.tables[table]);
      if (!choice) return fresh.tables;
      task.fresh.push_back(*choice);
      const TablePlan* old = old_plans_[table];
      task.homes.push_back(old != nullptr && !old->shards.empty()
                               ? internal::matching_choice(space, table, *old)
                               : std::nullopt);
    }
    const Assignment assignment = internal::least_movement(problem_.search, task);
    std::vector<TablePlan> tables = space.table_plans(assignment);
    // `table_plans` sorts each table's ranks, which here would move columns.
    for (int table = 0; table < space.table_count(); ++table) {
      const Choice& choice = assignment[table];
      tables[table].shards = space.candidate(table, choice).option.shards(choice.ranks);
    }
    return tables;
  }

  PlanResult result_of(std::vector<TablePlan> tables, double lower_bound_ms) const {
    PlanResult result{.plan = {.cost_model = problem_.spec.cost_model,
                               .search = SearchRecord{"replan"},
                               .tables = std::move(tables)}};
    result.evaluation = check(problem_.spec, result.plan, *problem_.model);
    if (!result.evaluation.valid()) return result;
    const double cost = result.evaluation.cost_ms;
    const Estimate estimate{cost, std::min(cost, lower_bound_ms)};
    result.plan.estimate = estimate;
    result.status = estimate.optimal() ? Status::kOptimal : Status::kFeasible;
    return result;
  }

  double bound_ms() const { return problem_.search.bound().ms; }

 private:
  internal::Problem problem_;
  std::vector<const TablePlan*> old_plans_;
  std::vector<internal::OldPlacement> old_placements_;
};

}  // namespace

ReplanResult replan(const Spec& spec, const Plan& old_plan, double tolerance,
                    const PlanOptions& options) {
  if (!(tolerance >= 0 && tolerance <= 100)) {
    throw InputError(fmt::format("tolerance = {:g}%: must be from 0% to 10000%", 100 * tolerance));
  }
  const PlanResult fresh = plan(spec, options);
  const Replanner replanner(spec, old_plan, fresh.plan, options);
  const double bound_ms =
      fresh.plan.estimate ? fresh.plan.estimate->lower_bound_ms : replanner.bound_ms();
  PlanResult kept = replanner.result_of(replanner.unchanged(), bound_ms);
  if (!fresh.found()) {
    if (!kept.found()) return {fresh};
    return {kept, tolerance, {}, kept.evaluation.cost_ms};
  }
  const Movement fresh_movement = replanner.movement_to(fresh.plan);
  ReplanResult best{fresh, tolerance, fresh_movement, fresh.evaluation.cost_ms, fresh_movement};
  const double limit_ms = fresh.evaluation.cost_ms * (1 + tolerance);
  // The margin covers sums that are taken in another order.
  const auto within = [&](const PlanResult& result) {
    return result.found() && result.evaluation.cost_ms <= limit_ms * (1 + 1e-9);
  };
  if (!within(kept)) {
    kept = replanner.result_of(replanner.revised(fresh.plan, limit_ms * (1 + 1e-10)), bound_ms);
  }
  if (!within(kept)) return best;
  const Movement movement = replanner.movement_to(kept.plan);
  // To move as much as the fresh plan is no reason to cost more.
  if (movement.moved == 0 || std::pair(movement.moved, kept.evaluation.cost_ms) <=
                                 std::pair(fresh_movement.moved, fresh.evaluation.cost_ms)) {
    best.movement = movement;
    best.result = std::move(kept);
  }
  return best;
}

}  // namespace rowstow
