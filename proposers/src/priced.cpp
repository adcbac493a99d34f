#include <algorithm>

#include "cache_steps.hpp"
#include "proposers.hpp"
#include "selection.hpp"

namespace rowstow::internal {

Proposal propose_by_prices(const Search& search) {
  BestAssignment best(search.space);
  const auto offer = [&](Assignment placed) {
    fill_caches(search, placed);
    best.offer(placed);
  };
  for (double grain : kGrains) {
    for (double fill : {1.0, 0.95, 0.8}) {
      search.report("pricing", 0.1);
      Assignment assignment = select_by_price(search, prices_to_fit(search, grain, fill), grain);
      shrink_caches(search.space, assignment);
      if (partition(search.space, assignment, search.options.partitioner)) {
        offer(assignment);
        break;
      }
      std::ranges::for_each(repacked(search, assignment), offer);
    }
  }
  return {best.get()};
}

}  // namespace rowstow::internal
