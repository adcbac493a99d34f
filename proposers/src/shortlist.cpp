#include "shortlist.hpp"

#include <algorithm>
#include <cmath>

#include "selection.hpp"

namespace rowstow::internal {

namespace {

/// As a share of what the relaxed optimum allows.
double excess_of(const Search& search, const Candidate& candidate) {
  const SideTimes& allowed = search.relaxation.excess_ms;
  return std::max(candidate.excess_ms[0] / allowed[0], candidate.excess_ms[1] / allowed[1]);
}

/// Raises the cap for a table that could otherwise meet it only at a much higher price.
double cap_for(const Search& search, int table, double cap) {
  const Prices& prices = search.relaxation.prices;
  const double all_ms = search.relaxation.lower_bound_ms * search.space.rank_count();
  double raised = cap;
  double least = std::numeric_limits<double>::infinity();
  for (const Candidate& candidate : search.space.candidates(table)) {
    const double excess = std::max(cap, excess_of(search, candidate));
    const double price = prices.of(candidate.footprints.front()) + 0.1 * all_ms * excess;
    if (!candidate.fits() || price >= least) continue;
    least = price;
    raised = excess;
  }
  return raised;
}

}  // namespace

Shortlist::Shortlist(const Search& search, double cost_to_beat, double cap)
    : entries_(search.space.table_count()), cheapest_(entries_.size()) {
  const SearchSpace& space = search.space;
  const Prices& prices = search.relaxation.prices;
  const double bound = search.relaxation.lower_bound_ms;
  std::vector<double> importance;
  double total_importance = 0;
  for (int table = 0; table < space.table_count(); ++table) {
    std::vector<Entry>& entries = entries_[table];
    std::vector<double> price_of;
    const std::vector<Candidate>& candidates = space.candidates(table);
    const double max_excess = cap > 0 ? cap_for(search, table, cap) : 0;
    for (int index = 0; index < std::ssize(candidates); ++index) {
      if (cap > 0 && excess_of(search, candidates[index]) > max_excess) continue;
      const Footprint* cheapest = nullptr;
      for (const Footprint& footprint : candidates[index].footprints) {
        if (!is_usable(search, candidates[index], footprint)) break;
        if (cheapest == nullptr || prices.of(footprint) < prices.of(*cheapest))
          cheapest = &footprint;
      }
      if (cheapest == nullptr || candidates[index].footprints.back().peak_ms > cost_to_beat)
        continue;
      entries.push_back({index, cheapest->cache_load_factor});
      price_of.push_back(prices.of(*cheapest));
    }
    const double least = price_of.empty() ? 0 : std::ranges::min(price_of);
    double sum = 0;
    for (std::size_t i = 0; i < entries.size(); ++i) {
      const double excess = (price_of[i] - least) / (least + 1e-9 * bound);
      const double shards = candidates[entries[i].candidate].option.shard_count();
      // Options near the cheapest are drawn most, and those of few shards a little more.
      sum += 1 / (std::pow(0.08 + excess, 1.5) * std::pow(shards, 0.25));
      entries[i].cumulative_weight = sum;
      if (price_of[i] == least)
        cheapest_[table] = {entries[i].candidate, entries[i].cache_load_factor};
    }
    importance.push_back(std::sqrt(least));
    total_importance += importance.back();
  }
  for (int table = 0; table < space.table_count(); ++table) {
    const double share = total_importance > 0 ? importance[table] / total_importance : 0;
    table_draws_.insert(table_draws_.end(), 1 + std::lround(4 * share * space.table_count()),
                        table);
  }
}

const Shortlist::Entry* Shortlist::draw(int table, Random& random) const {
  const std::vector<Entry>& entries = entries_[table];
  if (entries.empty()) return nullptr;
  const double at = random.uniform() * entries.back().cumulative_weight;
  return &*std::ranges::lower_bound(entries, at, {}, &Entry::cumulative_weight);
}

}  // namespace rowstow::internal
