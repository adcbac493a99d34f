#include "cache_steps.hpp"
#include "proposers.hpp"
#include "selection.hpp"

namespace rowstow::internal {

Proposal propose_by_prices(const Search& search) {
  BestAssignment best(search.space);
  for (double grain : kGrains) {
    for (double fill : {1.0, 0.95, 0.8}) {
      search.report("pricing", 0.1);
      Assignment assignment = select_by_price(search, prices_to_fit(search, grain, fill), grain);
      shrink_caches(search.space, assignment);
      if (!partition(search.space, assignment, search.options.partitioner)) continue;
      fill_caches(search, assignment);
      best.offer(assignment);
      break;
    }
  }
  return {best.get()};
}

}  // namespace rowstow::internal
