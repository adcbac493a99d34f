#include "rowstow/proposers/internal/revision.hpp"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "annealer.hpp"
#include "cache_steps.hpp"
#include "proposers.hpp"
#include "selection.hpp"

namespace rowstow::internal {

bool is_allowed(const SearchSpace& space, int table, const Choice& choice) {
  const ShardingOption& option = space.candidate(table, choice).option;
  const Topology& topology = space.spec().topology;
  return std::ranges::all_of(choice.ranks, [&](int rank) {
    return rank >= 0 && rank % option.stride == 0 &&
           rank / option.stride < space.site_count(option) && space.allows(table, option, rank) &&
           (!option.one_domain() ||
            topology.domain_of(rank) == topology.domain_of(choice.ranks[0]));
  });
}

std::optional<Choice> matching_choice(const SearchSpace& space, int table,
                                      const TablePlan& planned) {
  std::vector<Shard> shards = planned.shards;
  std::ranges::sort(shards, {}, [](const Shard& shard) {
    return std::tuple(shard.offset.columns, shard.offset.rows, shard.rank);
  });
  const Split split = split_of(planned);
  std::optional<Choice> best;
  int best_score = -1;
  for (int index = 0; index < std::ssize(space.candidates(table)); ++index) {
    const Candidate& candidate = space.candidates(table)[index];
    const ShardingOption& option = candidate.option;
    const Split& own = option.split;
    const bool replicas = own.sharding_type == ShardingType::kDataParallel;
    if (replicas != (split.sharding_type == ShardingType::kDataParallel)) continue;
    if (!replicas &&
        (own.column_parts != split.column_parts || option.shard_count() != std::ssize(shards))) {
      continue;
    }
    Choice choice{index, std::clamp(planned.cache_load_factor.value_or(0),
                                    candidate.smallest_cache(), candidate.largest_cache())};
    for (int unit = 0; unit < option.units(); ++unit) {
      const bool placed_by_pattern = replicas || !option.fixed_ranks.empty();
      choice.ranks.push_back(placed_by_pattern ? 0 : shards[unit * option.span].rank);
    }
    const bool same_cuts = !replicas && option.shards(choice.ranks) == shards;
    // An option that is pinned to other ranks has nothing of the plan's but a count.
    if (!option.fixed_ranks.empty() &&
        !std::ranges::equal(option.fixed_ranks, shards, {}, {}, &Shard::rank))
      continue;
    const int score = 16 * (own.row_order == split.row_order) + 8 * same_cuts +
                      4 * (own.compute_kernel == split.compute_kernel) +
                      2 * (own.exchange == split.exchange) +
                      (own.sharding_type == split.sharding_type);
    if (score <= best_score || !is_allowed(space, table, choice)) continue;
    best_score = score;
    best = std::move(choice);
  }
  return best;
}

double cost_after_refining(const Search& search, const Assignment& start) {
  BestAssignment best(search.space);
  best.offer(start);
  Assignment refilled = start;
  shrink_caches(search.space, refilled);
  if (std::isfinite(search.space.cost(refilled))) {
    fill_caches(search, refilled);
    best.offer(refilled);
  }
  // Cool enough to keep the start's shape, so that two runs differ by their specs, not by luck.
  const AnnealingRun run{.seed = search.options.seed,
                         .work = std::llround(1e6 * search.options.effort),
                         .start = kHardenAt};
  const Shortlist shortlist(search, best.cost());
  if (const auto annealed = anneal(search, shortlist, best.get().value_or(start), run)) {
    best.offer(*annealed);
  }
  return best.cost();
}

}  // namespace rowstow::internal
