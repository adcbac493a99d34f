#include "listed_search.hpp"

#include <algorithm>
#include <cmath>

#include "annealer.hpp"
#include "proposers.hpp"
#include "rowstow/proposers/internal/exact_search.hpp"
#include "rowstow/proposers/internal/nearest_fit.hpp"
#include "rowstow/proposers/internal/parallel.hpp"
#include "selection.hpp"
#include "simplify.hpp"

namespace rowstow::internal {
namespace {

/// Independent runs in each round. Fixed, so that the number of threads changes no result.
constexpr int kChains = 2;

/// For each chain, without restarts. It grows slowly, because many tables pack well from the start.
std::int64_t annealing_work(const Search& search, const Stage& stage) {
  const double size = search.space.table_count() + search.space.rank_count();
  return std::llround(stage.effort * 5e5 * std::sqrt(std::max(size / 100, 1.0)));
}

/// Placed by the relaxation's prices, perhaps over memory.
Assignment overfull_start(const Search& search) {
  Assignment assignment = select_by_price(search, search.relaxation.prices, kGrains.front());
  partition(search.space, assignment);
  return assignment;
}

struct Round {
  double share_of_work;
  /// On the cooling schedule.
  double start;
  double heat = 1;
  /// For each chain, the shortlist's cap, or 0.
  std::array<double, kChains> caps{};
  /// Whether the first chain starts from the scale-up's plan, and not from the best so far.
  bool from_scaleup = false;
  /// The round is left out if the best plan is already this close to the bound.
  double enough_gap = 1e-5;
};

std::vector<Round> rounds_for(const Search& search, double effort) {
  // With two sides, splitting a large shard late overloads the other side of some rank, so chains
  // start with such shards already split.
  const bool capped =
      search.relaxation.excess_ms[0] > 0 && search.options.uses(Technique::kOptionChanges);
  const double size = search.space.table_count() + search.space.rank_count();
  std::vector<Round> rounds;
  // A long hot run drifts to the options that are cheapest in total, even where their shards then
  // bound a side. Short runs stay near their starts, and the best of them is polished.
  const int sprints =
      capped ? static_cast<int>(std::min(2400 / size, 8.0) * std::min(effort, 1.0)) : 0;
  for (int i = 0; sprints > 1 && i < sprints; ++i) {
    rounds.push_back({0.03 / effort, 0, 3, {0, 0.65 + 0.1 * (i % 3)}, true});
  }
  if (!rounds.empty()) rounds.push_back({0.3, 0.57});
  rounds.push_back(capped ? Round{0.5, 0, 3, {0, 0.65}, true} : Round{0.5, 0, 1, {}, true});

  // A few large tables make deep valleys, and leave the time to start afresh.
  // Under `native`, reshaping makes better use of most of that time.
  const bool reshaped = search.space.spec().cost_model == CostModelKind::kNative &&
                        search.options.uses(Technique::kReshaping);
  const double restarts = std::min(capped ? 2400 / size : 400 / size - 3, reshaped ? 4.0 : 30.0);
  constexpr std::array kHeats{1.0, 3.0, 10.0};
  for (int i = 0; i + 1 <= restarts * std::min(effort, 1.0); ++i) {
    rounds.push_back({0.5, 0, kHeats[i % kHeats.size()]});
    if (capped) rounds.back().caps = {1 + 0.1 * (i % 5), 0.8 - 0.1 * (i % 4)};
  }
  // The last rounds reheat the best plan so far only a little.
  rounds.insert(rounds.end(), {{0.3, 0.57}, {0.2, 0.68}});
  // Where both memories are nearly full, a chain that may overfill them never finds its way back.
  rounds.insert(rounds.end(), 3, {.share_of_work = 0.5, .start = kHardenAt, .enough_gap = 0.25});
  return rounds;
}

std::optional<Assignment> anneal_capped(const Search& search, double cap, const AnnealingRun& run) {
  const Shortlist shortlist(search, std::numeric_limits<double>::infinity(), cap);
  Assignment start = shortlist.cheapest();
  partition(search.space, start);
  return anneal(search, shortlist, start, run);
}

void improve(const Search& search, const Stage& stage, const std::optional<Assignment>& scaled_up,
             BestAssignment& best) {
  const std::vector<Round> rounds = rounds_for(search, stage.effort);
  double all_work = 0;
  for (const Round& round : rounds) all_work += round.share_of_work;
  double progress = stage.progress_from;
  for (std::size_t index = 0; index < rounds.size(); ++index) {
    const Round& round = rounds[index];
    if (best.cost() <= search.relaxation.lower_bound_ms * (1 + round.enough_gap)) return;
    const double next_progress =
        progress + (stage.progress_to - stage.progress_from) * round.share_of_work / all_work;
    std::array<std::optional<Assignment>, kChains> results;
    parallel_for(kChains, search.options.threads, [&](int chain) {
      const AnnealingRun run{
          .seed = (stage.seed * rounds.size() + index) * kChains + chain,
          .work = std::llround(round.share_of_work *
                               static_cast<double>(annealing_work(search, stage))),
          .start = best.get() ? round.start : 0,
          .heat = round.heat,
          .progress_from = progress,
          .progress_to = next_progress};
      if (round.caps[chain] > 0) {
        results[chain] = anneal_capped(search, round.caps[chain], run);
        return;
      }
      const auto& start = round.from_scaleup && chain == 0 && scaled_up ? scaled_up : best.get();
      results[chain] = anneal(search, Shortlist(search, best.cost()),
                              start ? *start : overfull_start(search), run);
    });
    for (const auto& result : results) {
      if (result) best.offer(*result);
    }
    progress = next_progress;
  }
}

}  // namespace

ListedSearch::ListedSearch(const Search& search) : search_(search), start_(search.space) {
  if (!std::isfinite(search.relaxation.lower_bound_ms)) return;
  std::vector starters{propose_scaleup, propose_greedy};
  if (search.options.uses(Technique::kPrices)) starters.push_back(propose_by_prices);
  std::vector<Proposal> starts(starters.size());
  // The bound is needed later, and fills the time in which the slowest start runs alone.
  parallel_for(static_cast<int>(starters.size()) + 1, search.options.threads, [&](int i) {
    if (i < std::ssize(starters)) starts[i] = starters[i](search);
    if (i == std::ssize(starters) && search.space.spec().cost_model == CostModelKind::kNative)
      search.bound();
  });
  for (std::size_t i = 0; i < starts.size(); ++i) {
    const auto& assignment = starts[i].assignment;
    const double cost = assignment ? start_.offer(*assignment) : others_ms_;
    if (starters[i] != propose_by_prices) others_ms_ = std::min(others_ms_, cost);
  }
  scaled_up_ = starts.front().assignment;
}

std::optional<Assignment> ListedSearch::run(const Stage& stage) {
  const SearchOptions& options = search_.options;
  const SearchSpace& space = search_.space;
  if (!std::isfinite(search_.relaxation.lower_bound_ms)) return std::nullopt;
  const bool anneals = options.uses(Technique::kAnnealing) && stage.effort > 0;
  BestAssignment best = start_;
  if (anneals) improve(search_, stage, scaled_up_, best);

  if (options.uses(Technique::kExactSearch) && space.table_count() <= kMaxExhaustiveTables) {
    // It is worth a second try once annealing has given it a good plan to beat.
    if (stage.effort == 0 || (stage.effort == 1 && !exact_.complete))
      exact_ = cheapest_assignment(search_, best.cost());
    if (exact_.assignment) best.offer(*exact_.assignment);
    if (best.get()) proved_ms_ = proved_bound(search_, exact_, best.cost());
  }
  if (options.uses(Technique::kExactSearch) && !best.get()) {
    if (!packed_) packed_ = any_assignment(search_).assignment;
    if (!packed_) packed_ = nearest_fit(search_);
    best.offer(*packed_);
    if (best.get() && anneals) improve(search_, stage, std::nullopt, best);
  }
  // Even splits of everything are a narrow valley, and a poor start for annealing.
  double others_ms = others_ms_;
  if (space.spec().cost_model == CostModelKind::kTorchRec) {
    const double limit_ms = best.cost() * (1 + kTieTolerance);
    if (const auto uniform = propose_uniform(search_, limit_ms).assignment) {
      others_ms = std::min(others_ms, best.offer(*uniform));
    }
  }
  if (stage.effort >= 1) start_ = best;
  if (!best.get() || !options.uses(Technique::kTidying)) return best.get();
  const double limit = std::min(best.cost() * (1 + kTieTolerance), others_ms * (1 + 1e-12));
  return simplify(search_, *best.get(), limit);
}

}  // namespace rowstow::internal
