#include "alternatives.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <tuple>

#include "diagnosis.hpp"
#include "rowstow/base/internal/text.hpp"

namespace rowstow::internal {
namespace {

/// Costs within this share of each other count as equal.
constexpr double kTie = 0.001;

/// The ranks' loads while a table is being put back.
struct Cluster {
  std::vector<Load> loads;
  std::vector<Bytes> pool_used;
  PhaseTimes slowest{};
};

/// How well a placement turned out; less is better.
struct Score {
  Bytes overflow = 0;
  double cost_ms = 0;
  /// Breaks ties: the time on the ranks that were used.
  double crowding = 0;

  bool operator<(const Score& other) const {
    return std::tie(overflow, cost_ms, crowding) <
           std::tie(other.overflow, other.cost_ms, other.crowding);
  }
};

struct Trial {
  Choice choice;
  Score score;
  std::string shortage;
};

class Weigher {
 public:
  Weigher(const Problem& problem, const Evaluation& evaluation, int table, const TablePlan& planned)
      : space_(problem.space), model_(*problem.model), table_(table), planned_(planned) {
    const std::vector<Cost> own = costs_by_rank(planned);
    others_.loads.resize(own.size());
    others_.pool_used.resize(space_.pools().size());
    for (int rank = 0; rank < space_.rank_count(); ++rank) {
      Load load = model_.load_of(evaluation.ranks[rank].cost);
      load -= model_.load_of(own[rank]);
      add(others_, rank, load);
    }
    chosen_ = {planned, evaluation.valid(), evaluation.cost_ms, total_cost(planned)};
  }

  TableExplanation run() const {
    TableExplanation explanation{.chosen = chosen_};
    explanation.constraints = constraint_keys(space_.spec().tables[table_].constraints);
    const Split split = split_of(planned_, space_.spec().topology);
    for (int index = 0; index < std::ssize(space_.candidates(table_)); ++index) {
      const Candidate& candidate = space_.candidates(table_)[index];
      if (candidate.option.split == split) continue;
      std::optional<Trial> best;
      for (const Footprint& footprint : candidate.footprints) {
        auto trial = place({index, footprint.cache_load_factor});
        if (trial && (!best || trial->score < best->score)) best = std::move(trial);
      }
      if (best) explanation.runners_up.push_back(describe(*best));
    }
    std::ranges::stable_sort(explanation.runners_up, {}, [](const Alternative& alternative) {
      return std::pair(!alternative.fits, alternative.cost_ms);
    });
    return explanation;
  }

 private:
  std::vector<Cost> costs_by_rank(const TablePlan& plan) const {
    const Split split = split_of(plan, space_.spec().topology);
    std::vector<Cost> costs(space_.rank_count());
    for (int rank = 0; rank < space_.rank_count(); ++rank) {
      costs[rank] = model_.every_rank_cost(table_, split, rank);
    }
    for (const Shard& shard : plan.shards) {
      costs[shard.rank] +=
          model_.shard_cost({static_cast<std::size_t>(table_), split, shard.offset.rows, shard.size,
                             plan.cache_load_factor.value_or(0), shard.rank});
    }
    return costs;
  }

  Cost total_cost(const TablePlan& plan) const {
    Cost total;
    for (const Cost& cost : costs_by_rank(plan)) total += cost;
    return total;
  }

  void add(Cluster& cluster, int rank, const Load& load) const {
    cluster.loads[rank] += load;
    cluster.pool_used[space_.rank(rank).pool] += load.ddr;
    for (std::size_t phase = 0; phase < kPhases; ++phase) {
      cluster.slowest[phase] = std::max(cluster.slowest[phase], cluster.loads[rank].ms[phase]);
    }
  }

  Bytes hbm_over(const Cluster& cluster, int rank, Bytes more = 0) const {
    return std::max<Bytes>(0, cluster.loads[rank].hbm + more - space_.rank(rank).hbm);
  }
  Bytes ddr_over(const Cluster& cluster, int rank, Bytes more = 0) const {
    const int pool = space_.rank(rank).pool;
    return std::max<Bytes>(0, cluster.pool_used[pool] + more - space_.pools()[pool]);
  }

  Score score_site(const Cluster& cluster, const ShardingOption& option,
                   const std::vector<Load>& loads, int site) const {
    Score score;
    PhaseTimes slowest = cluster.slowest;
    space_.for_each_shard(option, loads, site, [&](int rank, const Load& load) {
      score.overflow += hbm_over(cluster, rank, load.hbm) + ddr_over(cluster, rank, load.ddr);
      for (std::size_t phase = 0; phase < kPhases; ++phase) {
        const double ms = cluster.loads[rank].ms[phase] + load.ms[phase];
        slowest[phase] = std::max(slowest[phase], ms);
        score.crowding += ms;
      }
    });
    score.cost_ms = model_.rating()(slowest);
    return score;
  }

  /// Puts each unit on the best site that the constraints allow.
  std::optional<Trial> place(Choice choice) const {
    const Candidate& candidate = space_.candidate(table_, choice);
    const ShardingOption& option = candidate.option;
    const Topology& topology = space_.spec().topology;
    Cluster cluster = others_;
    for (int rank = 0; !candidate.every_rank.empty() && rank < space_.rank_count(); ++rank) {
      add(cluster, rank, candidate.every_rank[space_.rank(rank).device_class]);
    }
    std::vector<Load> loads;
    space_.unit_loads(table_, candidate, choice.cache_load_factor, loads);
    const auto allowed = [&](int site) {
      if (!space_.colocated(table_).empty()) return site == planned_.shards.front().rank;
      return space_.allows(table_, option, site) &&
             (!option.one_domain() || choice.ranks.empty() ||
              topology.domain_of(site) == topology.domain_of(choice.ranks.front()));
    };
    for (int unit = 0; unit < option.units(); ++unit) {
      int best = -1;
      Score least;
      for (int i = 0; i < space_.site_count(option); ++i) {
        if (!allowed(i * option.stride)) continue;
        const Score score = score_site(cluster, option, loads, i * option.stride);
        if (best >= 0 && !(score < least)) continue;
        best = i * option.stride;
        least = score;
      }
      if (best < 0) return std::nullopt;
      choice.ranks.push_back(best);
      space_.for_each_shard(option, loads, best,
                            [&](int rank, const Load& load) { add(cluster, rank, load); });
    }
    Trial trial{choice, {.cost_ms = model_.rating()(cluster.slowest)}};
    const auto note = [&](Bytes over, int rank, const char* memory) {
      if (over <= trial.score.overflow) return;
      trial.score.overflow = over;
      trial.shortage = fmt::format("rank {} lacks {} of {}", rank, format_bytes(over), memory);
    };
    for (int rank = 0; rank < space_.rank_count(); ++rank) {
      note(hbm_over(cluster, rank), rank, "HBM");
      note(ddr_over(cluster, rank), rank, "host memory");
    }
    return trial;
  }

  Alternative describe(const Trial& trial) const {
    const ShardingOption& option = space_.candidate(table_, trial.choice).option;
    const TablePlan plan = option.table_plan(space_.spec().tables[table_], trial.choice.ranks,
                                             trial.choice.cache_load_factor);
    Alternative alternative{plan, trial.score.overflow == 0, trial.score.cost_ms, total_cost(plan)};
    alternative.reason =
        alternative.fits ? why_it_lost(alternative) : "does not fit: " + trial.shortage;
    return alternative;
  }

  std::string why_it_lost(const Alternative& other) const {
    const double change = other.cost_ms / chosen_.cost_ms - 1;
    if (change < -kTie) return fmt::format("{:.1f}% faster: the search missed it", -100 * change);
    const auto terms = all_values<TimeTerm>();
    const TimeTerm term = *std::ranges::max_element(
        terms, {}, [&](TimeTerm t) { return other.cost[t] - chosen_.cost[t]; });
    const double extra_ms = other.cost[term] - chosen_.cost[term];
    const bool more_work = extra_ms > 0.01 * chosen_.cost.total_ms();
    std::string work = fmt::format(
        "{} ms more {}{}",
        extra_ms < 100 ? fmt::format("{:.3g}", extra_ms) : fmt::format("{:.0f}", extra_ms),
        name_of(term), space_.rank_count() > 1 ? " over all ranks" : "");
    std::ranges::replace(work, '_', ' ');
    if (change > kTie) {
      const bool adds_up = other.cost.total_ms() > 1.01 * chosen_.cost.total_ms() ||
                           (more_work && term == TimeTerm::kPrefetch);
      // A lone rank has nothing to balance.
      const bool by_work = (more_work && adds_up) || space_.rank_count() == 1;
      return fmt::format("{}: {}",
                         change < 1 ? fmt::format("{:.1f}% slower", 100 * change)
                                    : fmt::format("{:.1f} times as slow", change + 1),
                         by_work ? work : "its shards balance the ranks less well");
    }
    if (other.table.shards.size() > planned_.shards.size()) return "as fast, with more shards";
    if (more_work) return "as fast, with " + work;
    const Bytes more_hbm = other.cost.memory.hbm.total() - chosen_.cost.memory.hbm.total();
    if (more_hbm > 0) return fmt::format("as fast, with {} more HBM", format_bytes(more_hbm));
    return "as fast: a tie";
  }

  const SearchSpace& space_;
  const CostModel& model_;
  int table_;
  const TablePlan& planned_;
  /// Everything but this table.
  Cluster others_;
  Alternative chosen_;
};

}  // namespace

TableExplanation weigh_alternatives(const Problem& problem, const Evaluation& evaluation, int table,
                                    const TablePlan& planned) {
  return Weigher(problem, evaluation, table, planned).run();
}

}  // namespace rowstow::internal
