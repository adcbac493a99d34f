#include "diagnosis.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <set>

#include "rowstow/base/internal/text.hpp"
#include "rowstow/proposers/internal/bound.hpp"
#include "rowstow/proposers/internal/exact_search.hpp"
#include "rowstow/proposers/internal/nearest_fit.hpp"

namespace rowstow::internal {
namespace {

/// A table's index and the bytes that it needs.
using TableNeed = std::pair<int, double>;

const char* words_for(Resource resource) {
  return resource == Resource::kHbm ? "HBM" : "host memory";
}
double amount(const Footprint& footprint, Resource resource) {
  return resource == Resource::kHbm ? footprint.hbm : footprint.ddr;
}
const Need& need_of(const Shape& shape, Resource resource) {
  return resource == Resource::kHbm ? shape.hbm : shape.ddr;
}
Bytes to_bytes(double bytes) { return static_cast<Bytes>(std::min(std::ceil(bytes), 0x1p62)); }

/// "`subject` X of HBM`where`, but `owner` has Y: short by at least Z".
Diagnosis shortage(const SearchSpace& space, Resource resource, double needed, double available,
                   std::vector<TableNeed> needs, const std::string& subject,
                   const std::string& where, const std::string& owner,
                   const char* short_by = "short by at least") {
  Diagnosis diagnosis{
      .resource = resource, .needed = to_bytes(needed), .available = to_bytes(available)};
  diagnosis.reason =
      fmt::format("{} {} of {}{}, but {} has {}: {} {}", subject, format_bytes(diagnosis.needed),
                  words_for(resource), where, owner, format_bytes(diagnosis.available), short_by,
                  format_bytes(diagnosis.shortfall()));
  std::ranges::stable_sort(needs, std::greater{}, &TableNeed::second);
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

/// What the table takes of both memories on all but `outside` ranks, in the shape for which that is
/// least by these weights; one that fits, if any does.
Footprint leanest(const TableEnvelope& table, int outside, double hbm_weight, double ddr_weight) {
  const auto bytes = [&](const Shape& shape) {
    return Footprint{.hbm = shape.hbm.total - outside * shape.hbm.every_rank,
                     .ddr = shape.ddr.total - outside * shape.ddr.every_rank};
  };
  return bytes(*std::ranges::min_element(table.shapes, {}, [&](const Shape& shape) {
    return std::pair(!shape.fits(), hbm_weight * bytes(shape).hbm + ddr_weight * bytes(shape).ddr);
  }));
}

/// The tables' least needs, where a byte of each memory has its weight.
std::vector<TableNeed> least_needs(const Envelope& envelope, const std::vector<int>& tables,
                                   int outside, double hbm_weight, double ddr_weight) {
  std::vector<TableNeed> needs;
  needs.reserve(tables.size());
  for (int table : tables) {
    const Footprint lean = leanest(envelope.tables[table], outside, hbm_weight, ddr_weight);
    needs.emplace_back(table, hbm_weight * lean.hbm + ddr_weight * lean.ddr);
  }
  return needs;
}

std::vector<TableNeed> least_needs(const Envelope& envelope, const std::vector<int>& tables,
                                   int outside, Resource resource) {
  const double of_hbm = resource == Resource::kHbm ? 1 : 0;
  return least_needs(envelope, tables, outside, of_hbm, 1 - of_hbm);
}

double total_of(const std::vector<TableNeed>& needs) {
  double total = 0;
  for (const TableNeed& need : needs) total += need.second;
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

std::optional<Diagnosis> prove_region(const Search& search, const Region& region) {
  const SearchSpace& space = search.space;
  const Envelope& envelope = search.envelope();
  const Footprint& room = region.room;
  const auto short_of = [&](Resource resource, double excess, std::vector<TableNeed> needs,
                            const std::string& where) {
    const double available = amount(region.room, resource);
    return shortage(space, resource, available + excess, available, std::move(needs),
                    region.subject, where, region.owner);
  };
  for (Resource resource : all_values<Resource>()) {
    std::vector<TableNeed> needs = least_needs(envelope, region.tables, region.outside, resource);
    const double excess = total_of(needs) - amount(room, resource);
    if (excess > 0) return short_of(resource, excess, std::move(needs), "");
  }
  // Each memory is enough if the other is endless. With host memory priced in HBM, the excess is
  // concave in the price, and any price at which it is positive is a proof.
  const auto excess_of = [&](double log_price) {
    const double price = std::exp(log_price);
    Footprint excess{.hbm = -room.hbm, .ddr = -room.ddr};
    for (int table : region.tables) {
      const Footprint lean = leanest(envelope.tables[table], region.outside, 1, price);
      excess.hbm += lean.hbm;
      excess.ddr += lean.ddr;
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
  return short_of(Resource::kHbm, excess,
                  least_needs(envelope, region.tables, region.outside, 1, 1),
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

/// For a table none of whose shapes fits: the one that comes nearest.
Diagnosis oversized(const Search& search, int table) {
  const auto lack = [](const Need& need) { return need.needed - need.available; };
  const auto scarcer = [&](const Shape& shape) {
    return lack(shape.hbm) >= lack(shape.ddr) ? Resource::kHbm : Resource::kHostMemory;
  };
  const Shape& nearest = *std::ranges::min_element(
      search.envelope().tables[table].shapes, {},
      [&](const Shape& shape) { return lack(need_of(shape, scarcer(shape))); });
  const Need& need = need_of(nearest, scarcer(nearest));
  const bool one = nearest.holders == 1;
  return shortage(
      search.space, scarcer(nearest), need.needed, need.available, {{table, need.needed}},
      qualified_name(search.space.spec().tables[table]) + " needs",
      fmt::format(" on {} even when placed as {} with {}",
                  one ? "one rank" : counted(nearest.holders, "rank"),
                  name_of(nearest.split.sharding_type), name_of(nearest.split.compute_kernel)),
      one                                            ? "a rank"
      : nearest.holders == search.space.rank_count() ? "the cluster"
                                                     : "that part of the cluster");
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

std::optional<Diagnosis> prove_by_totals(const Search& search) {
  const SearchSpace& space = search.space;
  std::optional<Diagnosis> alone;
  for (int table = 0; !alone && table < space.table_count(); ++table) {
    if (search.envelope().tables[table].corners.empty()) alone = oversized(search, table);
  }
  for (const Region& region : regions_of(space)) {
    auto together = prove_region(search, region);
    // One shard's want of room in a pool can be a sliver of what the whole pool lacks.
    if (together && (!alone || together->shortfall() > alone->shortfall())) return together;
  }
  return alone;
}

PlanResult diagnose_packing(const Search& search, const std::string& proposer) {
  const SearchSpace& space = search.space;
  const ExactResult exact = any_assignment(search);
  const bool proved = std::isinf(search.bound().ms) ||
                      (exact.complete && !exact.assignment && lists_leanest_plans(search));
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
  result.diagnosis = shortage(
      space, worst.resource, static_cast<double>(worst.used), static_cast<double>(worst.capacity),
      least_needs(search.envelope(), tables, 0, worst.resource),
      fmt::format("the tables fit in total, but {}; the best packing found puts",
                  proved ? "no packing of their shards fits the ranks"
                         : "no packing of their shards was found that fits the ranks"),
      fmt::format(" on one {}", place), fmt::format("that {}", place), "short by");
  // With both amounts added to every device and host, that packing fits.
  std::erase_if(
      places, [&](const Place& p) { return p.resource == worst.resource || p.used <= p.capacity; });
  if (!places.empty()) {
    const Place other =
        std::ranges::max(places, {}, [](const Place& p) { return p.used - p.capacity; });
    result.diagnosis.reason +=
        fmt::format(", and elsewhere by {} of {}", format_bytes(other.used - other.capacity),
                    words_for(other.resource));
  }
  return result;
}

}  // namespace rowstow::internal
