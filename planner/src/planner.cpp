#include "rowstow/planner/planner.hpp"

#include <future>

#include "diagnosis.hpp"
#include "group_search.hpp"
#include "problem.hpp"
#include "rowstow/proposers/internal/bound.hpp"
#include "rowstow/proposers/internal/parallel.hpp"

namespace rowstow {
namespace {

/// With more tables, searching again at each lower effort would take minutes.
constexpr std::size_t kMaxRetriedTables = 3000;

PlanResult search_for_plan(const Spec& spec, const PlanOptions& options) {
  const internal::Problem problem(spec, options);
  // The model under stress takes as long to make as the first, so it is made meanwhile.
  const bool one_thread = internal::thread_count(options.search.threads) == 1;
  const auto stressed = std::async(one_thread ? std::launch::deferred : std::launch::async,
                                   [&] { problem.model->stressed(); });
  // Claims are about all plans, even where the search is kept from some.
  std::optional<internal::Problem> unnarrowed;
  if (!options.search.uses(Technique::kAllWidths)) {
    unnarrowed.emplace(spec, PlanOptions{.search = {.threads = options.search.threads},
                                         .cost_model = options.cost_model});
  }
  const Search& whole = unnarrowed ? unnarrowed->search : problem.search;
  if (auto diagnosis = internal::prove_by_totals(whole)) {
    return {.status = Status::kInfeasible, .diagnosis = *std::move(diagnosis)};
  }
  const auto proposer = options.proposer ? options.proposer : make_proposer("auto");
  const Proposal proposal = proposer->propose(problem.search);
  if (!proposal.found()) return internal::diagnose_packing(whole, proposer->name());
  PlanResult result =
      internal::settle_groups(problem, proposal, *proposer, options, whole.bound().ms);
  // Where TorchRec's rules changed the proposal, one of less effort may have come out better.
  const std::vector<double> levels = effort_levels(options.search.effort);
  if (!proposal.tables.empty() && result.plan.tables != proposal.tables && levels.size() > 1 &&
      spec.tables.size() <= kMaxRetriedTables) {
    PlanOptions shorter = options;
    shorter.search.effort = levels[levels.size() - 2];
    if (options.search.progress) {
      shorter.search.progress = [&](std::string_view stage, double) {
        return options.search.progress(stage, 0.99);
      };
    }
    PlanResult earlier = search_for_plan(spec, shorter);
    if (earlier.found() &&
        (!result.found() || earlier.evaluation.cost_ms < result.evaluation.cost_ms))
      result = std::move(earlier);
  }
  problem.search.report("checking", 1);
  return result;
}

}  // namespace

PlanResult plan(const Spec& spec, const PlanOptions& options) {
  PlanResult result = search_for_plan(spec, options);
  if (!result.found() && options.suggest_fixes) {
    result.diagnosis.fixes = internal::find_fixes(spec, result, options);
  }
  return result;
}

}  // namespace rowstow
