#include "problem.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <tuple>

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
  ordered.origin.notes = spec.origin.notes;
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

/// Shards that were cut or placed in a way that no option lists can then stay where they are.
void add_own_split(const Spec& spec, const Table& table, const TablePlan& old,
                   std::vector<ShardingOption>& options) {
  if (spec.cost_model != CostModelKind::kNative ||
      old.sharding_type == ShardingType::kDataParallel || !table.constraints.colocate.empty() ||
      !placement_faults({spec.cost_model, spec.topology, spec.training, {table}},
                        {.cost_model = spec.cost_model, .tables = {old}})
           .empty()) {
    return;
  }
  TablePlan sorted = old;
  std::ranges::stable_sort(sorted.shards, {}, [](const Shard& shard) {
    return std::tuple(shard.offset.columns, shard.offset.rows, shard.rank);
  });
  const ShardingOption own = ShardingOption::of(sorted, spec.topology);
  const bool listed = std::ranges::any_of(options, [&](const ShardingOption& option) {
    if (option.split != own.split || option.shard_count() != own.span) return false;
    std::vector<int> first_ranks;
    for (int unit = 0; unit < option.units(); ++unit) {
      first_ranks.push_back(option.fixed_ranks.empty() ? own.fixed_ranks[unit * option.span] : 0);
      if (first_ranks.back() % option.stride != 0) return false;
    }
    return option.shards(first_ranks) == sorted.shards;
  });
  if (!listed) options.push_back(own);
}

/// Among many tables, a small one gains nothing from many shards, and each option takes time. Gives
/// the most shards that are worth listing for each table.
std::vector<double> shard_limits(const Spec& spec, const CostModel& model) {
  constexpr std::size_t kMany = 150;
  std::vector<double> limits(spec.tables.size(), HUGE_VAL);
  if (spec.cost_model != CostModelKind::kNative || limits.size() < kMany) return limits;
  std::vector<Load> whole;
  double rank_ms = 0;
  Bytes hbm = usable_hbm(spec, 0);
  const Bytes ddr = usable_ddr(spec.topology, 0);
  if (hbm == 0) hbm = ddr;
  for (std::size_t i = 0; i < limits.size(); ++i) {
    const Extent size{physical_rows(spec.tables[i]), spec.tables[i].embedding_dim};
    whole.push_back(model.load_of(model.shard_cost({.table = i, .size = size})));
    rank_ms += exposed_ms(whole.back().ms) / spec.topology.world_size;
  }
  for (std::size_t i = 0; i < limits.size(); ++i) {
    const double ranks_filled =
        std::max(exposed_ms(whole[i].ms) / rank_ms,
                 static_cast<double>(whole[i].hbm + whole[i].ddr) / static_cast<double>(hbm + 1));
    limits[i] = 2 + 24 * ranks_filled;
  }
  return limits;
}

void drop_finer(std::vector<ShardingOption>& options, double limit) {
  for (const ShardingOption& option : options) {
    if (option.split.sharding_type != ShardingType::kDataParallel &&
        option.shard_count() <= limit) {
      std::erase_if(options, [&](const ShardingOption& other) {
        return other.split.sharding_type != ShardingType::kDataParallel &&
               other.shard_count() > limit;
      });
      return;
    }
  }
}

std::vector<std::vector<ShardingOption>> all_options(const Spec& spec, const CostModel& model,
                                                     const SearchOptions& search,
                                                     const std::vector<Plan>& own_plans,
                                                     const Tightening& limits) {
  std::vector<std::vector<const TablePlan*>> own;
  own.reserve(own_plans.size());
  for (const Plan& plan : own_plans) own.push_back(plans_by_table(spec, plan));
  const std::vector<double> most_shards = shard_limits(spec, model);
  std::vector<std::vector<ShardingOption>> options(spec.tables.size());
  parallel_for(static_cast<int>(options.size()), search.threads, [&](int table) {
    options[table] = enumerate_options(spec, model, table);
    limits.filter(table, options[table]);
    if (!search.uses(Technique::kAllWidths)) keep_narrowest(options[table]);
    drop_finer(options[table], most_shards[table]);
    for (const auto& plans : own) {
      if (plans[table] != nullptr)
        add_own_split(spec, spec.tables[table], *plans[table], options[table]);
    }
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

Problem::Problem(const Spec& unordered, const PlanOptions& options,
                 const std::vector<Plan>& own_plans, const Tightening& limits)
    : spec(in_plan_order(unordered, options.search)),
      model(limits.applied_to(options.cost_model ? options.cost_model(spec) : make_cost_model(spec),
                              spec)),
      space(spec, *model, all_options(spec, *model, options.search, own_plans, limits),
            options.search.threads),
      search_options(options.search),
      search(space, search_options) {}

Plan Problem::plan_of(const Proposal& proposal, const std::string& proposer) const {
  const bool cut = !proposal.tables.empty();
  if (!cut && (!proposal.assignment || !is_well_formed(space, *proposal.assignment))) {
    throw Error(fmt::format("proposer {} did not choose one candidate for each table", proposer));
  }
  return {.cost_model = spec.cost_model,
          .search = SearchRecord{proposer, proposal.probes},
          .tables = cut ? proposal.tables : space.table_plans(*proposal.assignment)};
}

}  // namespace rowstow::internal
