#include "annealer.hpp"

#include <algorithm>
#include <cmath>

#include "cache_steps.hpp"
#include "move_evaluator.hpp"

namespace rowstow::internal {
namespace {

// The schedule runs from 0 to 1. The figures were fitted together, over models of every size.

/// From here memory prices rise fast and fall slowly, so that the plan settles within memory.
constexpr double kSettleAt = 0.65;
/// How often the temperature, the targets and the prices are set.
constexpr int kStretches = 2000;
/// In percent of all steps; the rest are swaps.
constexpr int kOptionChanges = 30;
constexpr int kResizes = 18;
constexpr int kMoves = 15;

double geometric(double from, double to, double share) { return from * std::pow(to / from, share); }

class Annealer {
 public:
  Annealer(const Search& search, const Shortlist& shortlist, const Assignment& start,
           const AnnealingRun& run)
      : search_(search),
        space_(search.space),
        shortlist_(shortlist),
        run_(run),
        scale_ms_(search.relaxation.lower_bound_ms),
        per_table_ms_(scale_ms_ * space_.rank_count() / space_.table_count()),
        evaluator_(space_, start, search.relaxation.prices, scale_ms_),
        cost_(evaluator_.cost()),
        random_(run.seed),
        changes_options_(search.options.uses(Technique::kOptionChanges)),
        sizes_caches_(search.options.uses(Technique::kCacheSizing)) {
    if (search.options.uses(Technique::kTidying)) shard_tax_ = kShardTax * per_table_ms_;
  }

  std::optional<Assignment> run() {
    const std::int64_t stretch =
        std::max<std::int64_t>(16 * space_.rank_count() + 256, run_.work / kStretches);
    while (cost_.work() < run_.work) {
      const double done = static_cast<double>(cost_.work()) / static_cast<double>(run_.work);
      search_.report("annealing", std::lerp(run_.progress_from, run_.progress_to, done));
      temperature_ = per_table_ms_ * cool(cost_, std::lerp(run_.start, 1.0, done), run_.heat,
                                          search_.options.uses(Technique::kPlateau));
      for (const std::int64_t until = cost_.work() + stretch; cost_.work() < until;) step();
      remember_if_best();
      if (best_cost_ <= scale_ms_ * (1 + 1e-5)) break;
    }
    return best_;
  }

 private:
  void remember_if_best() {
    const double cost = cost_.loads().cost();
    if (cost >= best_cost_ || !cost_.loads().fits()) return;
    best_cost_ = cost;
    best_ = evaluator_.assignment();
  }

  void step() {
    cost_.count_work(2);
    const int kind = random_.below(100);
    const bool staged = kind < kOptionChanges ? stage_option_change()
                        : kind < kOptionChanges + kResizes
                            ? stage_resize()
                            : stage_move(/*swap=*/kind >= kOptionChanges + kResizes + kMoves);
    if (staged && is_accepted(cost_.staged_change() + shard_tax_ * evaluator_.staged_shard_change(),
                              temperature_, random_)) {
      evaluator_.commit();
    } else {
      evaluator_.rollback();
    }
  }

  int any_rank() { return random_.below(space_.rank_count()); }

  std::optional<Unit> resident_of(int rank) {
    const std::vector<Unit>& units = evaluator_.residents(rank);
    if (units.empty()) return std::nullopt;
    return units[random_.below(units.size())];
  }

  int rank_for(int table) {
    const std::vector<int>& allowed = space_.allowed_ranks(table);
    return allowed.empty() ? any_rank() : allowed[random_.below(allowed.size())];
  }

  /// How unlike two shards are, in milliseconds.
  double distance(const Load& a, const Load& b, bool by_exchange) const {
    const double exchange = a.ms[kExchangePhase] - b.ms[kExchangePhase];
    if (by_exchange) return std::abs(exchange);
    return std::abs(exposed_ms(a.ms) - exposed_ms(b.ms) - exchange) + std::abs(exchange) +
           search_.relaxation.prices.per_hbm_byte * std::abs(static_cast<double>(a.hbm - b.hbm));
  }

  bool stage_move(bool swap) {
    const int from = strained_rank(cost_, random_, space_.rank_count());
    const auto unit = resident_of(from);
    if (!unit) return false;
    const int to = rank_for(unit->table);
    if (!swap) return evaluator_.stage_move(*unit, to);

    // Of a few partners the most alike, since only small differences can even two ranks out.
    const Load& own = evaluator_.first_load(unit->table);
    // Shards that send the same can trade any amount of other work.
    const bool by_exchange = own.ms[kExchangePhase] > 0 && random_.below(2) == 0;
    std::optional<Unit> partner;
    double nearest = std::numeric_limits<double>::infinity();
    const int draws = 1 + random_.below(7);
    cost_.count_work(draws / 3);
    for (int i = 0; i < draws; ++i) {
      const auto other = resident_of(to);
      if (!other) break;
      const Load& theirs = evaluator_.first_load(other->table);
      const double apart = distance(own, theirs, by_exchange);
      if (apart >= nearest || own == theirs) continue;
      nearest = apart;
      partner = other;
    }
    return evaluator_.stage_move(*unit, to) && (!partner || evaluator_.stage_move(*partner, from));
  }

  bool stage_option_change() {
    if (!changes_options_) return false;
    const auto unit = random_.below(2) == 0
                          ? resident_of(strained_rank(cost_, random_, space_.rank_count()))
                          : std::nullopt;
    const int table = unit ? unit->table : shortlist_.draw_table(random_);
    const Shortlist::Entry* entry = shortlist_.draw(table, random_);
    if (entry == nullptr) return false;
    const Choice& choice = evaluator_.assignment()[table];
    const Candidate& present = evaluator_.candidate(table);
    const Candidate& next = space_.candidates(table)[entry->candidate];
    if (&next == &present && (next.option.units() == 1 || random_.below(4) > 0)) return false;

    double cache = entry->cache_load_factor;
    if (next.option.cached() && present.option.cached() && random_.below(2) == 0) {
      cache = std::clamp(choice.cache_load_factor, next.smallest_cache(), next.largest_cache());
    }
    constexpr std::size_t kOffersPerUnit = 3;
    offered_.resize(next.option.units() * kOffersPerUnit);
    for (int& rank : offered_) rank = rank_for(table);
    return evaluator_.stage_choice(table, entry->candidate, cache, offered_);
  }

  bool stage_resize() {
    if (!sizes_caches_ || evaluator_.resizable().empty()) return false;
    const int table = evaluator_.resizable()[random_.below(evaluator_.resizable().size())];
    const Choice& choice = evaluator_.assignment()[table];
    const Candidate& candidate = evaluator_.candidate(table);
    const double now = choice.cache_load_factor;
    // Steps of every size from a thousandth to a doubling.
    const double step = 1 + std::ldexp(1 + random_.uniform(), -1 - random_.below(10));
    double next = random_.below(2) == 0 ? now * step : now / step;
    if (cost_.is_hard() && random_.below(2) == 0) next = size_that_fills(table);
    next = std::clamp(next, candidate.smallest_cache(), candidate.largest_cache());
    if (next == now) return false;
    evaluator_.stage_in_place(table, choice.candidate, next);
    return true;
  }

  /// The cache size at which the table's fullest rank is just full.
  double size_that_fills(int table) {
    const Choice& choice = evaluator_.assignment()[table];
    const Candidate& candidate = evaluator_.candidate(table);
    const ShardingOption& option = candidate.option;
    double room = std::numeric_limits<double>::infinity();
    for (int first : choice.ranks) {
      const auto sharing = static_cast<double>(std::ranges::count(choice.ranks, first));
      for (int position = 0; position < option.span; ++position) {
        const Bytes free = cost_.loads().free_hbm(option.rank_of(first, position));
        room = std::min(room, static_cast<double>(free) / sharing);
      }
    }
    room -= static_cast<double>(space_.cache_sizes(table).hbm_slack) + 1e-3 * std::abs(room);
    const double hbm_per_factor =
        (candidate.footprints.back().hbm - candidate.footprints.front().hbm) /
        (candidate.largest_cache() - candidate.smallest_cache());
    return choice.cache_load_factor + room * option.shard_count() / std::max(1.0, hbm_per_factor);
  }

  const Search& search_;
  const SearchSpace& space_;
  const Shortlist& shortlist_;
  const AnnealingRun& run_;
  double scale_ms_;
  /// The mean table's time over all ranks: the unit of temperature.
  double per_table_ms_;
  MoveEvaluator evaluator_;
  SmoothCost& cost_;
  Random random_;
  bool changes_options_;
  bool sizes_caches_;
  double shard_tax_ = 0;
  double temperature_ = 0;
  std::vector<int> offered_;
  std::optional<Assignment> best_;
  double best_cost_ = std::numeric_limits<double>::infinity();
};

}  // namespace

double cool(SmoothCost& cost, double at, double heat, bool plateau) {
  const double soft = std::min(at / kHardenAt, 1.0);
  double softness = geometric(5, 0.005, soft);
  double temperature = geometric(0.01 * heat, 0.0003, soft);
  if (at >= kHardenAt) {
    cost.harden();
    const double hard = (at - kHardenAt) / (1 - kHardenAt);
    if (plateau) softness *= geometric(1, 0.005, hard);
    temperature *= geometric(1, 0.1, hard);
  }
  const bool settling = at >= kSettleAt;
  cost.retarget(softness, /*price_rise=*/settling ? 0.09 : 0.03,
                /*price_fall=*/settling ? 0.006 : 0.03);
  return temperature;
}

bool is_accepted(double change, double temperature, Random& random) {
  if (change <= 0) return true;
  return change < 12 * temperature && random.uniform() < std::exp(-change / temperature);
}

int strained_rank(SmoothCost& cost, Random& random, int ranks) {
  int rank = random.below(ranks);
  if (random.below(2) == 0) return rank;
  double highest = cost.energy(rank);
  const int draws = std::min(6, ranks / 4 + 1);
  cost.count_work(draws / 4);
  for (int i = 0; i < draws; ++i) {
    const int other = random.below(ranks);
    const double energy = cost.energy(other);
    if (energy <= highest) continue;
    highest = energy;
    rank = other;
  }
  return rank;
}

std::optional<Assignment> anneal(const Search& search, const Shortlist& shortlist,
                                 const Assignment& start, const AnnealingRun& run) {
  return Annealer(search, shortlist, start, run).run();
}

}  // namespace rowstow::internal
