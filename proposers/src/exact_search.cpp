// Depth-first search over options, cache sizes and ranks. It prunes only by sums that are plainly
// necessary, and not by the relaxation, so that tests can hold each against the other.

#include "rowstow/proposers/internal/exact_search.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "dual.hpp"
#include "proposers.hpp"
#include "rank_loads.hpp"
#include "rowstow/spec/error.hpp"
#include "rowstow/spec/internal/sharding_rules.hpp"

namespace rowstow::internal {
namespace {

/// In ranks visited.
constexpr std::int64_t kWorkLimit = 30'000'000;
/// The search recurses once for each unit.
constexpr int kMaxDepth = 2000;

enum class Goal { kCheapest, kAny };

/// A candidate at one cache size.
struct Branch {
  int candidate = 0;
  const Footprint* footprint = nullptr;
  std::vector<Load> loads;
};

struct Level {
  int table = 0;
  std::vector<Branch> branches;
  /// The least that the tables of the later levels need.
  Footprint rest;
  /// Whether this table and the later ones cannot tell equally loaded ranks of a host apart,
  bool blind_to_ranks = false;
  /// nor of different hosts.
  bool blind_to_hosts = false;
};

class ExactSearch {
 public:
  ExactSearch(const Search& search, Goal goal, double cost_to_beat)
      : search_(search),
        space_(search.space),
        goal_(goal),
        best_cost_(cost_to_beat),
        loads_(space_),
        current_(space_.table_count()) {
    for (int table = 0; table < space_.table_count(); ++table) {
      levels_.push_back({table, branches_of(table)});
    }
    std::ranges::stable_sort(levels_, std::greater{}, [&](const Level& level) {
      const Footprint least = least_of(level);
      return goal == Goal::kAny ? least.hbm + least.ddr : least.exposed_ms;
    });
    describe_rests();
  }

  ExactResult run() {
    choose(0, space_.fixed());
    return {best_, !gave_up_};
  }

 private:
  std::vector<Branch> branches_of(int table) const {
    std::vector<Branch> branches;
    const std::vector<Candidate>& candidates = space_.candidates(table);
    for (int index = 0; index < std::ssize(candidates); ++index) {
      for (const Footprint& footprint : candidates[index].footprints) {
        if (!footprint.fits) break;
        Branch& branch = branches.emplace_back(Branch{index, &footprint});
        space_.unit_loads(table, candidates[index], footprint.cache_load_factor, branch.loads);
        // A larger cache never helps to fit.
        if (goal_ == Goal::kAny || !search_.options.uses(Technique::kCacheSizing)) break;
      }
    }
    std::ranges::stable_sort(branches, {}, [&](const Branch& branch) {
      return goal_ == Goal::kAny ? branch.footprint->hbm : branch.footprint->exposed_ms;
    });
    return branches;
  }

  static Footprint least_of(const Level& level) {
    Footprint least{.exposed_ms = kInfinity, .hbm = kInfinity, .ddr = kInfinity};
    for (const Branch& branch : level.branches) {
      least.exposed_ms = std::min(least.exposed_ms, branch.footprint->exposed_ms);
      least.hbm = std::min(least.hbm, branch.footprint->hbm);
      least.ddr = std::min(least.ddr, branch.footprint->ddr);
    }
    return least;
  }

  static Footprint sum(const Footprint& a, const Footprint& b) {
    return {.exposed_ms = a.exposed_ms + b.exposed_ms, .hbm = a.hbm + b.hbm, .ddr = a.ddr + b.ddr};
  }

  void describe_rests() {
    Footprint rest;
    bool blind_to_ranks = true;
    bool blind_to_hosts = std::ssize(space_.pools()) == space_.rank_count();
    for (auto level = levels_.rbegin(); level != levels_.rend(); ++level) {
      level->rest = rest;
      rest = sum(rest, least_of(*level));
      blind_to_ranks = blind_to_ranks && space_.allowed_ranks(level->table).empty() &&
                       space_.colocated(level->table).empty();
      for (const Branch& branch : level->branches) {
        const ShardingOption& option = space_.candidates(level->table)[branch.candidate].option;
        const bool whole_domains = option.stride % space_.spec().topology.domain_size() == 0;
        blind_to_ranks = blind_to_ranks && option.runs.size() == 1 && option.fixed_ranks.empty() &&
                         (option.span == 1 || whole_domains);
        blind_to_hosts = blind_to_hosts && !option.one_domain() &&
                         (option.span == 1 || option.span == space_.rank_count());
      }
      level->blind_to_ranks = blind_to_ranks;
      level->blind_to_hosts = blind_to_hosts;
    }
  }

  bool finished() const { return gave_up_ || (goal_ == Goal::kAny && best_); }
  bool can_improve(double cost) const {
    return goal_ == Goal::kAny || cost < best_cost_ * (1 - 1e-12);
  }

  void spend(std::int64_t work) {
    constexpr int kReportShift = 20;
    if ((work_ + work) >> kReportShift != work_ >> kReportShift)
      search_.report("exact search", 0.1);
    work_ += work;
    gave_up_ = gave_up_ || work_ > kWorkLimit || depth_ > kMaxDepth;
  }

  void choose(std::size_t index, const Footprint& used) {
    if (index == levels_.size()) {
      best_ = current_;
      best_cost_ = loads_.cost();
      return;
    }
    const Level& level = levels_[index];
    for (const Branch& branch : level.branches) {
      spend(2);
      if (finished()) return;
      const Footprint now = sum(used, *branch.footprint);
      const Footprint least = sum(now, level.rest);
      if (least.hbm > space_.capacity().hbm || least.ddr > space_.capacity().ddr) continue;
      if (!can_improve(
              std::max(branch.footprint->peak_ms, least.exposed_ms / space_.rank_count()))) {
        continue;
      }
      const Candidate& candidate = space_.candidates(level.table)[branch.candidate];
      current_[level.table] = {branch.candidate, branch.footprint->cache_load_factor};
      loads_.add_everywhere(candidate.every_rank);
      if (candidate.every_rank.empty() || loads_.fits()) place(index, branch, now, 0);
      loads_.remove_everywhere(candidate.every_rank);
      spend(candidate.every_rank.empty() ? 0 : 3 * space_.rank_count());
    }
  }

  /// Places the next unit. Units are alike, so each goes no earlier than the one before it.
  void place(std::size_t index, const Branch& branch, const Footprint& used, int first_site) {
    const Level& level = levels_[index];
    const ShardingOption& option = space_.candidates(level.table)[branch.candidate].option;
    std::vector<int>& ranks = current_[level.table].ranks;
    if (std::ssize(ranks) == option.units()) return choose(index + 1, used);

    ++depth_;
    for (int site = first_site; site < space_.site_count(option) && !finished(); ++site) {
      const int rank = site * option.stride;
      spend(1);
      if (!may_go(level.table, option, rank)) continue;
      if (option.span == 1 && has_earlier_twin(level, first_site, rank)) continue;
      spend(2 * option.span + (goal_ == Goal::kAny ? 0 : space_.rank_count()));
      ranks.push_back(rank);
      if (loads_.add_unit(option, branch.loads, rank) &&
          (goal_ == Goal::kAny || can_improve(loads_.cost()))) {
        place(index, branch, used, site);
      }
      loads_.remove_unit(option, branch.loads, rank);
      ranks.pop_back();
    }
    --depth_;
  }

  bool may_go(int table, const ShardingOption& option, int rank) const {
    const Topology& topology = space_.spec().topology;
    const std::vector<int>& own = current_[table].ranks;
    if (option.one_domain() && !own.empty() &&
        topology.domain_of(own[0]) != topology.domain_of(rank)) {
      return false;
    }
    const auto is_elsewhere = [&](int other) {
      return !current_[other].ranks.empty() && current_[other].ranks[0] != rank;
    };
    return space_.allows(table, option, rank) &&
           std::ranges::none_of(space_.colocated(table), is_elsewhere);
  }

  /// Whether a rank that was already tried is, for all that is left to place, the same as this.
  bool has_earlier_twin(const Level& level, int first_site, int rank) {
    if (!level.blind_to_ranks) return false;
    // Ranks of one host share both a pool and a domain.
    const int host = space_.spec().topology.local_world_size;
    const int first = std::max(first_site, level.blind_to_hosts ? 0 : rank / host * host);
    for (int other = rank - 1; other >= first; --other) {
      spend(1);
      if (loads_.free_hbm(other) == loads_.free_hbm(rank) &&
          loads_.free_ddr(other) == loads_.free_ddr(rank) &&
          (goal_ == Goal::kAny || has_same_time(other, rank))) {
        return true;
      }
    }
    return false;
  }

  bool has_same_time(int a, int b) const {
    double difference = 0;
    for (std::size_t phase = 0; phase < kPhases; ++phase) {
      difference += std::abs(loads_[a].ms[phase] - loads_[b].ms[phase]);
    }
    // Adding and removing loads leaves rounding behind.
    return space_.rank(a).device_class == space_.rank(b).device_class &&
           difference <= 1e-12 * search_.relaxation.lower_bound_ms;
  }

  const Search& search_;
  const SearchSpace& space_;
  Goal goal_;
  double best_cost_;
  RankLoads loads_;
  Assignment current_;
  std::vector<Level> levels_;
  std::optional<Assignment> best_;
  std::int64_t work_ = 0;
  int depth_ = 0;
  bool gave_up_ = false;
};

}  // namespace

ExactResult cheapest_assignment(const Search& search, double cost_to_beat) {
  return ExactSearch(search, Goal::kCheapest, cost_to_beat).run();
}

ExactResult any_assignment(const Search& search) {
  if (search.space.table_count() > kMaxDepth) return {};
  return ExactSearch(search, Goal::kAny, kInfinity).run();
}

namespace {

/// Whether no valid plan cuts or places the table in a way that its options lack, and gains by it.
bool lists_every_split(const Search& search, int index) {
  const Spec& spec = search.space.spec();
  const Table& table = spec.tables[index];
  if (!search.options.uses(Technique::kAllWidths)) return false;
  if (spec.cost_model == CostModelKind::kTorchRec) return true;
  if (spec.topology.world_size == 1) return widest_width(spec, table) == table.embedding_dim;
  return requested_types(spec, table).back() <= ShardingType::kTableWise;
}

bool may_use(const Search& search, int table, ComputeKernel kernel) {
  const Spec& spec = search.space.spec();
  return requested_types(spec, spec.tables[table]).back() != ShardingType::kDataParallel &&
         std::ranges::count(allowed_kernels(spec, spec.tables[table], ShardingType::kTableWise),
                            kernel) > 0;
}

}  // namespace

bool lists_leanest_plans(const Search& search) {
  for (int table = 0; table < search.space.table_count(); ++table) {
    const CacheSizes& sizes = search.space.cache_sizes(table);
    const bool smaller_cache_helps = may_use(search, table, ComputeKernel::kFusedUvmCaching) &&
                                     !may_use(search, table, ComputeKernel::kFusedUvm) &&
                                     sizes.load_factors != sizes.valid_factors;
    if (smaller_cache_helps || !lists_every_split(search, table)) return false;
  }
  return true;
}

double proved_bound(const Search& search, const ExactResult& result, double cost) {
  for (int table = 0; table < search.space.table_count(); ++table) {
    // A cache between two of the sizes that were tried may do better.
    const bool sized = may_use(search, table, ComputeKernel::kFusedUvmCaching) &&
                       search.space.cache_sizes(table).valid_factors.size() > 1;
    if (sized || !lists_every_split(search, table)) return 0;
  }
  return result.complete ? cost : 0;
}

Proposal propose_exhaustive(const Search& search) {
  const std::string hint = "use the default proposer, or narrow the tables' constraints";
  if (search.space.table_count() > kMaxExhaustiveTables) {
    throw InputError(fmt::format("the exhaustive proposer takes at most {} tables, not {}",
                                 kMaxExhaustiveTables, search.space.table_count()),
                     hint);
  }
  const ExactResult result = cheapest_assignment(search);
  if (!result.complete) {
    throw InputError("these tables have too many options and placements to try them all", hint);
  }
  if (!result.assignment) return {};
  const double cost = search.space.cost(*result.assignment);
  return {.assignment = result.assignment, .lower_bound_ms = proved_bound(search, result, cost)};
}

}  // namespace rowstow::internal
