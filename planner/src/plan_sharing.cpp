// The search is a heuristic, so it may do worse on a better cluster. Plans are shared only to mend
// that: every other scenario keeps the plan that it would get alone.

#include <utility>

#include "rowstow/spec/internal/device_fields.hpp"
#include "scenario.hpp"

namespace rowstow::internal {
namespace {

/// Whether the clusters differ only in memory and rates, and `better` has no less of any.
bool has_no_less(const Spec& better, const Spec& worse) {
  const Topology& more = better.topology;
  const Topology& less = worse.topology;
  if (more.world_size != less.world_size || more.local_world_size != less.local_world_size ||
      more.domain_size() != less.domain_size() || more.compute_device != less.compute_device ||
      more.ddr_per_host.has_value() != less.ddr_per_host.has_value() ||
      more.peak_flops < less.peak_flops || more.timing != less.timing ||
      better.cost_model != worse.cost_model || better.training != worse.training) {
    return false;
  }
  const int distinct_ranks = more.devices.empty() && less.devices.empty() ? 1 : more.world_size;
  for (int rank = 0; rank < distinct_ranks; ++rank) {
    if (usable_hbm(better, rank) < usable_hbm(worse, rank)) return false;
    if (usable_ddr(more, rank) < usable_ddr(less, rank)) return false;
    const Bandwidths fast = device_figures(more, rank).bandwidth;
    const Bandwidths slow = device_figures(less, rank).bandwidth;
    for (const BandwidthField& field : kBandwidthFields) {
      if (fast.*field.rate < slow.*field.rate) return false;
    }
  }
  return better.tables == worse.tables;
}

/// By the whole step or by its embedding work.
bool is_slower(const PlanResult& result, const PlanResult& than) {
  return than.found() && (!result.found() || result.evaluation.step_ms > than.evaluation.step_ms ||
                          result.evaluation.cost_ms > than.evaluation.cost_ms);
}

}  // namespace

void share_plans(Study& study, const PlanOptions& options) {
  std::vector<Scenario>& scenarios = study.scenarios;
  // A plan that was taken may be passed on. Each taking shortens a step, so this ends.
  for (bool changed = true; std::exchange(changed, false);) {
    for (Scenario& taker : scenarios) {
      for (std::size_t i = 0; i < scenarios.size(); ++i) {
        const Scenario& giver = scenarios[i];
        if (!is_slower(taker.result, giver.result) || !has_no_less(taker.spec, giver.spec))
          continue;
        auto result = with_plan(taker, giver.result.plan, options);
        const auto times = [](const PlanResult& r) {
          return std::pair(r.evaluation.step_ms, r.evaluation.cost_ms);
        };
        if (!result || (taker.feasible() && times(*result) >= times(taker.result))) continue;
        taker.result = *std::move(result);
        taker.plan_from = giver.plan_from.value_or(i);
        judge(taker, study.question);
        changed = true;
      }
    }
  }
}

}  // namespace rowstow::internal
