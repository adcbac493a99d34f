#include "reshaper.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "recut.hpp"

namespace rowstow::internal {
namespace {

class Reshaper {
 public:
  Reshaper(const Search& search, const Shortlist& shortlist, const CostModel& timing,
           double scale_ms, const AnnealingRun& run)
      : search_(search),
        space_(search.space),
        shortlist_(shortlist),
        run_(run),
        per_table_ms_(scale_ms * space_.rank_count() / space_.table_count()),
        plan_(space_, timing, search.bound().prices, scale_ms),
        cost_(plan_.cost()),
        random_(run.seed),
        recutter_(plan_, random_) {}

  void start_from(const std::vector<TablePlan>& tables) { plan_.assign(tables); }

  /// Lays the tables out one by one, the largest first. Returns false if one cannot be.
  bool start_from(const std::vector<Hint>& hints) {
    std::vector<int> tables(hints.size());
    std::iota(tables.begin(), tables.end(), 0);
    std::ranges::stable_sort(tables, std::greater{}, [&](int table) {
      return search_.bound().prices.of(space_.candidates(table).front().footprints.front()) /
             hints[table].split.row_parts / hints[table].split.column_parts;
    });
    cost_.retarget(/*softness=*/1, 0, 0);
    for (int table : tables) {
      if (!recutter_.lay(table, hints[table].split, hints[table].cache_load_factor, next_)) {
        const Candidate& listed = space_.candidates(table).front();
        if (!recutter_.lay(table, listed.option.split, 0, next_)) return false;
      }
      const std::vector<int>& group = space_.colocated(table);
      if (!group.empty()) {
        const auto placed =
            std::ranges::find_if(group, [&](int other) { return plan_[other].shard_count() > 0; });
        std::ranges::fill(next_.ranks,
                          int{placed == group.end() ? next_.ranks[0] : plan_[*placed].ranks[0]});
      }
      if (!recutter_.even_out(table, 1, next_) || !plan_.stage(table, next_)) return false;
      plan_.commit();
    }
    return true;
  }

  /// Refuses every change after which the space's own model rates the plan above the limit.
  void keep_within(const std::vector<TablePlan>& tables, double limit_ms) {
    guard_.emplace(space_, space_.model(), Prices{}, limit_ms).assign(tables);
    limit_ms_ = limit_ms;
  }

  RatedPlan run() {
    const std::int64_t first = cost_.work();
    const std::int64_t stretch =
        std::max<std::int64_t>(16 * space_.rank_count() + 512, run_.work / 1000);
    remember_if_best();
    keep_clear();
    while (cost_.work() - first < run_.work) {
      const double done =
          static_cast<double>(cost_.work() - first) / static_cast<double>(run_.work);
      search_.report("reshaping", std::lerp(run_.progress_from, run_.progress_to, done));
      temperature_ = per_table_ms_ * cool(cost_, std::lerp(run_.start, 1.0, done), run_.heat, true);
      for (const std::int64_t until = cost_.work() + stretch; cost_.work() < until;) step();
      remember_if_best();
    }
    return std::move(best_);
  }

 private:
  /// A little of each memory, and less where host memory has little to spare.
  void keep_clear() {
    double ddr = 0;
    for (int pool = 0; pool < std::ssize(space_.pools()); ++pool)
      ddr += static_cast<double>(cost_.loads().pool_used(pool));
    const double share = random_.below(4) == 0 && space_.rank_count() <= 16 ? 0.0005 : 0.005;
    cost_.keep_clear(share,
                     std::clamp(0.1 * (1 - ddr / space_.capacity().ddr), 0.1 * share, share));
  }

  void remember_if_best() {
    const double cost = cost_.loads().cost();
    if (cost < best_.cost_ms * (1 - 1e-4) && cost_.loads().fits())
      best_ = {plan_.table_plans(), cost};
  }

  void step() {
    cost_.count_work(3);
    const int rank = strained_rank(cost_, random_, space_.rank_count());
    const std::vector<ShardId>& residents = plan_.residents(rank);
    ShardId shard{shortlist_.draw_table(random_)};
    if (!residents.empty() && random_.below(4) > 0) {
      shard = residents[random_.below(residents.size())];
    } else {
      shard.index = random_.below(plan_[shard.table].shard_count());
    }
    changed_ = {shard.table, -1};
    next_ = plan_[shard.table];
    const bool staged = propose(shard) && plan_.stage(shard.table, next_) &&
                        (changed_[1] < 0 || plan_.stage(changed_[1], partner_));
    const double tax = kShardTax * per_table_ms_ * plan_.staged_shard_change();
    if (!staged || !is_accepted(cost_.staged_change() + tax, temperature_, random_) ||
        !guard_agrees())
      return plan_.rollback();
    if (!plan_.commit() && guard_) set_guard(plan_[changed_[0]], plan_[std::max(changed_[1], 0)]);
  }

  void set_guard(const Cutting& first, const Cutting& second) {
    guard_->stage(changed_[0], first);
    if (changed_[1] >= 0) guard_->stage(changed_[1], second);
    guard_->commit();
  }

  bool guard_agrees() {
    if (!guard_) return true;
    const std::int64_t before = guard_->cost().work();
    set_guard(next_, partner_);
    const bool within = guard_->cost().loads().cost() <= limit_ms_;
    if (!within) set_guard(plan_[changed_[0]], plan_[std::max(changed_[1], 0)]);
    cost_.count_work(guard_->cost().work() - before + space_.rank_count() / 8);
    return within;
  }

  /// Changes `next_`, and perhaps `partner_`.
  bool propose(ShardId shard) {
    const int kind = random_.below(100);
    if (next_.replicated()) return kind < 20 && lay_anew(shard.table);
    if (kind < 6) return change_kind(shard.table);
    if (kind < 14 && next_.cached()) return resize(shard.table);
    if (!space_.colocated(shard.table).empty()) return false;
    // A move that touches all of a large table's shards is tried less often, and so takes as long.
    const bool affordable = random_.below(next_.shard_count() + 8) < 8;
    if (kind < 28) return affordable && lay_anew(shard.table);
    if (kind < 38) return affordable && add_or_drop_block(shard);
    if (kind < 44 && next_.shard_count() > 1) return affordable && move_domain(shard);
    if (kind < 52 && next_.row_parts() > 1)
      return affordable && recutter_.even_out(shard.table, any_share(7), next_);
    if (kind < 72 && next_.shard_count() > 1) return shift(shard);
    return move(shard, /*swap=*/kind % 3 != 0);
  }

  /// From 1 down to 2^-halvings, with every scale as likely.
  double any_share(int halvings) {
    return std::ldexp(1 + random_.uniform(), -1 - random_.below(halvings));
  }

  template <class Values>
  auto any_of(const Values& values) {
    return values[random_.below(values.size())];
  }

  double any_cache_size(int table) {
    const std::vector<double>& sizes = space_.cache_sizes(table).load_factors;
    return sizes.empty() ? 0 : random_.below(2) == 0 ? sizes.front() : any_of(sizes);
  }

  bool change_kind(int table) {
    const Freedom& freedom = plan_.freedom(table);
    const Cutting& now = plan_[table];
    if (random_.below(2) == 0) next_.exchange = any_of(freedom.exchanges);
    if (next_.exchange == now.exchange) next_.kernel = any_of(freedom.kernels);
    if (next_.kernel != now.kernel)
      next_.cache_load_factor = next_.cached() ? any_cache_size(table) : 0;
    return next_.kernel != now.kernel || next_.exchange != now.exchange;
  }

  bool resize(int table) {
    if (!search_.options.uses(Technique::kCacheSizing)) return false;
    const std::vector<double>& sizes = space_.cache_sizes(table).load_factors;
    const double now = next_.cache_load_factor;
    const double step = 1 + any_share(9);
    next_.cache_load_factor =
        std::clamp(random_.below(2) == 0 ? now * step : now / step, sizes.front(), sizes.back());
    return next_.cache_load_factor != now;
  }

  bool lay_anew(int table) {
    const Freedom& freedom = plan_.freedom(table);
    Split split{.compute_kernel = next_.kernel,
                .row_parts = next_.row_parts(),
                .column_parts = next_.column_parts(),
                .exchange = next_.exchange};
    double cache = next_.cache_load_factor;
    const Shortlist::Entry* entry =
        random_.below(2) == 0 || next_.replicated() ? shortlist_.draw(table, random_) : nullptr;
    if (entry != nullptr) {
      split = space_.candidates(table)[entry->candidate].option.split;
      if (!next_.cached() || random_.below(2) == 0) cache = entry->cache_load_factor;
    } else if (next_.replicated()) {
      return false;
    } else {
      const int shards = next_.shard_count();
      const int count =
          std::max(1, shards + (random_.below(2) == 0 ? 1 : -1) * random_.below(2 + shards / 2));
      switch (random_.below(4)) {
        case 0: std::tie(split.row_parts, split.column_parts) = std::pair(count, 1); break;
        case 1: std::tie(split.row_parts, split.column_parts) = std::pair(1, count); break;
        case 2:
          split.column_parts = std::max(1, split.column_parts + random_.below(3) - 1);
          [[fallthrough]];
        default: split.row_parts = std::max(1, count / split.column_parts);
      }
      if (random_.below(4) == 0) split.exchange = any_of(freedom.exchanges);
      if (random_.below(4) == 0) split.compute_kernel = any_of(freedom.kernels);
      if (!next_.cached()) cache = any_cache_size(table);
    }
    // A table of few shards must not often pay for trying one of hundreds.
    if (random_.below(split.row_parts * split.column_parts + 16) >= 16 + next_.shard_count())
      return false;
    return recutter_.lay(table, split, cache, next_) &&
           (random_.below(4) == 0 || recutter_.even_out(table, 1, next_));
  }

  /// Of a few ranks the least strained, often in the same domain.
  int relaxed_rank(int table, int near) {
    const int domain = space_.spec().topology.domain_size();
    const bool stays = random_.below(2) == 0;
    int best = -1;
    for (int draws = 1 + random_.below(4); draws > 0; --draws) {
      const int rank =
          stays ? near / domain * domain + random_.below(domain) : recutter_.any_rank(table);
      if (best < 0 || cost_.energy(rank) < cost_.energy(best)) best = rank;
    }
    return best;
  }

  bool add_or_drop_block(ShardId shard) {
    const int parts = next_.row_parts();
    const int block = shard.index % parts;
    const int column = shard.index / parts;
    const bool by_column = next_.column_parts() > 1 ? parts == 1 || random_.below(4) == 0
                                                    : parts == 1 && random_.below(2) == 0;
    std::vector<std::int64_t>& sizes = by_column ? next_.widths : next_.rows;
    const int at = by_column ? column : block;
    const auto in_block = [&](int index) {
      return (by_column ? index / parts : index % parts) == at;
    };
    const std::vector<int>& ranks = plan_[shard.table].ranks;
    const bool drops = sizes.size() > 1 && random_.below(2) == 0;
    next_.ranks.clear();
    std::vector<int> added;
    for (int i = 0; i < std::ssize(ranks); ++i) {
      if (!drops || !in_block(i)) next_.ranks.push_back(ranks[i]);
      if (drops || !in_block(i)) continue;
      added.push_back(relaxed_rank(shard.table, ranks[i]));
      if (by_column && (i + 1) % parts != 0) continue;
      next_.ranks.insert(next_.ranks.end(), added.begin(), added.end());
      added.clear();
    }
    if (drops) {
      const std::int64_t size = sizes[at];
      sizes.erase(sizes.begin() + at);
      sizes[random_.below(sizes.size())] += size;
    } else {
      const std::int64_t size = any_part(
          sizes[at], by_column ? any_column_step() : plan_.freedom(shard.table).row_unit, 4);
      sizes[at] -= size;
      sizes.insert(sizes.begin() + at + 1, size);
    }
    return by_column || recutter_.even_out(shard.table, any_share(2), next_);
  }

  std::int64_t any_column_step() { return random_.below(3) == 0 ? 1 : 8; }
  std::int64_t any_part(std::int64_t size, std::int64_t unit, int halvings) {
    const std::int64_t units = size / unit;
    return unit * std::max<std::int64_t>(
                      1, std::llround(any_share(halvings) * static_cast<double>(units)));
  }

  /// Gives some of the shard's rows or columns to another block.
  bool shift(ShardId shard) {
    const int parts = next_.row_parts();
    const bool by_column = next_.column_parts() > 1 && (parts == 1 || random_.below(4) == 0);
    std::vector<std::int64_t>& sizes = by_column ? next_.widths : next_.rows;
    const int from = by_column ? shard.index / parts : shard.index % parts;
    int to = (from + 1 + random_.below(sizes.size() - 1)) % static_cast<int>(sizes.size());
    for (int draws = by_column ? 0 : random_.below(4); draws > 0; --draws) {
      const int other = random_.below(parts);
      const int first = shard.index - from;
      if (other != from &&
          cost_.energy(next_.ranks[first + other]) < cost_.energy(next_.ranks[first + to]))
        to = other;
    }
    const std::int64_t amount = by_column
                                    ? any_column_step() * (1 + random_.below(2))
                                    : any_part(sizes[from], plan_.freedom(shard.table).row_unit, 9);
    sizes[from] -= amount;
    sizes[to] += amount;
    return true;
  }

  /// Moves the table's shards in one domain to another together, so that they still add their sums.
  bool move_domain(ShardId shard) {
    const int domain = space_.spec().topology.domain_size();
    const int from = next_.ranks[shard.index] / domain;
    const int to = recutter_.any_rank(shard.table) / domain;
    const int turn = random_.below(domain);
    for (int& rank : next_.ranks) {
      if (rank / domain == from) rank = to * domain + (rank + turn) % domain;
    }
    return random_.below(2) == 0 || recutter_.even_out(shard.table, any_share(2), next_);
  }

  bool move(ShardId shard, bool swap) {
    const int from = next_.ranks[shard.index];
    const int to = next_.ranks[shard.index] = relaxed_rank(shard.table, from);
    const std::vector<ShardId>& residents = plan_.residents(to);
    if (to == from || !swap || residents.empty()) return to != from;
    // Of a few partners the most alike, since only small differences can even two ranks out.
    const auto distance = [&](ShardId other) {
      double sum = 0;
      for (std::size_t phase = 0; phase < kPhases; ++phase)
        sum += std::abs(plan_.load_of(shard).ms[phase] - plan_.load_of(other).ms[phase]);
      return sum;
    };
    ShardId other = any_of(residents);
    for (int draws = random_.below(5); draws > 0; --draws)
      other = std::ranges::min(other, any_of(residents), {}, distance);
    if (other.table == shard.table) {
      next_.ranks[other.index] = from;
      return true;
    }
    changed_[1] = other.table;
    partner_ = plan_[other.table];
    partner_.ranks[other.index] = from;
    return space_.colocated(other.table).empty();
  }

  const Search& search_;
  const SearchSpace& space_;
  const Shortlist& shortlist_;
  const AnnealingRun& run_;
  double per_table_ms_;
  CutPlan plan_;
  SmoothCost& cost_;
  Random random_;
  Recutter recutter_;
  std::optional<CutPlan> guard_;
  double limit_ms_ = 0;
  double temperature_ = 0;
  /// The tables of `next_` and of `partner_`; the second may be -1.
  std::array<int, 2> changed_{};
  Cutting next_;
  Cutting partner_;
  RatedPlan best_;
};

}  // namespace

RatedPlan reshape(const Search& search, const Shortlist& shortlist,
                  const std::vector<TablePlan>& start, const std::vector<Hint>& hints,
                  const AnnealingRun& run) {
  Reshaper reshaper(search, shortlist, search.space.model(), search.bound().ms, run);
  if (!start.empty()) reshaper.start_from(start);
  return !start.empty() || reshaper.start_from(hints) ? reshaper.run() : RatedPlan{};
}

RatedPlan reshape_under_stress(const Search& search, const Shortlist& shortlist,
                               const std::vector<TablePlan>& start, double limit_ms,
                               const AnnealingRun& run) {
  const CostModel& stressed = *search.space.model().stressed();
  Reshaper reshaper(search, shortlist, stressed, cost_of(search.space, stressed, start), run);
  reshaper.start_from(start);
  reshaper.keep_within(start, limit_ms);
  return reshaper.run();
}

double cost_of(const SearchSpace& space, const CostModel& timing,
               const std::vector<TablePlan>& tables) {
  const RankLoads loads(space, timing, tables);
  return loads.fits() ? loads.cost() : HUGE_VAL;
}

}  // namespace rowstow::internal
