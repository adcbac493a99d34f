#include "diagnosis.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <set>

#include "rowstow/base/internal/text.hpp"
#include "rowstow/proposers/internal/exact_search.hpp"
#include "rowstow/proposers/internal/nearest_fit.hpp"

namespace rowstow::internal {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// A table's index and the bytes that it needs.
using Need = std::pair<int, double>;

const char* words_for(Resource resource) {
  return resource == Resource::kHbm ? "HBM" : "host memory";
}
double amount(const Footprint& footprint, Resource resource) {
  return resource == Resource::kHbm ? footprint.hbm : footprint.ddr;
}
Bytes amount(const Load& load, Resource resource) {
  return resource == Resource::kHbm ? load.hbm : load.ddr;
}
Bytes to_bytes(double bytes) { return static_cast<Bytes>(std::min(std::ceil(bytes), 0x1p62)); }

/// "`subject` X of HBM`where`, but `owner` has Y: short by Z".
Diagnosis shortage(const SearchSpace& space, Resource resource, double needed, double available,
                   std::vector<Need> needs, const std::string& subject, const std::string& where,
                   const std::string& owner) {
  Diagnosis diagnosis{
      .resource = resource, .needed = to_bytes(needed), .available = to_bytes(available)};
  diagnosis.reason =
      fmt::format("{} {} of {}{}, but {} has {}: short by {}", subject,
                  format_bytes(diagnosis.needed), words_for(resource), where, owner,
                  format_bytes(diagnosis.available), format_bytes(diagnosis.shortfall()));
  std::ranges::stable_sort(needs, std::greater{}, &Need::second);
  std::set<std::string> constraints;
  for (const auto& [table, bytes] : needs) {
    if (bytes < 0.01 * needs.front().second) break;
    diagnosis.tables.push_back(qualified_name(space.spec().tables[table]));
    for (std::string& key : constraint_keys(space.spec().tables[table].constraints)) {
      constraints.insert(std::move(key));
    }
  }
  diagnosis.constraints.assign(constraints.begin(), constraints.end());
  return diagnosis;
}

/// The candidate with the least `measure` at its smallest cache; one that fits, if any does.
template <class Measure>
int leanest(const SearchSpace& space, int table, Measure measure) {
  const auto& candidates = space.candidates(table);
  const auto key = [&](const Candidate& c) {
    return std::pair(!c.fits(), measure(c.footprints.front()));
  };
  return static_cast<int>(std::ranges::min_element(candidates, {}, key) - candidates.begin());
}

/// The tables' least need of one memory, where a byte of the other counts as `exchange` bytes.
std::vector<Need> least_needs(const SearchSpace& space, const std::vector<int>& tables,
                              Resource resource, double exchange = 0) {
  const Resource other = resource == Resource::kHbm ? Resource::kHostMemory : Resource::kHbm;
  const auto measure = [&](const Footprint& f) {
    return amount(f, resource) + exchange * amount(f, other);
  };
  std::vector<Need> needs;
  needs.reserve(tables.size());
  for (int table : tables) {
    needs.emplace_back(
        table, measure(space.candidates(table)[leanest(space, table, measure)].footprints.front()));
  }
  return needs;
}

double total_of(const std::vector<Need>& needs) {
  double total = 0;
  for (const Need& need : needs) total += need.second;
  return total;
}

/// Some tables, and the ranks that alone can hold them.
struct Region {
  std::vector<int> tables;
  /// What those ranks have free of their fixed loads.
  Footprint room;
  /// How many ranks of the cluster lie outside; the tables' loads on those do not count.
  int outside = 0;
  std::string subject;
  std::string owner;
};

std::optional<Diagnosis> prove_region(const SearchSpace& space, const Region& region) {
  // What the tables put on ranks outside is at most their largest load on every rank.
  Footprint room = region.room;
  for (int table : region.tables) {
    Load largest;
    for (const Candidate& candidate : space.candidates(table)) {
      if (candidate.every_rank.empty()) continue;
      largest.hbm = std::max(largest.hbm, candidate.every_rank.front().hbm);
      largest.ddr = std::max(largest.ddr, candidate.every_rank.front().ddr);
    }
    room.hbm += static_cast<double>(largest.hbm) * region.outside;
    room.ddr += static_cast<double>(largest.ddr) * region.outside;
  }
  const auto short_of = [&](Resource resource, double excess, std::vector<Need> needs,
                            const std::string& where) {
    const double available = amount(region.room, resource);
    return shortage(space, resource, available + excess, available, std::move(needs),
                    region.subject, where, region.owner);
  };
  for (Resource resource : all_values<Resource>()) {
    std::vector<Need> needs = least_needs(space, region.tables, resource);
    const double excess = total_of(needs) - amount(room, resource);
    if (excess > 0) return short_of(resource, excess, std::move(needs), "");
  }
  // Each memory is enough if the other is endless. With host memory priced in HBM, the excess is
  // concave in the price, and any price at which it is positive is a proof.
  const auto excess_of = [&](double log_price) {
    const double price = std::exp(log_price);
    Footprint excess{.hbm = -room.hbm, .ddr = -room.ddr};
    for (int table : region.tables) {
      const int lean = leanest(space, table, [&](const auto& f) { return f.hbm + price * f.ddr; });
      excess.hbm += space.candidates(table)[lean].footprints.front().hbm;
      excess.ddr += space.candidates(table)[lean].footprints.front().ddr;
    }
    return excess;
  };
  double low = -12;
  double high = 12;
  while (high - low > 1e-5) {
    const double middle = (low + high) / 2;
    const Footprint over = excess_of(middle);
    if (over.hbm <= 0 && over.ddr <= 0) return std::nullopt;
    (over.ddr > 0 ? low : high) = middle;  // the slope
  }
  const Footprint at_peak = excess_of(low);
  const double excess = at_peak.hbm + std::exp(low) * at_peak.ddr;
  if (excess <= 1e-12 * (room.hbm + std::exp(low) * room.ddr)) return std::nullopt;
  return short_of(Resource::kHbm, excess, least_needs(space, region.tables, Resource::kHbm, 1),
                  fmt::format(" even with all {} of host memory in use",
                              format_bytes(to_bytes(region.room.ddr))));
}

/// What the ranks have free together, or with `single` the most that one of them has.
Footprint room_on(const SearchSpace& space, std::vector<int> ranks, bool single) {
  if (ranks.empty()) {
    ranks.resize(space.rank_count());
    std::iota(ranks.begin(), ranks.end(), 0);
  }
  Footprint room;
  const auto count = [&](double& total, Bytes bytes) {
    total =
        single ? std::max(total, static_cast<double>(bytes)) : total + static_cast<double>(bytes);
  };
  std::set<int> pools;
  for (int rank : ranks) {
    const RankLimits& limits = space.rank(rank);
    count(room.hbm, limits.hbm - limits.fixed.hbm);
    if (pools.insert(limits.pool).second) count(room.ddr, space.pools()[limits.pool]);
    if (!single) room.ddr -= static_cast<double>(limits.fixed.ddr);
  }
  return room;
}

std::vector<Region> regions_of(const SearchSpace& space) {
  const int world = space.rank_count();
  const Table& first = space.spec().tables.front();
  Region whole{.room = room_on(space, {}, false),
               .subject = space.table_count() == 1 ? qualified_name(first) + " needs at least"
                                                   : "the tables need at least",
               .owner = world == 1 ? "the machine" : "the cluster"};
  std::vector<Region> regions;
  std::map<std::vector<int>, std::vector<int>> by_ranks;
  for (int table = 0; table < space.table_count(); ++table) {
    whole.tables.push_back(table);
    const std::vector<int>& allowed = space.allowed_ranks(table);
    if (!allowed.empty()) by_ranks[allowed].push_back(table);
    if (const auto& group = space.colocated(table); !group.empty() && group.front() == table) {
      regions.push_back({group, room_on(space, allowed, true), world - 1,
                         fmt::format("the tables with colocate \"{}\" need at least",
                                     space.spec().tables[table].constraints.colocate),
                         "one rank"});
    }
  }
  for (const auto& [ranks, tables] : by_ranks) {
    regions.push_back(
        {tables, room_on(space, ranks, false), world - static_cast<int>(ranks.size()),
         fmt::format("the tables restricted to ranks [{}] need at least", fmt::join(ranks, ", ")),
         "that part of the cluster"});
  }
  regions.push_back(std::move(whole));
  return regions;
}

/// For a table none of whose options fits: the one that comes nearest.
Diagnosis oversized(const SearchSpace& space, int table) {
  const Footprint room = room_on(space, space.allowed_ranks(table), true);
  Diagnosis nearest;
  double least = kInfinity;
  for (const Candidate& candidate : space.candidates(table)) {
    const ShardingOption& option = candidate.option;
    const bool pinned = space.site_count(option) == 1;
    const bool stacked = !space.colocated(table).empty() || space.rank_count() == 1;
    Diagnosis worst;
    double largest = -kInfinity;
    space.for_each_shard(option, candidate.loads, 0, [&](int rank, const Load& shard) {
      const RankLimits& limits = space.rank(rank);
      for (Resource resource : all_values<Resource>()) {
        Bytes bytes = amount(shard, resource) * (stacked ? option.units() : 1);
        if (!candidate.every_rank.empty()) bytes += amount(candidate.every_rank.front(), resource);
        const auto needed = static_cast<double>(bytes);
        const Load own{.hbm = limits.hbm - limits.fixed.hbm,
                       .ddr = space.pools()[limits.pool] - limits.fixed.ddr};
        const double available =
            pinned ? static_cast<double>(amount(own, resource)) : amount(room, resource);
        if (needed - available <= largest) continue;
        largest = needed - available;
        worst = shortage(
            space, resource, needed, available, {{table, needed}},
            qualified_name(space.spec().tables[table]) + " needs",
            fmt::format(" on one rank even when placed as {} with {}",
                        name_of(option.split.sharding_type), name_of(option.split.compute_kernel)),
            "a rank");
      }
    });
    if (largest >= least) continue;
    least = largest;
    nearest = std::move(worst);
  }
  return nearest;
}

/// Under `native`, rows may be cut anywhere and dealt to any ranks, which no list can cover.
bool has_unlisted_splits(const SearchSpace& space) {
  if (space.spec().cost_model != CostModelKind::kNative) return false;
  for (int table = 0; table < space.table_count(); ++table) {
    for (const Candidate& candidate : space.candidates(table)) {
      if (candidate.option.split.row_parts > 1) return true;
    }
  }
  return false;
}

}  // namespace

std::vector<std::string> constraint_keys(const Constraints& constraints) {
  std::vector<std::string> keys;
  if (!constraints.compute_kernels.empty()) keys.emplace_back("compute_kernels");
  if (!constraints.sharding_types.empty()) keys.emplace_back("sharding_types");
  if (!constraints.exchanges.empty()) keys.emplace_back("exchanges");
  if (!constraints.colocate.empty()) keys.emplace_back("colocate");
  if (!constraints.ranks.empty()) keys.emplace_back("ranks");
  if (constraints.cache_load_factor) keys.emplace_back("cache_load_factor");
  if (constraints.min_cache_load_factor) keys.emplace_back("min_cache_load_factor");
  if (constraints.min_partition) keys.emplace_back("min_partition");
  if (constraints.max_partition) keys.emplace_back("max_partition");
  return keys;
}

std::optional<Diagnosis> prove_by_totals(const SearchSpace& space) {
  std::optional<Diagnosis> alone;
  for (int table = 0; !alone && table < space.table_count(); ++table) {
    if (std::ranges::none_of(space.candidates(table), &Candidate::fits))
      alone = oversized(space, table);
  }
  for (const Region& region : regions_of(space)) {
    auto together = prove_region(space, region);
    // One shard's want of room in a pool can be a sliver of what the whole pool lacks.
    if (together && (!alone || together->shortfall() > alone->shortfall())) return together;
  }
  return alone;
}

PlanResult diagnose_packing(const Search& search, const std::string& proposer) {
  const SearchSpace& space = search.space;
  const ExactResult exact = any_assignment(search);
  const bool proved = exact.complete && !exact.assignment && !has_unlisted_splits(space);
  PlanResult result{.status = proved ? Status::kInfeasible : Status::kNotFound};

  // The fullest place of the packing that comes nearest shows what is missing.
  const Assignment lean = nearest_fit(search);
  if (std::isfinite(space.cost(lean)) || exact.assignment) {
    result.diagnosis.reason =
        fmt::format("a plan exists, but this search ({}) did not find it", proposer);
    return result;
  }
  const Plan overfull{.tables = space.table_plans(lean)};
  const Evaluation rated = check(space.spec(), overfull, space.model());
  struct Place {
    Resource resource;
    int first_rank;
    int ranks;
    Bytes used;
    Bytes capacity;
  };
  std::vector<Place> places;
  for (const RankEstimate& rank : rated.ranks) {
    places.push_back({Resource::kHbm, static_cast<int>(places.size()), 1,
                      rank.cost.memory.hbm.total() + rank.cost.hbm_margin, rank.usable_hbm});
  }
  for (const PoolEstimate& pool : rated.pools) {
    places.push_back({Resource::kHostMemory, pool.first_rank, pool.ranks,
                      pool.used.total() + pool.margin, pool.capacity});
  }
  const Place worst =
      std::ranges::max(places, {}, [](const Place& p) { return p.used - p.capacity; });
  std::vector<int> tables(space.table_count());
  std::iota(tables.begin(), tables.end(), 0);
  const char* place = worst.ranks > 1 ? "host" : "rank";
  result.diagnosis =
      shortage(space, worst.resource, static_cast<double>(worst.used),
               static_cast<double>(worst.capacity), least_needs(space, tables, worst.resource),
               fmt::format("the tables fit in total, but {}; the best packing found puts",
                           proved ? "no packing of their shards fits the ranks"
                                  : "no packing of their shards was found that fits the ranks"),
               fmt::format(" on one {}", place), fmt::format("that {}", place));
  return result;
}

}  // namespace rowstow::internal
