#include <algorithm>
#include <optional>
#include <tuple>

#include "proposers.hpp"
#include "selection.hpp"

namespace rowstow::internal {
namespace {

/// The fastest option of that type, or else of any. Of a type's widths, only the narrowest counts.
std::optional<Choice> choice_of_type(const Search& search, int table, ShardingType type) {
  const std::vector<Candidate>& candidates = search.space.candidates(table);
  const auto rank = [&](const Candidate& candidate) {
    const Footprint& least = candidate.footprints.front();
    return std::tuple(!candidate.fits() || !is_usable(search, candidate, least), least.ddr > 0,
                      candidate.option.split.sharding_type != type, candidate.option.width,
                      least.exposed_ms);
  };
  const auto best = std::ranges::min_element(candidates, {}, rank);
  if (best == candidates.end() || std::get<0>(rank(*best))) return std::nullopt;
  return Choice{static_cast<int>(best - candidates.begin()), best->smallest_cache()};
}

}  // namespace

Proposal propose_uniform(const Search& search, double limit_ms) {
  using enum ShardingType;
  BestAssignment best(search.space);
  for (ShardingType type : {kTableWise, kColumnWise, kRowWise, kTableRowWise, kTableColumnWise}) {
    search.report("splitting all tables alike", 0.1);
    Assignment assignment;
    for (int table = 0; table < search.space.table_count(); ++table) {
      const auto choice = choice_of_type(search, table, type);
      if (!choice) return {};
      assignment.push_back(*choice);
    }
    const Footprint total = total_footprint(search.space, assignment);
    const bool hopeless = total.hbm > search.space.capacity().hbm ||
                          total.exposed_ms > search.space.rank_count() * limit_ms;
    if (!hopeless && partition(search.space, assignment)) best.offer(assignment);
  }
  return {best.get()};
}

}  // namespace rowstow::internal
