#include "rowstow/planner/diff.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "movement.hpp"

namespace rowstow {
namespace internal {
namespace {

/// The length that two half-open ranges share. In doubles, since an old plan is not checked.
double overlap(double start, double length, double other_start, double other_length) {
  return std::max(
      0.0, std::min(start + length, other_start + other_length) - std::max(start, other_start));
}

std::int64_t end_of(std::int64_t offset, std::int64_t size) {
  constexpr std::int64_t kLongest = std::int64_t{1} << 61;
  return std::clamp<std::int64_t>(offset, 0, kLongest) +
         std::clamp<std::int64_t>(size, 0, kLongest);
}

}  // namespace

OldPlacement::OldPlacement(const Spec& spec, const Table& table, const TablePlan* old_plan)
    : hashed_(table.hashing.has_value()),
      rows_(physical_rows(table)),
      element_bytes_(size_of(table.data_type)),
      optimizer_(optimizer_of(spec, table).type) {
  if (old_plan == nullptr) return;
  held_ = old_plan->shards;
  std::ranges::stable_sort(held_, {}, &Shard::rank);
  old_order_ = old_plan->row_order;
  was_on_host_ = is_offloaded(old_plan->compute_kernel);
  for (const Shard& shard : held_) {
    old_size_.rows = std::max(old_size_.rows, end_of(shard.offset.rows, shard.size.rows));
    old_size_.columns =
        std::max(old_size_.columns, end_of(shard.offset.columns, shard.size.columns));
  }
}

double OldPlacement::bytes_of(Extent size) const {
  return static_cast<double>(size.rows) *
         static_cast<double>(size.columns * element_bytes_ +
                             4 * state_floats(optimizer_, size.columns));
}

Movement OldPlacement::movement_to(const std::vector<Shard>& shards, ComputeKernel kernel,
                                   RowOrder order) const {
  // A scrambled order depends on the number of rows. Between unrelated orders, a block holds
  // its share of any other block's rows.
  const bool same_order =
      order == old_order_ && (order == RowOrder::kIdentity || rows_ == old_size_.rows);
  const auto old_rows = static_cast<double>(old_size_.rows);
  const auto rows = static_cast<double>(rows_);
  // A key lies as far down a hashed table whatever the capacity, so the rows stretch evenly.
  const double stretch = hashed_ && old_rows > 0 ? old_rows / rows : 1;
  const auto rows_within = [&](const Shard& shard, double first, double count) {
    return overlap(stretch * shard.offset.rows, stretch * shard.size.rows, first, count) /
           std::max(stretch, 1.0);
  };
  Movement movement;
  for (const Shard& shard : shards) {
    if (shard.size.rows == 0) continue;
    const double rows_before = order == RowOrder::kIdentity || same_order
                                   ? rows_within(shard, 0, old_rows)
                                   : shard.size.rows * std::min(1.0, old_rows / rows);
    const double existed =
        rows_before * overlap(shard.offset.columns, shard.size.columns, 0, old_size_.columns);
    double stayed = 0;
    for (auto held = std::ranges::lower_bound(held_, shard.rank, {}, &Shard::rank);
         held != held_.end() && held->rank == shard.rank && existed > 0; ++held) {
      const double shared_rows = same_order ? rows_within(shard, held->offset.rows, held->size.rows)
                                            : rows_before * held->size.rows / old_rows;
      stayed += shared_rows * overlap(shard.offset.columns, shard.size.columns,
                                      held->offset.columns, held->size.columns);
      movement.estimated |=
          !same_order && held->size.rows < old_size_.rows && shard.size.rows < rows_;
    }
    stayed = std::clamp(stayed, 0.0, existed);
    const double area = static_cast<double>(shard.size.rows) * shard.size.columns;
    const auto bytes = [&](double cells) {
      return std::llround(cells * bytes_of(shard.size) / area);
    };
    movement.moved += bytes(existed - stayed);
    movement.created += bytes(area - existed);
    if (is_offloaded(kernel) != was_on_host_) movement.retiered += bytes(stayed);
  }
  return movement;
}

std::vector<const TablePlan*> plans_by_table(const Spec& spec, const Plan& plan) {
  std::map<std::pair<std::string_view, std::string_view>, const TablePlan*> by_name;
  for (const TablePlan& table : plan.tables) by_name[{table.module, table.name}] = &table;
  std::vector<const TablePlan*> plans;
  plans.reserve(spec.tables.size());
  for (const Table& table : spec.tables) plans.push_back(by_name[{table.module, table.name}]);
  return plans;
}

}  // namespace internal

Movement& Movement::operator+=(const Movement& other) {
  moved += other.moved;
  retiered += other.retiered;
  created += other.created;
  estimated = estimated || other.estimated;
  return *this;
}

PlanDiff diff(const Spec& old_spec, const Plan& old_plan, const Spec& spec, const Plan& plan) {
  PlanDiff result{.after = check(spec, plan)};
  if (result.after.ranks.empty()) return result;
  result.before = check(old_spec, old_plan);
  const auto before = internal::plans_by_table(spec, old_plan);
  const auto after = internal::plans_by_table(spec, plan);
  for (std::size_t i : table_order(spec)) {
    const internal::OldPlacement old_placements(spec, spec.tables[i], before[i]);
    for (const Shard& shard : after[i]->shards) {
      result.total_bytes += std::llround(old_placements.bytes_of(shard.size));
    }
    if (before[i] != nullptr && *before[i] == *after[i]) {
      ++result.unchanged_tables;
      continue;
    }
    TableChange change{
        qualified_name(spec.tables[i]), {}, *after[i], old_placements.movement_to(*after[i])};
    if (before[i] != nullptr) change.before = *before[i];
    result.movement += change.movement;
    result.tables.push_back(std::move(change));
  }
  const std::set<const TablePlan*> kept(before.begin(), before.end());
  for (const TablePlan& table : old_plan.tables) {
    if (kept.contains(&table)) continue;
    result.tables.push_back({qualified_name(table.module, table.name), table});
  }
  std::ranges::stable_sort(result.tables, std::greater{}, [](const TableChange& change) {
    return std::pair(change.movement.moved, change.movement.retiered + change.movement.created);
  });
  return result;
}

}  // namespace rowstow
