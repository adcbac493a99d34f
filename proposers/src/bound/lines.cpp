#include <algorithm>
#include <limits>
#include <map>
#include <set>
#include <tuple>

#include "rowstow/proposers/internal/envelope.hpp"

namespace rowstow::internal {
namespace {

/// Further kinds of rank join the last group, which weakens the bound and keeps it true.
constexpr int kMaxGroups = 6;

}  // namespace

Lines::Lines(const SearchSpace& space) : own_ddr_(!space.spec().topology.ddr_per_host) {
  std::set<std::vector<int>> confinements;
  for (int table = 0; table < space.table_count() && confinements.size() < kMaxGroups; ++table) {
    if (!space.allowed_ranks(table).empty()) confinements.insert(space.allowed_ranks(table));
  }
  std::map<std::tuple<int, Bytes, Bytes, unsigned>, int> kinds;
  for (int rank = 0; rank < space.rank_count(); ++rank) {
    const RankLimits& limits = space.rank(rank);
    unsigned within = 0;
    for (const auto& ranks : confinements) {
      within = 2 * within + (std::ranges::binary_search(ranks, rank) ? 1 : 0);
    }
    const Bytes pool = space.pools()[limits.pool];
    const int next = std::min(static_cast<int>(kinds.size()), kMaxGroups - 1);
    const int index =
        kinds.try_emplace({limits.device_class, limits.hbm, pool, within}, next).first->second;
    if (index == group_count()) {
      groups_.push_back(
          {.max_hbm = limits.hbm - limits.fixed.hbm, .max_ddr = pool - limits.fixed.ddr});
    }
    group_of_.push_back(index);
    RankGroup& group = groups_[index];
    ++group.ranks;
    group.max_hbm = std::max(group.max_hbm, limits.hbm - limits.fixed.hbm);
    group.max_ddr = std::max(group.max_ddr, pool - limits.fixed.ddr);
    if (std::ranges::none_of(group.samples, [&](int other) {
          return space.rank(other).device_class == limits.device_class;
        })) {
      group.samples.push_back(rank);
    }
  }

  offsets_.resize(count());
  std::fill_n(offsets_.begin() + floor(0), kSides, std::numeric_limits<double>::infinity());
  for (int rank = 0; rank < space.rank_count(); ++rank) {
    const RankLimits& limits = space.rank(rank);
    const int group = group_of(rank);
    for (int side = 0; side < kSides; ++side) {
      const double ms = sides_of(limits.fixed)[side];
      offsets_[time(group, side)] += ms / groups_[group].ranks;
      offsets_[floor(side)] = std::min(offsets_[floor(side)], ms);
    }
    const bool opens_pool = rank == 0 || space.rank(rank - 1).pool != limits.pool;
    offsets_[hbm(group)] += static_cast<double>(limits.fixed.hbm - limits.hbm);
    offsets_[ddr(group)] +=
        static_cast<double>(limits.fixed.ddr - (opens_pool ? space.pools()[limits.pool] : 0));
  }
}

int Lines::side_of(int line) const {
  if (line >= floor(0)) return line < floor(kSides) ? line - floor(0) : -1;
  return line % 4 < kSides ? line % 4 : -1;
}

}  // namespace rowstow::internal
