// The default proposer. It searches in stages of rising effort, and a stage knows nothing of how
// many will follow. Each ends with a finished plan, which replaces the one before only if it costs
// no more. So more effort never gives a dearer plan.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "listed_search.hpp"
#include "reshape/reshaper.hpp"
#include "rowstow/proposers/internal/cache_ladder.hpp"
#include "rowstow/proposers/internal/parallel.hpp"

namespace rowstow::internal {
namespace {

/// Plans within this share of the cheapest are told apart by their cost under stress.
constexpr double kStressTolerance = 0.005;
/// Of a rank's free HBM. The rest is for the larger buffers that flatter ids would need.
constexpr double kFill = 0.98;
/// Uneven shards must save this share, or the plainer plan stays.
constexpr double kWorthReshaping = 0.002;

std::vector<Stage> stages_for(const SearchOptions& options) {
  std::vector<Stage> stages;
  double total = 0;
  for (double level : effort_levels(options.uses(Technique::kAnnealing) ? options.effort : 0)) {
    // Beyond 1, a stage goes on from those before it, and adds as much again.
    const auto doublings = static_cast<std::uint64_t>(level > 1 ? std::log2(level) : 0);
    stages.push_back({level > 1 ? level / 2 : level, options.seed + (doublings << 32U), total});
    stages.back().progress_to = total += stages.back().effort + 0.02;
  }
  for (Stage& stage : stages) {
    for (double* done : {&stage.progress_from, &stage.progress_to})
      *done = 0.15 + 0.8 * *done / total;
  }
  return stages;
}

class AutoSearch {
 public:
  explicit AutoSearch(const Search& search)
      : search_(search),
        space_(search.space),
        options_(search.options),
        native_(space_.spec().cost_model == CostModelKind::kNative),
        stressed_(native_ && options_.uses(Technique::kStress) ? space_.model().stressed()
                                                               : nullptr),
        listed_(search),
        shortlist_(search, HUGE_VAL) {}

  Proposal run() {
    for (const Stage& stage : stages_for(options_)) {
      // The shortest stage would not repay what it takes to set a large problem up.
      if (stage.effort > 0 && stage.effort < 0.1 && size() > 200) continue;
      Stage listed = stage;
      Stage reshaping = stage;
      if (native_)
        listed.progress_to = reshaping.progress_from =
            std::midpoint(stage.progress_from, stage.progress_to);
      const double before_ms = cheapest_.cost_ms;
      search_listed(listed);
      if (native_ && options_.uses(Technique::kReshaping) && options_.uses(Technique::kAnnealing))
        reshape_best(reshaping);
      if (cheapest_.cost_ms < before_ms ||
          (stressed_ != nullptr && stage.effort == 1 && std::isfinite(before_ms)))
        finish(reshaping);
    }
    proposal_.lower_bound_ms = listed_.proved_ms();
    proposal_.tables = std::move(finished_.tables);
    if (proposal_.found())
      proposal_.probes =
          probe_budgets(search_, CacheLadder(space_, space_.model(), proposal_.tables));
    return std::move(proposal_);
  }

 private:
  double size() const { return space_.table_count() + space_.rank_count(); }
  double nominal_ms(const std::vector<TablePlan>& tables) const {
    return cost_of(space_, space_.model(), tables);
  }
  double stressed_ms(const std::vector<TablePlan>& tables) const {
    return cost_of(space_, *stressed_, tables);
  }

  void search_listed(Stage stage) {
    // Short runs would not repay what it takes to set a large problem up.
    if (stage.effort > 0 && stage.effort * 2e4 < (native_ ? 10 : 1) * size() && stage.effort < 1)
      return;
    const auto assignment = listed_.run(stage);
    const double cost = assignment ? space_.cost(*assignment) : HUGE_VAL;
    if (!assignment || cost > listed_ms_) return;
    listed_ms_ = cost;
    proposal_.assignment = assignment;
    if (cost <= cheapest_.cost_ms) cheapest_ = {space_.table_plans(*assignment), cost};
  }

  void reshape_best(const Stage& stage) {
    const Bound& bound = search_.bound();
    const auto is_close = [&] { return cheapest_.cost_ms <= bound.ms * (1 + 2 * kWorthReshaping); };
    // A short run is still made at no effort if nothing else has found a plan.
    const double effort = cheapest_.tables.empty() ? std::max(stage.effort, 0.05) : stage.effort;
    if (effort == 0 || std::isinf(bound.ms) || is_close()) return;
    const double work = effort * 3e5 * std::clamp(std::pow(size() / 40, 0.7), 1.0, 7.0);
    // A wide gap is worth more rounds. Few tables make deep valleys, and leave the time to start
    // afresh. The other chain goes on from the best plan, at another heat in each round.
    const int most_rounds = effort < 1 || size() > 1000 ? 3 : size() > 200 ? 30 : 48;
    constexpr std::array kStarts{0.6, kHardenAt, 0.4};
    RatedPlan best = cheapest_;
    for (int round = 0; round < most_rounds; ++round) {
      if (best.cost_ms <= bound.ms * (1 + kWorthReshaping + (size() > 200 ? 0.02 : 0.0015) * round))
        break;
      std::array<RatedPlan, 2> results;
      parallel_for(2, options_.threads, [&](int chain) {
        const bool afresh =
            best.tables.empty() ||
            (chain == 1 && size() < 1000 && round + 2 < most_rounds && (size() < 200 || round < 6));
        const AnnealingRun run{
            .seed = (stage.seed * 64 + round) * 2 + chain + std::llround(1e4 * stage.effort),
            .work = std::llround(work * (effort < 1 ? 3 : 1)),
            .start = afresh ? 0.3 : kStarts[(round + chain) % kStarts.size()],
            .heat = round % 2 == 1 ? 4.0 : 1.0,
            .progress_from =
                std::lerp(stage.progress_from, stage.progress_to, 1.0 * round / most_rounds),
            .progress_to =
                std::lerp(stage.progress_from, stage.progress_to, (round + 1.0) / most_rounds)};
        const std::size_t hint =
            (best.tables.empty() ? 2 * round + chain : round) % bound.hints.size();
        results[chain] =
            reshape(search_, shortlist_, afresh ? std::vector<TablePlan>() : best.tables,
                    bound.hints[hint], run);
      });
      for (RatedPlan& result : results) {
        if (result.cost_ms < best.cost_ms) best = std::move(result);
      }
    }
    if (best.cost_ms < cheapest_.cost_ms && best.cost_ms * (1 + kWorthReshaping) < listed_ms_)
      cheapest_ = std::move(best);
  }

  /// With the HBM that is free handed to the caches, which never costs time.
  std::vector<TablePlan> filled(const std::vector<TablePlan>& tables, double fill) const {
    if (!options_.uses(Technique::kCacheSizing)) return tables;
    const CacheLadder ladder(space_, *stressed_, tables, fill);
    std::vector<TablePlan> grown = ladder.at(ladder.fitting_budget());
    return grown == tables || std::isfinite(nominal_ms(grown)) ? grown : tables;
  }

  void finish(const Stage& stage) {
    if (stressed_ == nullptr) {
      finished_ = cheapest_;
      return;
    }
    RatedPlan plain{filled(cheapest_.tables, kFill)};
    plain.cost_ms = nominal_ms(plain.tables);
    const double limit_ms =
        std::min({plain.cost_ms * (1 + kStressTolerance), finished_.cost_ms, listed_.others_ms()});
    const double plain_stressed_ms = stressed_ms(plain.tables);
    std::vector<RatedPlan> plans{finished_, plain};
    if (stage.effort > 0) {
      // Some HBM stays free at first, or no shard could move.
      const std::vector<TablePlan> start = filled(cheapest_.tables, 0.8);
      plans.resize(4);
      parallel_for(2, options_.threads, [&](int chain) {
        const AnnealingRun run{.seed = stage.seed * 2 + chain,
                               .work = std::llround(stage.effort * 1e6),
                               .start = kHardenAt,
                               .progress_from = stage.progress_to,
                               .progress_to = stage.progress_to};
        RatedPlan& plan = plans[2 + chain];
        plan.tables =
            filled(reshape_under_stress(search_, shortlist_, start, limit_ms, run).tables, kFill);
        plan.cost_ms = nominal_ms(plan.tables);
      });
    }
    // A plan must gain under stress more than it loses without, and enough to be worth its cuts.
    double least = HUGE_VAL;
    for (RatedPlan& plan : plans) {
      if (plan.tables.empty() || plan.cost_ms > limit_ms * (1 + 1e-12)) continue;
      const double score = (&plan == &plans[1] ? 1 - kWorthReshaping
                                               : stressed_ms(plan.tables) / plain_stressed_ms) +
                           plan.cost_ms / plain.cost_ms;
      if (score >= least) continue;
      least = score;
      finished_ = std::move(plan);
    }
  }

  const Search& search_;
  const SearchSpace& space_;
  const SearchOptions& options_;
  bool native_;
  const CostModel* stressed_;
  ListedSearch listed_;
  Shortlist shortlist_;
  double listed_ms_ = HUGE_VAL;
  RatedPlan cheapest_;
  RatedPlan finished_;
  Proposal proposal_;
};

}  // namespace

Proposal propose_auto(const Search& search) { return AutoSearch(search).run(); }

}  // namespace rowstow::internal
