// Lazy constraints: each refused plan branches into tighter problems that rule it out.

#include "group_search.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <set>

#include "diagnosis.hpp"
#include "rowstow/planner/internal/enumerator.hpp"
#include "torchrec_groups.hpp"

namespace rowstow::internal {
namespace {

/// How many further searches are made once there is a plan, and while there is none.
constexpr int kSearches = 12;
constexpr int kSearchesWithoutPlan = 48;
/// A plan within this factor of a branch's own cost is not worth searching the branch for.
constexpr double kCloseEnough = 1.001;
constexpr int kShrinkRounds = 12;

Bytes excess_hbm(const RankEstimate& rank) {
  return rank.cost.memory.hbm.total() + rank.cost.hbm_margin - rank.usable_hbm;
}

class GroupSearch {
 public:
  GroupSearch(const Problem& problem, const Proposer& proposer, PlanOptions options)
      : problem_(problem),
        spec_(problem.spec),
        proposer_(proposer),
        options_(std::move(options)),
        families_(cache_families(spec_)) {
    if (options_.search.progress) {
      options_.search.progress = [&problem](std::string_view, double) {
        return problem.search.options.progress("fitting shared caches and widths", 0.99);
      };
    }
  }

  /// The cheapest accepted tables; none if there are none.
  std::vector<TablePlan> run(const Plan& first, const Evaluation& rated) {
    if (!is_group_fault(first, rated)) {
      throw Error(fmt::format("proposer {} made a plan that the checker refuses: {}",
                              proposer_.name(), rated.faults.front()));
    }
    consider({}, first, rated);
    while (!open_.empty() &&
           std::ssize(tried_) < (best_.empty() ? kSearchesWithoutPlan : kSearches)) {
      const auto [limits, parent_ms] = std::move(open_.front());
      open_.pop_front();
      if (best_ms_ <= parent_ms * kCloseEnough || std::ranges::count(tried_, limits) > 0) continue;
      tried_.push_back(limits);
      const Problem tighter(spec_, options_, {}, limits);
      if (prove_by_totals(tighter.search)) continue;
      if (const Proposal proposal = proposer_.propose(tighter.search); proposal.found()) {
        const Plan plan{.tables = tighter.plan_of(proposal, proposer_.name()).tables};
        consider(limits, plan, rate(plan));
      }
    }
    return best_;
  }

 private:
  Evaluation rate(const Plan& plan) const { return check(spec_, plan, *problem_.model); }

  bool is_group_fault(const Plan& plan, const Evaluation& rated) const {
    return !rated.ranks.empty() &&
           (!mixed_widths(spec_, plan).empty() || !shared_caches(spec_, plan).empty());
  }

  void offer(const Plan& plan, const Evaluation& rated) {
    if (!rated.valid() || rated.cost_ms >= best_ms_) return;
    best_ = plan.tables;
    best_ms_ = rated.cost_ms;
  }

  void consider(const Tightening& limits, const Plan& plan, const Evaluation& rated) {
    offer(plan, rated);
    if (rated.valid() || rated.ranks.empty()) return;
    std::vector<Tightening> branches;
    if (const auto mixed = mixed_widths(spec_, plan); !mixed.empty()) {
      branches = with_one_width(limits, mixed);
    } else {
      shrink_caches(plan, rated);
      branches = with_smaller_caches(limits, plan, rated);
    }
    // Following each first branch soon ends at a plan, which then prunes the others.
    for (Tightening& branch : branches) {
      const auto place = &branch == &branches.front() ? open_.begin() : open_.end();
      open_.emplace(place, std::move(branch), rated.cost_ms);
    }
  }

  /// Leaves every shard where it is, and scales down the caches that are in the way.
  void shrink_caches(Plan plan, Evaluation rated) {
    for (int round = 0; round < kShrinkRounds && !rated.valid(); ++round) {
      std::map<std::size_t, double> scales;
      for (const SharedCache& cache : shared_caches(spec_, plan)) {
        const RankEstimate& rank = rated.ranks[cache.rank];
        const double scale =
            std::min(cache.max_lines / cache.lines,
                     1 - static_cast<double>(excess_hbm(rank)) /
                             static_cast<double>(rank.cost.memory.hbm.cache_lines));
        for (const SharedCache::Member& member : cache.members) {
          double& least = scales.try_emplace(member.table, 1).first->second;
          if (scale < 1) least = std::min(least, scale * (1 - 1e-4));
        }
      }
      const Plan before = plan;
      for (const auto& [table, scale] : scales) {
        auto& factor = plan.tables[table].cache_load_factor;
        const CacheSizes& sizes = problem_.space.cache_sizes(static_cast<int>(table));
        factor = std::max(factor.value_or(0) * scale, sizes.load_factors.front());
      }
      if (plan == before) return;
      rated = rate(plan);
    }
    offer(plan, rated);
  }

  /// The widths that leave every table of the collection an option: the plan's, then the others.
  std::vector<std::int64_t> usable_widths(const MixedWidths& collection,
                                          const std::vector<std::size_t>& tables) const {
    std::set<std::int64_t> widths;
    std::vector<std::set<std::int64_t>> confined;
    for (std::size_t table : tables) {
      std::set<std::int64_t> own;
      bool free = false;
      for (const ShardingOption& option : enumerate_options(spec_, *problem_.model, table)) {
        const bool by_column = option.split.sharding_type == ShardingType::kColumnWise;
        if (by_column) own.insert(option.width);
        free = free || !by_column;
      }
      widths.insert(own.begin(), own.end());
      if (!free) confined.push_back(std::move(own));
    }
    std::vector<std::int64_t> usable;
    for (std::int64_t width : widths) {
      if (std::ranges::all_of(confined, [&](const auto& own) { return own.contains(width); }))
        usable.push_back(width);
    }
    std::stable_partition(usable.begin(), usable.end(), [&](std::int64_t width) {
      return std::ranges::count(collection.widths, width) > 0;
    });
    return usable;
  }

  /// The n-th branch gives every collection its n-th width, or its last.
  std::vector<Tightening> with_one_width(const Tightening& limits,
                                         const std::vector<MixedWidths>& mixed) const {
    std::vector<Tightening> branches{limits};
    for (const MixedWidths& collection : mixed) {
      std::vector<std::size_t> tables;
      for (std::size_t i = 0; i < spec_.tables.size(); ++i) {
        if (in_one_collection(spec_.tables[collection.tables.front()], spec_.tables[i]))
          tables.push_back(i);
      }
      const std::vector<std::int64_t> widths = usable_widths(collection, tables);
      if (widths.empty()) return {};
      branches.resize(std::max(branches.size(), widths.size()), Tightening(branches.back()));
      for (std::size_t n = 0; n < branches.size(); ++n) {
        for (std::size_t table : tables) {
          branches[n].column_width[table] = widths[std::min(n, widths.size() - 1)];
        }
      }
    }
    return branches;
  }

  std::vector<Tightening> with_smaller_caches(const Tightening& limits, const Plan& plan,
                                              const Evaluation& rated) const {
    Tightening capped = limits;
    const std::vector<SharedCache> caches = shared_caches(spec_, plan);
    for (const SharedCache& cache : caches) {
      if (cache.lines <= cache.max_lines) continue;
      // The margin keeps a search from creeping towards the limit.
      const auto largest = std::ranges::max(cache.members, {}, &SharedCache::Member::lines);
      const double share = largest.lines * cache.max_lines / cache.lines;
      double& cap = capped.max_lines.try_emplace(largest.table, HUGE_VAL).first->second;
      cap = std::min(cap, share * (cache.members.size() > 1 ? 0.9 : 1));
    }
    // Four ways to pay for padding: all of a family's tables, just those that have it, every rank,
    // or none, as the widest shards are not cached.
    Tightening family = capped;
    Tightening members = capped;
    Tightening narrower = capped;
    Tightening spare = capped;
    for (const SharedCache& cache : caches) {
      const Bytes excess = excess_hbm(rated.ranks[cache.rank]);
      const auto padded = std::ranges::max(cache.members, {}, &SharedCache::Member::padding);
      if (excess <= 0 || padded.padding == 0) continue;
      const auto widen = [&](Tightening& branch, std::size_t table) {
        std::int64_t& width = branch.line_width[{table, cache.sharding_type}];
        width = std::max(width, cache.width);
      };
      for (const SharedCache::Member& member : cache.members) widen(members, member.table);
      for (std::size_t table = 0; table < families_.size(); ++table) {
        if (families_[table] != families_[padded.table]) continue;
        widen(family, table);
        std::int64_t& cap = narrower.max_cached_width.try_emplace(table, 1 << 30).first->second;
        cap = std::min(cap, cache.width - 1);
      }
      spare.spare_hbm = std::max(spare.spare_hbm, limits.spare_hbm + excess);
    }
    std::vector<Tightening> branches{family, narrower, members, spare};
    std::erase(branches, limits);
    return branches;
  }

  const Problem& problem_;
  const Spec& spec_;
  const Proposer& proposer_;
  PlanOptions options_;
  std::vector<int> families_;
  /// Each with the cost of the plan that it rules out.
  std::deque<std::pair<Tightening, double>> open_;
  std::vector<Tightening> tried_;
  std::vector<TablePlan> best_;
  double best_ms_ = HUGE_VAL;
};

}  // namespace

PlanResult settle_groups(const Problem& problem, const Proposal& proposal, const Proposer& proposer,
                         const PlanOptions& options, double bound_ms) {
  Plan plan = problem.plan_of(proposal, proposer.name());
  Evaluation rated = check(problem.spec, plan, *problem.model);
  if (!rated.valid()) {
    plan.tables = GroupSearch(problem, proposer, options).run(plan, rated);
    if (plan.tables.empty()) {
      const auto worst = std::ranges::max(rated.ranks, {}, excess_hbm);
      return {
          .status = Status::kNotFound,
          .diagnosis = {.reason = "each shard fits, but no plan was found that TorchRec can "
                                  "build from them; the closest attempt fails because of this: " +
                                  rated.faults.front(),
                        .needed = worst.usable_hbm + std::max<Bytes>(excess_hbm(worst), 0),
                        .available = worst.usable_hbm}};
    }
    rated = check(problem.spec, plan, *problem.model);
  }
  const double cost = rated.cost_ms;
  double bound = std::max(bound_ms, proposal.lower_bound_ms);
  // Sums in another order may differ in their last digits; more than that must stay visible.
  if (bound > cost && bound <= cost * (1 + 1e-9)) bound = cost;
  const bool optimal = plan.estimate.emplace(Estimate{cost, bound}).optimal();
  return {optimal ? Status::kOptimal : Status::kFeasible, std::move(plan), std::move(rated)};
}

}  // namespace rowstow::internal
