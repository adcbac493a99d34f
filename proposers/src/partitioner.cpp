#include "rowstow/proposers/partitioner.hpp"

#include <algorithm>
#include <limits>
#include <optional>
#include <utility>

#include "proposers.hpp"
#include "rank_loads.hpp"

namespace rowstow {
namespace {

using internal::RankLoads;

/// A table, or tables that share a rank, as the packer places it: `units` times one unit.
struct Item {
  int table = 0;
  const ShardingOption* option = nullptr;
  std::vector<Load> loads;
  int units = 1;
  /// Of its first shard: milliseconds, and the larger share of a rank's two memories.
  double time = 0;
  double size = 0;
  /// Of all its shards, in both memories.
  double bytes = 0;
  /// What has fewer places to go is placed first.
  int freedom = 0;
};

enum class Order { kLongest, kLargest, kHeaviest };
enum class Fit { kLeastLoaded, kMostRoom, kLeastRoom };

class Packer {
 public:
  Packer(const SearchSpace& space, Assignment& assignment)
      : space_(space),
        assignment_(assignment),
        empty_(unplaced(space, assignment)),
        loads_(empty_) {
    for (int table = 0; table < space.table_count(); ++table) {
      const std::vector<int>& group = space.colocated(table);
      if (group.empty() || group.front() == table) items_.push_back(item_of(table));
    }
  }

  /// Tries each strategy in turn, using at most `share` of each rank's HBM.
  bool pack(double share = 1) {
    return pack(Order::kLongest, Fit::kLeastLoaded, share) ||
           pack(Order::kLargest, Fit::kLeastLoaded, share) ||
           pack(Order::kLargest, Fit::kMostRoom, share) ||
           pack(Order::kLargest, Fit::kLeastRoom, share);
  }
  void pack_ignoring_memory() {
    ignore_memory_ = true;
    pack(Order::kLargest, Fit::kMostRoom, 1);
  }
  /// A table that finds no room takes its next cheapest candidate that does.
  bool pack_or_rechoose(const Prices& prices, Order order, Fit fit) {
    start(order);
    // HBM is kept back for the tables still to come, or they would be left without caches.
    Bytes reserved = 0;
    for (const Item& item : items_) reserved += least_hbm_per_rank(item.table);
    for (const Item& item : items_) {
      reserved -= least_hbm_per_rank(item.table);
      if (place_any(item.table, prices, fit, reserved)) continue;
      if (!place_any(item.table, prices, fit, 0)) return false;
    }
    return loads_.fits();
  }
  const RankLoads& loads() const { return loads_; }

 private:
  static RankLoads unplaced(const SearchSpace& space, Assignment& assignment) {
    for (Choice& choice : assignment) choice.ranks.clear();
    return {space, assignment};
  }

  Item item_of(int table) const {
    const Choice& choice = assignment_[table];
    const Candidate& candidate = space_.candidate(table, choice);
    Item item{.table = table, .option = &candidate.option, .units = candidate.option.units()};
    space_.unit_loads(table, candidate, choice.cache_load_factor, item.loads);
    if (!space_.colocated(table).empty()) {
      item.units = 1;
      item.loads = group_loads(space_.colocated(table));
    }
    const auto allowed = static_cast<int>(space_.allowed_ranks(table).size());
    const int all = space_.rank_count() + 1;
    item.freedom =
        (space_.site_count(candidate.option) > 1 ? all : 0) + (allowed > 0 ? allowed : all);
    const Load& first = item.loads.front();
    item.time = exposed_ms(first.ms) + first.ms[kOverlappedPhase];
    item.size = std::max(static_cast<double>(first.hbm) / std::max(1.0, space_.capacity().hbm),
                         static_cast<double>(first.ddr) / std::max(1.0, space_.capacity().ddr));
    item.bytes = static_cast<double>(first.hbm + first.ddr) * item.units * candidate.option.span;
    return item;
  }

  std::vector<Load> group_loads(const std::vector<int>& group) const {
    std::vector<Load> total(space_.class_count());
    std::vector<Load> loads;
    for (int table : group) {
      const Candidate& candidate = space_.candidate(table, assignment_[table]);
      space_.unit_loads(table, candidate, assignment_[table].cache_load_factor, loads);
      for (int unit = 0; unit < candidate.option.units(); ++unit) {
        for (std::size_t i = 0; i < total.size(); ++i) total[i] += loads[i];
      }
    }
    return total;
  }

  void start(Order order) {
    const auto priority = [&](const Item& item) {
      const double weight = order == Order::kLongest   ? item.time
                            : order == Order::kLargest ? item.size
                                                       : item.bytes;
      return std::tuple(item.freedom, -weight, item.table);
    };
    if (std::exchange(sorted_by_, order) != order) std::ranges::sort(items_, {}, priority);
    loads_ = empty_;
  }

  bool pack(Order order, Fit fit, double share) {
    start(order);
    for (int rank = 0; share < 1 && rank < space_.rank_count(); ++rank) {
      const auto hbm = static_cast<double>(space_.rank(rank).hbm);
      loads_.add(rank, {.hbm = static_cast<Bytes>((1 - share) * hbm)});
    }
    if (!ignore_memory_ && !loads_.fits()) return false;
    return std::ranges::all_of(items_, [&](const Item& item) { return place(item, fit); });
  }

  /// Of the kernels that read from HBM.
  Bytes least_hbm_per_rank(int table) const {
    double least = space_.candidate(table, assignment_[table]).footprints.front().hbm;
    for (const Candidate& candidate : space_.candidates(table)) {
      if (!candidate.option.cached()) continue;
      least = std::min(least, candidate.footprints.front().hbm);
    }
    return static_cast<Bytes>(least / space_.rank_count());
  }

  bool place_any(int table, const Prices& prices, Fit fit, Bytes reserved) {
    reserved_ = reserved;
    if (place(item_of(table), fit)) return true;
    if (!space_.colocated(table).empty()) return false;
    const std::vector<Candidate>& candidates = space_.candidates(table);
    std::vector<std::pair<double, int>> by_price;
    for (int index = 0; index < std::ssize(candidates); ++index) {
      const Candidate& candidate = candidates[index];
      if (candidate.fits()) by_price.emplace_back(prices.of(candidate.footprints.front()), index);
    }
    std::ranges::sort(by_price);
    return std::ranges::any_of(by_price, [&](const auto& priced) {
      const Candidate& next = candidates[priced.second];
      // Being read from host memory is worse than spending the reserve.
      if (reserved > 0 && next.option.split.compute_kernel == ComputeKernel::kFusedUvm)
        return false;
      loads_.remove_everywhere(space_.candidate(table, assignment_[table]).every_rank);
      loads_.add_everywhere(next.every_rank);
      assignment_[table] = {priced.second, next.smallest_cache()};
      return loads_.fits() && place(item_of(table), fit);
    });
  }

  /// Places all of its units or none.
  bool place(const Item& item, Fit fit) {
    const ShardingOption& option = *item.option;
    const int domain = space_.spec().topology.domain_size();
    std::vector<int>& ranks = assignment_[item.table].ranks;
    ranks.clear();
    int first_site = 0;
    int past_site = space_.site_count(option);
    for (int unit = 0; unit < item.units; ++unit) {
      const int rank = best_site(item, fit, first_site, past_site);
      if (rank < 0) {
        for (int placed : ranks) loads_.remove_unit(option, item.loads, placed);
        return false;
      }
      loads_.add_unit(option, item.loads, rank);
      ranks.push_back(rank);
      if (option.one_domain()) {
        first_site = rank / domain * domain;
        past_site = first_site + domain;
      }
    }
    for (int table : space_.colocated(item.table)) {
      const int units = space_.candidate(table, assignment_[table]).option.units();
      assignment_[table].ranks.assign(units, int{ranks.front()});
    }
    return true;
  }

  /// The first rank of the best site that has room, or -1.
  int best_site(const Item& item, Fit fit, int first_site, int past_site) {
    const ShardingOption& option = *item.option;
    int best = -1;
    double best_score = std::numeric_limits<double>::infinity();
    // Sites of hundreds of ranks overlap almost wholly, so a few of them are enough.
    const int step = option.span < 64 || !space_.allowed_ranks(item.table).empty()
                         ? 1
                         : std::max(1, option.span / option.stride / 4);
    for (int site = first_site; site < past_site;
         site += std::clamp(past_site - 1 - site, 1, step)) {
      const int first_rank = site * option.stride;
      double score = 0;
      if (option.span == 1 && option.fixed_ranks.empty()) {
        score = score_of(first_rank, item.loads[space_.rank(first_rank).device_class], fit);
      } else {
        space_.for_each_shard(option, item.loads, first_rank, [&](int rank, const Load& load) {
          score += score_of(rank, load, fit);
        });
      }
      if (score >= best_score || !space_.allows(item.table, option, first_rank)) continue;
      if (!ignore_memory_ && !has_room(item, first_rank)) continue;
      best = first_rank;
      best_score = score;
    }
    return best;
  }

  /// Lower is better.
  double score_of(int rank, const Load& load, Fit fit) const {
    if (fit == Fit::kLeastLoaded) {
      double growth = 0;  // of the sum of squared times
      for (std::size_t phase = 0; phase < kPhases; ++phase) {
        growth += load.ms[phase] * (2 * loads_[rank].ms[phase] + load.ms[phase]);
      }
      return growth;
    }
    const auto pressure = [](Bytes bytes, Bytes free, double capacity) {
      return static_cast<double>(bytes) * static_cast<double>(free) / (1 + capacity * capacity);
    };
    const double room = pressure(load.hbm, loads_.free_hbm(rank), space_.capacity().hbm) +
                        pressure(load.ddr, loads_.free_ddr(rank), space_.capacity().ddr);
    return fit == Fit::kMostRoom ? -room : room;
  }

  bool has_room(const Item& item, int first_rank) const {
    bool room = true;
    int pool = -1;
    Load pooled;  // the unit's shards in one pool are neighbours, and their host memory adds up
    space_.for_each_shard(*item.option, item.loads, first_rank, [&](int rank, const Load& load) {
      if (std::exchange(pool, space_.rank(rank).pool) != space_.rank(rank).pool) pooled.ddr = 0;
      pooled.hbm = load.hbm + reserved_;
      pooled.ddr += load.ddr;
      room = room && loads_.has_room(rank, pooled);
    });
    return room;
  }

  const SearchSpace& space_;
  Assignment& assignment_;
  const RankLoads empty_;
  RankLoads loads_;
  std::vector<Item> items_;
  std::optional<Order> sorted_by_;
  bool ignore_memory_ = false;
  /// Of each rank's HBM.
  Bytes reserved_ = 0;
};

/// Bisects on the share of HBM that the packer may use.
void balance_memory(Packer& packer, Assignment& assignment) {
  constexpr double kTolerance = 1.02;
  const double max_ms = packer.loads().cost() * kTolerance;
  Assignment best = assignment;
  double too_tight = 0;
  double enough = 1;
  for (int i = 0; i < 8; ++i) {
    const double share = (too_tight + enough) / 2;
    const bool works = packer.pack(share) && packer.loads().cost() <= max_ms;
    (works ? enough : too_tight) = share;
    if (works) best = assignment;
  }
  assignment = std::move(best);
}

}  // namespace

bool partition(const SearchSpace& space, Assignment& assignment, Partitioner partitioner) {
  Packer packer(space, assignment);
  if (!packer.pack()) {
    packer.pack_ignoring_memory();
    return false;
  }
  if (partitioner == Partitioner::kMemoryBalanced) balance_memory(packer, assignment);
  return true;
}

std::vector<Assignment> internal::repacked(const Search& search, const Assignment& assignment) {
  std::vector<Assignment> found;
  // Heaviest first leaves the small tables for last, and they fit the gaps of either memory.
  for (Order order : {Order::kLargest, Order::kHeaviest}) {
    for (Fit fit : {Fit::kLeastLoaded, Fit::kMostRoom}) {
      Assignment trial = assignment;
      if (Packer(search.space, trial).pack_or_rechoose(search.relaxation.prices, order, fit)) {
        found.push_back(std::move(trial));
      }
    }
  }
  return found;
}

}  // namespace rowstow
