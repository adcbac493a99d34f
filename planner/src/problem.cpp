#include "problem.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "movement.hpp"
#include "rowstow/planner/internal/enumerator.hpp"
#include "rowstow/proposers/internal/parallel.hpp"
#include "rowstow/spec/internal/placement_check.hpp"

namespace rowstow::internal {
namespace {

Spec in_plan_order(const Spec& spec, const SearchOptions& options) {
  const auto require = [](bool holds, const char* name, double value, const char* range) {
    if (holds) return;
    throw InputError(fmt::format("{} = {}: must be {}", name, value, range));
  };
  require(options.effort >= 0 && options.effort <= 1e4, "effort", options.effort,
          "from 0 to 10000");
  require(options.probes >= 1 && options.probes <= 10000, "probes", options.probes,
          "from 1 to 10000");
  require(options.threads >= 0 && options.threads <= 1024, "threads", options.threads,
          "from 1 to 1024, or 0 for all cores");
  validate(spec);
  Spec ordered{spec.cost_model, spec.topology, spec.training};
  ordered.tables.reserve(spec.tables.size());
  for (std::size_t index : table_order(spec)) ordered.tables.push_back(spec.tables[index]);
  return ordered;
}

/// Leaves each column-split type only its narrowest width, as TorchRec's enumerator does.
void keep_narrowest(std::vector<ShardingOption>& options) {
  const std::vector<ShardingOption> all = options;
  std::erase_if(options, [&](const ShardingOption& option) {
    return std::ranges::any_of(all, [&](const ShardingOption& other) {
      return other.split.sharding_type == option.split.sharding_type && other.width < option.width;
    });
  });
}

/// Rows that another planner has cut or ordered in its own way can then stay where they are.
void add_old_split(const Spec& spec, const Table& table, const TablePlan& old,
                   std::vector<ShardingOption>& options) {
  if (spec.cost_model != CostModelKind::kNative ||
      !placement_faults({spec.cost_model, spec.topology, spec.training, {table}},
                        {.cost_model = spec.cost_model, .tables = {old}})
           .empty()) {
    return;
  }
  const Split split = split_of(old, spec.topology);
  if (split.row_parts == 1 || split.column_parts > 1) return;
  std::vector<Shard> shards = old.shards;
  std::ranges::stable_sort(shards, {}, [](const Shard& shard) { return shard.offset.rows; });
  const bool listed = std::ranges::any_of(options, [&](const ShardingOption& option) {
    return option.split == split && shards[0].rank % option.stride == 0 &&
           option.shards({shards[0].rank}) == shards;
  });
  if (listed) return;
  const auto span = static_cast<int>(shards.size());
  ShardingOption own{split, table.embedding_dim, {}, span, span};
  for (const Shard& shard : shards) {
    own.runs.push_back({shard.offset.rows, shard.size.rows, 1});
    own.fixed_ranks.push_back(shard.rank);
  }
  // The packers take each shard of a unit to have a rank of its own.
  if (std::ssize(std::set(own.fixed_ranks.begin(), own.fixed_ranks.end())) == span)
    options.push_back(std::move(own));
}

std::vector<std::vector<ShardingOption>> all_options(const Spec& spec, const CostModel& model,
                                                     const SearchOptions& search,
                                                     const Plan& old_plan,
                                                     const Tightening& limits) {
  const std::vector<const TablePlan*> old = plans_by_table(spec, old_plan);
  std::vector<std::vector<ShardingOption>> options(spec.tables.size());
  parallel_for(static_cast<int>(options.size()), search.threads, [&](int table) {
    options[table] = enumerate_options(spec, model, table);
    limits.filter(table, options[table]);
    if (!search.uses(Technique::kAllWidths)) keep_narrowest(options[table]);
    if (old[table] != nullptr) add_old_split(spec, spec.tables[table], *old[table], options[table]);
  });
  return options;
}

bool is_well_formed(const SearchSpace& space, const Assignment& assignment) {
  if (std::ssize(assignment) != space.table_count()) return false;
  for (int table = 0; table < space.table_count(); ++table) {
    const Choice& choice = assignment[table];
    if (choice.candidate < 0 || choice.candidate >= std::ssize(space.candidates(table)))
      return false;
  }
  return true;
}

}  // namespace

Problem::Problem(const Spec& unordered, const PlanOptions& options, const Plan& old_plan,
                 const Tightening& limits)
    : spec(in_plan_order(unordered, options.search)),
      model(limits.applied_to(options.cost_model ? options.cost_model(spec) : make_cost_model(spec),
                              spec)),
      space(spec, *model, all_options(spec, *model, options.search, old_plan, limits),
            options.search.threads),
      search(space, options.search) {}

Plan Problem::plan_of(const Proposal& proposal, const std::string& proposer) const {
  if (!proposal.assignment || !is_well_formed(space, *proposal.assignment)) {
    throw Error(fmt::format("proposer {} did not choose one candidate for each table", proposer));
  }
  return {.cost_model = spec.cost_model,
          .search = SearchRecord{proposer, proposal.probes},
          .tables = space.table_plans(*proposal.assignment)};
}

}  // namespace rowstow::internal
