#include "cache_steps.hpp"

#include <algorithm>
#include <cmath>

#include "rank_loads.hpp"

namespace rowstow::internal {
namespace {

struct Rung {
  int candidate = 0;
  const Footprint* footprint = nullptr;
  /// Time, and host memory at its price.
  double value = 0;
};

/// The lower convex hull of value against HBM, from the smallest cache for as long as it falls.
/// It bridges the flat stretch before a cliff, and skips caches that cost more than the table.
std::vector<Rung> hull_of(const Search& search, int table, int cached) {
  const SearchSpace& space = search.space;
  Prices prices = search.relaxation.prices;
  prices.per_hbm_byte = 0;
  std::vector<Rung> rungs;
  for (const Footprint& footprint : space.candidates(table)[cached].footprints) {
    if (!rungs.empty() && !footprint.fits) break;
    rungs.push_back({cached, &footprint});
    if (!search.options.uses(Technique::kCacheSizing)) break;
  }
  if (const int fused = sibling(space, table, cached, ComputeKernel::kFused); fused >= 0) {
    const Footprint& whole = space.candidates(table)[fused].footprints.front();
    while (rungs.size() > 1 && rungs.back().footprint->hbm >= whole.hbm) rungs.pop_back();
    rungs.push_back({fused, &whole});
  }
  // Even a phase that does not set the bound may set the cost on some rank.
  if (rungs.front().footprint->overlapped_ms > 0) {
    prices.overlap = std::clamp(prices.overlap, 0.05, 0.95);
  }

  std::vector<Rung> hull;
  const auto slope = [](const Rung& from, const Rung& to) {
    return (from.value - to.value) / std::max(1.0, to.footprint->hbm - from.footprint->hbm);
  };
  for (Rung rung : rungs) {
    rung.value = prices.of(*rung.footprint);
    if (!hull.empty() && rung.value >= hull.back().value) continue;
    while (hull.size() > 1 &&
           slope(hull[hull.size() - 2], hull.back()) <= slope(hull.back(), rung)) {
      hull.pop_back();
    }
    hull.push_back(rung);
  }
  return hull;
}

/// The largest cache of the choice whose HBM is at most `hbm`.
double cache_for(const Candidate& candidate, double hbm) {
  const auto& footprints = candidate.footprints;
  const auto above = std::ranges::upper_bound(footprints, hbm, {}, &Footprint::hbm);
  if (above == footprints.begin()) return candidate.smallest_cache();
  if (above == footprints.end()) return candidate.largest_cache();
  return std::lerp(above[-1].cache_load_factor, above->cache_load_factor,
                   (hbm - above[-1].hbm) / (above->hbm - above[-1].hbm));
}

/// Changes a placed table's kernel or cache size if its ranks have room.
class Resizer {
 public:
  Resizer(const SearchSpace& space, Assignment& assignment)
      : space_(space), assignment_(assignment), loads_(space, assignment) {}

  bool try_set(int table, int candidate, double cache_load_factor) {
    Choice& choice = assignment_[table];
    const Candidate& before = space_.candidate(table, choice);
    const Candidate& after = space_.candidates(table)[candidate];
    if (before.every_rank != after.every_rank) return false;
    space_.unit_loads(table, before, choice.cache_load_factor, old_loads_);
    space_.unit_loads(table, after, cache_load_factor, new_loads_);
    if (!exchange(before.option, choice.ranks, old_loads_, new_loads_)) {
      exchange(before.option, choice.ranks, new_loads_, old_loads_);
      return false;
    }
    choice.candidate = candidate;
    choice.cache_load_factor = cache_load_factor;
    return true;
  }

  void grow_as_far_as_fits(int table) {
    const Choice& choice = assignment_[table];
    double too_large = space_.candidate(table, choice).largest_cache();
    for (int i = 0; i < 24 && too_large > choice.cache_load_factor * (1 + 1e-5); ++i) {
      const double middle = std::sqrt(choice.cache_load_factor * too_large);
      if (!try_set(table, choice.candidate, middle)) too_large = middle;
    }
  }

 private:
  bool exchange(const ShardingOption& option, const std::vector<int>& ranks,
                const std::vector<Load>& out, const std::vector<Load>& in) {
    for (int rank : ranks) loads_.remove_unit(option, out, rank);
    bool within = true;
    for (int rank : ranks) within = loads_.add_unit(option, in, rank) && within;
    return within;
  }

  const SearchSpace& space_;
  Assignment& assignment_;
  RankLoads loads_;
  std::vector<Load> old_loads_;
  std::vector<Load> new_loads_;
};

}  // namespace

int sibling(const SearchSpace& space, int table, int candidate, ComputeKernel kernel) {
  const std::vector<Candidate>& candidates = space.candidates(table);
  const ShardingOption& own = candidates[candidate].option;
  const auto found = std::ranges::find_if(candidates, [&](const Candidate& other) {
    const ShardingOption& option = other.option;
    return option.split.compute_kernel == kernel &&
           option.split.sharding_type == own.split.sharding_type &&
           option.split.exchange == own.split.exchange && option.width == own.width &&
           option.runs == own.runs && option.fixed_ranks == own.fixed_ranks && other.fits();
  });
  return found == candidates.end() ? -1 : static_cast<int>(found - candidates.begin());
}

std::vector<CacheStep> cache_steps(const Search& search, const Assignment& start) {
  std::vector<CacheStep> steps;
  for (int table = 0; table < search.space.table_count(); ++table) {
    if (!search.space.candidate(table, start[table]).option.cached()) continue;
    const std::vector<Rung> hull = hull_of(search, table, start[table].candidate);
    for (std::size_t i = 1; i < hull.size(); ++i) {
      const double hbm = hull[i].footprint->hbm - hull[i - 1].footprint->hbm;
      steps.push_back({table, hull[i].candidate, hull[i].footprint->cache_load_factor, hbm,
                       (hull[i - 1].value - hull[i].value) / std::max(1.0, hbm)});
    }
  }
  std::ranges::stable_sort(steps, std::greater{}, &CacheStep::saved_per_byte);
  return steps;
}

Assignment spend_budget(const SearchSpace& space, Assignment start,
                        const std::vector<CacheStep>& steps, double budget) {
  std::vector<double> spent(start.size());
  for (const CacheStep& step : steps) {
    if (budget <= 0 && step.hbm > 0) break;
    Choice& choice = start[step.table];
    const Candidate& cached = space.candidate(step.table, choice);
    if (step.hbm <= budget) {
      choice = {step.candidate, step.cache_load_factor};
      spent[step.table] += step.hbm;
    } else {
      choice.cache_load_factor =
          cache_for(cached, cached.footprints.front().hbm + spent[step.table] + budget);
    }
    budget -= step.hbm;
  }
  return start;
}

void fill_caches(const Search& search, Assignment& assignment, double budget) {
  const std::vector<CacheStep> steps = cache_steps(search, assignment);
  Resizer resizer(search.space, assignment);
  std::vector<bool> full(assignment.size());
  for (const CacheStep& step : steps) {
    if (!full[step.table] && (budget -= step.hbm) < 0) return;
    if (full[step.table] || resizer.try_set(step.table, step.candidate, step.cache_load_factor)) {
      continue;
    }
    full[step.table] = true;
    if (search.options.uses(Technique::kCacheSizing)) resizer.grow_as_far_as_fits(step.table);
  }
}

}  // namespace rowstow::internal
