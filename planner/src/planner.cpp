#include "rowstow/planner/planner.hpp"

#include "diagnosis.hpp"
#include "group_search.hpp"
#include "problem.hpp"

namespace rowstow {
namespace {

PlanResult search_for_plan(const Spec& spec, const PlanOptions& options) {
  const internal::Problem problem(spec, options);
  if (auto diagnosis = internal::prove_by_totals(problem.space)) {
    return {.status = Status::kInfeasible, .diagnosis = *std::move(diagnosis)};
  }
  const auto proposer = options.proposer ? options.proposer : make_proposer("auto");
  const Proposal proposal = proposer->propose(problem.search);
  if (!proposal.assignment) return internal::diagnose_packing(problem.search, proposer->name());
  PlanResult result = internal::settle_groups(problem, proposal, *proposer, options);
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
