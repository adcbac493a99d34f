#include "shortlist.hpp"

#include <algorithm>
#include <cmath>

#include "selection.hpp"
#include "tune.hpp"

namespace rowstow::internal {

Shortlist::Shortlist(const Search& search, double cost_to_beat)
    : entries_(search.space.table_count()) {
  const SearchSpace& space = search.space;
  const Prices& prices = search.relaxation.prices;
  const double bound = search.relaxation.lower_bound_ms;
  std::vector<double> importance;
  double total_importance = 0;
  for (int table = 0; table < space.table_count(); ++table) {
    std::vector<Entry>& entries = entries_[table];
    std::vector<double> price_of;
    const std::vector<Candidate>& candidates = space.candidates(table);
    for (int index = 0; index < std::ssize(candidates); ++index) {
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
      sum += 1 / (std::pow(TUNE("EPS", 0.1) + excess, TUNE("EP", 1.5)) *
                  std::pow(shards, TUNE("SP", 0.5)));
      entries[i].cumulative_weight = sum;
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
