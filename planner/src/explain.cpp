#include "rowstow/planner/explain.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "alternatives.hpp"
#include "movement.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/proposers/internal/cache_ladder.hpp"
#include "rowstow/proposers/internal/revision.hpp"

namespace rowstow {
namespace {

using internal::Problem;

constexpr int kCurveSteps = 24;
/// The curve goes on to this many times the budget that fits.
constexpr double kCurveReach = 1.5;

CostParts parts_of(const Evaluation& evaluation, const CostModel& model) {
  Cost total;
  for (const RankEstimate& rank : evaluation.ranks) total += rank.cost;
  total[TimeTerm::kPrefetch] = 0;
  for (double& ms : total.ms) ms /= static_cast<double>(evaluation.ranks.size());
  const double without_delay = evaluation.cost_ms - evaluation.prefetch_delay_ms;
  const double even_ms = std::min(without_delay, model.rating()(model.load_of(total).ms));
  return {even_ms, without_delay - even_ms, evaluation.prefetch_delay_ms};
}

std::vector<PhaseBound> phases_of(const Evaluation& evaluation, const CostModel& model) {
  std::vector<PhaseBound> phases(kPhases);
  for (TimeTerm term : all_values<TimeTerm>()) {
    phases[model.phases()[static_cast<std::size_t>(term)]].terms.push_back(term);
  }
  phases[kOverlappedPhase].overlapped = true;
  for (int rank = 0; rank < std::ssize(evaluation.ranks); ++rank) {
    const PhaseTimes ms = model.load_of(evaluation.ranks[rank].cost).ms;
    for (std::size_t i = 0; i < kPhases; ++i) {
      phases[i].mean_ms += ms[i] / static_cast<double>(evaluation.ranks.size());
      if (ms[i] <= phases[i].slowest_ms) continue;
      phases[i].slowest_ms = ms[i];
      phases[i].slowest_rank = rank;
    }
  }
  std::erase_if(phases, [](const PhaseBound& phase) { return phase.slowest_ms == 0; });
  return phases;
}

/// The work in words, with what it waits for.
std::string describe_term(const Spec& spec, const Plan& plan, int rank, TimeTerm term) {
  const Bandwidths rates = device_figures(spec.topology, rank).bandwidth;
  const std::string host_link = fmt::format("the host link ({})", format_rate(rates.host_link));
  const std::string links =
      spec.topology.domain_count() > 1
          ? fmt::format("the links between hosts ({}) and within them ({})",
                        format_rate(rates.inter_host), format_rate(rates.intra_host))
          : fmt::format("the links within the host ({})", format_rate(rates.intra_host));
  std::string memory = spec.topology.compute_device == ComputeDevice::kCpu
                           ? fmt::format("host memory ({})", format_rate(rates.ddr))
                           : fmt::format("HBM ({})", format_rate(rates.hbm));
  for (const RankShard& held : shards_on_rank(plan, rank)) {
    if (held.table->compute_kernel != ComputeKernel::kFusedUvm) continue;
    memory += " and, for uncached tables, over " + host_link;
    break;
  }
  switch (term) {
    case TimeTerm::kInput: return "sending ids and finding their rows";
    case TimeTerm::kPrefetch: return "filling caches over " + host_link;
    case TimeTerm::kLookup: return "looking rows up in " + memory;
    case TimeTerm::kForwardComms: return "sending outputs over " + links;
    case TimeTerm::kBackwardComms: return "sending gradients over " + links;
    case TimeTerm::kUpdate: return "updating rows in " + memory;
  }
  return {};
}

Bottleneck bottleneck_of(const Spec& spec, const Plan& plan, const Evaluation& evaluation,
                         const CostModel& model) {
  Bottleneck bottleneck{parts_of(evaluation, model), phases_of(evaluation, model)};
  const RankEstimate& rank = evaluation.ranks[evaluation.slowest_rank];
  const bool prefetch_hidden =
      model.phases()[static_cast<std::size_t>(TimeTerm::kPrefetch)] == kOverlappedPhase &&
      evaluation.prefetch_delay_ms <= 1e-9 * evaluation.cost_ms;
  const auto terms = all_values<TimeTerm>();
  bottleneck.term = *std::ranges::max_element(terms, {}, [&](TimeTerm term) {
    return term == TimeTerm::kPrefetch && prefetch_hidden ? 0 : rank.cost[term];
  });
  bottleneck.reason = describe_term(spec, plan, evaluation.slowest_rank, bottleneck.term);
  return bottleneck;
}

std::optional<double> cost_if_pooled(Spec spec, const Plan& plan, const CostModel& model) {
  Plan pooled = plan;
  for (TablePlan& table : pooled.tables) table.exchange = Exchange::kPooled;
  if (pooled == plan) return std::nullopt;
  for (Table& table : spec.tables) table.constraints.exchanges.clear();
  return check(spec, pooled, model).cost_ms;
}

/// The spec in which tables may use one more GiB of every device.
Spec with_another_gib(Spec spec) {
  const auto grown = [](Bytes hbm, const Reserve& reserve) {
    return hbm + std::llround(static_cast<double>(kGiB) / (1 - reserve.share));
  };
  Topology& topology = spec.topology;
  for (DeviceOverride& device : topology.devices) {
    device.hbm = grown(device.hbm.value_or(topology.hbm),
                       device.reserved_hbm.value_or(topology.reserved_hbm));
  }
  topology.hbm = grown(topology.hbm, topology.reserved_hbm);
  return spec;
}

/// The cost after searching on from the plan, or afresh if the plan is not among the options.
double refined_cost(const Problem& problem, const Plan& plan, PlanOptions options) {
  const auto planned = internal::plans_by_table(problem.spec, plan);
  Assignment start;
  for (int table = 0; table < problem.space.table_count(); ++table) {
    const auto choice = internal::matching_choice(problem.space, table, *planned[table]);
    if (!choice || std::isinf(problem.search.relaxation.lower_bound_ms)) {
      options.suggest_fixes = false;
      const PlanResult fresh = rowstow::plan(problem.spec, options);
      return fresh.found() ? fresh.evaluation.cost_ms : HUGE_VAL;
    }
    start.push_back(*choice);
  }
  return internal::cost_after_refining(problem.search, start);
}

CacheTradeoff tradeoff_of(const Spec& spec, const Plan& plan, const Evaluation& evaluation,
                          const PlanOptions& options) {
  const Problem problem(spec, options, {plan});
  std::vector<TablePlan> tables;
  for (const TablePlan* table : internal::plans_by_table(problem.spec, plan))
    tables.push_back(*table);
  const internal::CacheLadder ladder(problem.space, *problem.model, std::move(tables));
  CacheTradeoff tradeoff{.chosen_budget = static_cast<Bytes>(ladder.planned_budget()),
                         .chosen = parts_of(evaluation, *problem.model)};
  const double end =
      std::min(ladder.largest_budget(),
               std::max(kCurveReach * ladder.fitting_budget(), 0.1 * problem.space.capacity().hbm));
  std::set<double> budgets;
  if (end >= 1) {
    tradeoff.probes = internal::probe_budgets(problem.search, ladder);
    budgets = {ladder.planned_budget(), ladder.fitting_budget(), end};
    for (int step = 0; step < kCurveSteps; ++step) budgets.insert(end * step / kCurveSteps);
    for (const BudgetProbe& probe : tradeoff.probes)
      budgets.insert(static_cast<double>(probe.budget));
  }
  for (double budget : budgets) {
    problem.search.report("cache trade-off", 0.15 + 0.5 * budget / end);
    const Evaluation rated = check(problem.spec, {.tables = ladder.at(budget)}, *problem.model);
    const CachePoint point{static_cast<Bytes>(budget), parts_of(rated, *problem.model),
                           rated.valid(), rated.stressed_cost_ms};
    if (!tradeoff.curve.empty() && tradeoff.curve.back().budget == point.budget)
      tradeoff.curve.pop_back();
    tradeoff.curve.push_back(point);
  }

  const double without = std::min(evaluation.cost_ms, refined_cost(problem, plan, options));
  const double with = refined_cost(Problem(with_another_gib(spec), options, {plan}), plan, options);
  tradeoff.saving_per_gib_ms = std::max(0.0, without - with);
  return tradeoff;
}

/// An index into the spec's tables. A bare name will do if only one module has it.
int table_named(const Spec& spec, const std::string& name) {
  std::vector<std::string> names;
  std::vector<std::string> namesakes;
  int found = -1;
  for (int i = 0; i < std::ssize(spec.tables); ++i) {
    names.push_back(qualified_name(spec.tables[i]));
    if (names.back() == name) return i;
    if (spec.tables[i].name != name) continue;
    namesakes.push_back(names.back());
    found = i;
  }
  if (namesakes.size() == 1) return found;
  if (namesakes.empty()) {
    throw InputError(fmt::format("the spec has no table \"{}\"", name),
                     internal::suggestion(name, names));
  }
  throw InputError(fmt::format("several modules have a table \"{}\"", name),
                   "name one of " + internal::listed(namesakes));
}

}  // namespace

Explanation explain(const Spec& spec, const Plan& plan, const std::string& table,
                    const PlanOptions& options) {
  validate(spec);
  if (!table.empty()) table_named(spec, table);
  const auto model = options.cost_model ? options.cost_model(spec) : make_cost_model(spec);
  Explanation explanation{check(spec, plan, *model)};
  const Evaluation& evaluation = explanation.evaluation;
  if (evaluation.ranks.empty()) return explanation;
  explanation.bottleneck = bottleneck_of(spec, plan, evaluation, *model);
  explanation.pooled_cost_ms = cost_if_pooled(spec, plan, *model);
  if (!table.empty()) {
    const Problem problem(spec, options);
    const int index = table_named(problem.spec, table);
    explanation.table = internal::weigh_alternatives(
        problem, evaluation, index, *internal::plans_by_table(problem.spec, plan)[index]);
  } else if (evaluation.valid() &&
             std::ranges::any_of(plan.tables, is_offloaded, &TablePlan::compute_kernel)) {
    explanation.tradeoff = tradeoff_of(spec, plan, evaluation, options);
  }
  return explanation;
}

}  // namespace rowstow
