// The default proposer: the best of the quick proposers, improved by annealing.

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "annealer.hpp"
#include "proposers.hpp"
#include "rowstow/proposers/internal/exact_search.hpp"
#include "rowstow/proposers/internal/parallel.hpp"
#include "selection.hpp"
#include "tidy.hpp"
#include "tune.hpp"

namespace rowstow::internal {
namespace {

/// Independent runs in each round. Fixed, so that the number of threads changes no result.
constexpr int kChains = 2;

/// For each chain over all rounds.
std::int64_t annealing_work(const Search& search) {
  const double size = search.space.table_count() + search.space.rank_count();
  return std::llround(search.options.effort * TUNE("WK", 1e6) *
                      std::pow(std::max(size / 100, 1.0), 0.75));
}

/// Placed by the relaxation's prices, perhaps over memory.
Assignment overfull_start(const Search& search) {
  Assignment assignment = select_by_price(search, search.relaxation.prices, kGrains.front());
  partition(search.space, assignment);
  return assignment;
}

void improve(const Search& search, const std::optional<Assignment>& scaled_up,
             BestAssignment& best) {
  struct Round {
    double share_of_work;
    double start;
  };
  const std::array<Round, 3> kRounds{{{TUNE("R1", 0.6), 0},
                                      {(1 - TUNE("R1", 0.6)) * 0.6, TUNE("RS", 0.55)},
                                      {(1 - TUNE("R1", 0.6)) * 0.4, TUNE("RS2", 0.75)}}};
  double progress = 0.15;
  for (std::size_t index = 0; index < kRounds.size(); ++index) {
    if (best.cost() <= search.relaxation.lower_bound_ms * (1 + 1e-5)) return;
    const Round& round = kRounds[index];
    const Shortlist shortlist(search, best.cost());
    const Assignment start = best.get() ? *best.get() : overfull_start(search);
    const double next_progress = progress + 0.75 * round.share_of_work;
    std::array<std::optional<Assignment>, kChains> results;
    parallel_for(kChains, search.options.threads, [&](int chain) {
      const AnnealingRun run{
          .seed = (search.options.seed * kRounds.size() + index) * kChains + chain,
          .work = std::llround(round.share_of_work * static_cast<double>(annealing_work(search))),
          .start = best.get() ? round.start : 0,
          .progress_from = progress,
          .progress_to = next_progress};
      const bool from_scale_up = index == 0 && chain == 0 && scaled_up;
      results[chain] = anneal(search, shortlist, from_scale_up ? *scaled_up : start, run);
    });
    for (const auto& result : results) {
      if (result) best.offer(*result);
    }
    progress = next_progress;
  }
}

}  // namespace

Proposal propose_auto(const Search& search) {
  const SearchOptions& options = search.options;
  std::vector starters{propose_scaleup, propose_greedy};
  if (options.uses(Technique::kPrices)) starters.push_back(propose_by_prices);
  std::vector<Proposal> starts(starters.size());
  parallel_for(static_cast<int>(starters.size()), options.threads,
               [&](int i) { starts[i] = starters[i](search); });

  BestAssignment best(search.space);
  double others_ms = std::numeric_limits<double>::infinity();
  for (std::size_t i = 0; i < starts.size(); ++i) {
    const auto& assignment = starts[i].assignment;
    const double cost = assignment ? best.offer(*assignment) : others_ms;
    if (starters[i] != propose_by_prices) others_ms = std::min(others_ms, cost);
  }
  Proposal proposal{.probes = starts.front().probes};
  if (options.uses(Technique::kAnnealing)) improve(search, starts.front().assignment, best);

  if (options.uses(Technique::kExactSearch) && search.space.table_count() <= kMaxExhaustiveTables) {
    const ExactResult exact = cheapest_assignment(search, best.cost());
    if (exact.assignment) best.offer(*exact.assignment);
    if (best.get()) proposal.lower_bound_ms = proved_bound(search.space, exact, best.cost());
  }
  if (options.uses(Technique::kExactSearch) && !best.get()) {
    if (const auto found = any_assignment(search).assignment) {
      best.offer(*found);
      if (options.uses(Technique::kAnnealing)) improve(search, std::nullopt, best);
    }
  }
  proposal.assignment = best.get();
  if (proposal.assignment && options.uses(Technique::kTidying)) {
    const double limit = std::min(best.cost() * (1 + kTieTolerance), others_ms * (1 + 1e-12));
    proposal.assignment = tidy(search, *proposal.assignment, limit);
  }
  return proposal;
}

}  // namespace rowstow::internal
