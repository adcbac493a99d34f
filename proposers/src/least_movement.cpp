// Anneals on "how far from acceptable + price x bytes moved". The price falls while the plan is
// unacceptable and rises while it is acceptable, so cheap repairs are made first and the search
// stays near the boundary.

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "random.hpp"
#include "rank_loads.hpp"
#include "rowstow/proposers/internal/parallel.hpp"
#include "rowstow/proposers/internal/revision.hpp"

namespace rowstow::internal {
namespace {

constexpr int kEpochs = 400;

struct Outcome {
  Assignment assignment;
  double moved = std::numeric_limits<double>::infinity();
  double cost_ms = 0;

  /// Less than a byte is rounding.
  bool loses_to(double other_moved, double other_ms) const {
    return other_moved < moved - 0.5 || (other_moved < moved + 0.5 && other_ms < cost_ms);
  }
};

class Mover {
 public:
  Mover(const Search& search, const MovementProblem& problem, std::uint64_t seed)
      : search_(search), space_(search.space), problem_(problem), random_(seed), loads_(space_) {}

  Outcome run(const Assignment& start, double share_of_work) {
    restart(start);
    keep_if_best();
    const double size = space_.table_count() + space_.rank_count();
    const double work_per_epoch =
        share_of_work * std::max(search_.options.effort, 0.1) * 1000 * std::sqrt(size);
    const double unit_price = space_.rank_count() / (space_.capacity().hbm + space_.capacity().ddr);
    price_ = 100 * unit_price;
    for (int epoch = 0; epoch < kEpochs; ++epoch) {
      search_.report("moving less", static_cast<double>(epoch) / kEpochs);
      temperature_ = 2e-3 * std::pow(0.02, static_cast<double>(epoch) / kEpochs);
      bool accepted = false;
      for (work_ = 0; static_cast<double>(work_) < work_per_epoch; ++work_) {
        step();
        accepted = accepted || excess_ == 0;
      }
      price_ = std::clamp(price_ * (accepted ? 1.25 : 0.85), 1e-4 * unit_price, 1e6 * unit_price);
    }
    if (best_.assignment.empty()) return best_;
    restart(best_.assignment);
    return_home();
    descend(std::llround(work_per_epoch * kEpochs / 5));
    return_home();
    return {choices_, total_moved_, loads_.cost()};
  }

 private:
  struct Edit {
    int table = 0;
    Choice choice;
    std::vector<Load> loads;
    double moved = 0;
  };

  void restart(const Assignment& assignment) {
    choices_ = assignment;
    loads_ = RankLoads(space_, choices_);
    unit_loads_.resize(choices_.size());
    moved_.resize(choices_.size());
    total_moved_ = 0;
    for (int table = 0; table < space_.table_count(); ++table) {
      const Choice& choice = choices_[table];
      space_.unit_loads(table, space_.candidate(table, choice), choice.cache_load_factor,
                        unit_loads_[table]);
      total_moved_ += moved_[table] = problem_.moved(table, choice);
    }
    excess_ = excess();
  }

  /// Memory and time beyond the limits, in ranks' worth; 0 exactly if the plan is acceptable.
  double excess() {
    const PhaseTimes slowest = loads_.slowest();
    const double limit = problem_.limit_ms;
    const double shrink = std::min(1.0, limit / exposed_ms(slowest));
    PhaseTimes targets{};
    for (std::size_t phase = 0; phase < kPhases; ++phase) targets[phase] = slowest[phase] * shrink;
    targets[kOverlappedPhase] = limit + space_.model().rating().cover_ms;
    cost_ms_ = space_.model().rating()(slowest);
    double late_ms = 0;
    double over = 0;
    const auto overflow = [](Bytes free, Bytes capacity) {
      return free >= 0 ? 0 : static_cast<double>(-free) / static_cast<double>(capacity + kMiB);
    };
    for (int rank = 0; rank < space_.rank_count(); ++rank) {
      for (std::size_t phase = 0; phase < kPhases; ++phase) {
        late_ms += std::max(0.0, loads_[rank].ms[phase] - targets[phase]);
      }
      const RankLimits& limits = space_.rank(rank);
      over += overflow(loads_.free_hbm(rank), limits.hbm) +
              overflow(loads_.free_ddr(rank), space_.pools()[limits.pool]);
    }
    work_ += space_.rank_count() / 4;
    return over + late_ms / limit;
  }

  /// Exchanges the edit with the table's present state, so that a second call undoes the first.
  void exchange(Edit& edit) {
    const int table = edit.table;
    const Candidate& from = space_.candidate(table, choices_[table]);
    const Candidate& to = space_.candidate(table, edit.choice);
    for (int rank : choices_[table].ranks)
      loads_.remove_unit(from.option, unit_loads_[table], rank);
    for (int rank : edit.choice.ranks) loads_.add_unit(to.option, edit.loads, rank);
    if (&from != &to) {
      loads_.remove_everywhere(from.every_rank);
      loads_.add_everywhere(to.every_rank);
    }
    total_moved_ += edit.moved - moved_[table];
    std::swap(choices_[table], edit.choice);
    std::swap(unit_loads_[table], edit.loads);
    std::swap(moved_[table], edit.moved);
    work_ += to.option.shard_count() / 2;
  }

  /// Adds the choice to the staged edits, and takes the tables colocated with it along.
  bool stage(int table, const Choice& choice) {
    const auto add = [&](int index, const Choice& own) {
      if (!is_allowed(space_, index, own)) return false;
      if (std::ranges::count(edits_, index, &Edit::table) > 0) return false;
      Edit& edit = edits_.emplace_back(Edit{index, own, {}, problem_.moved(index, own)});
      const Choice& present = choices_[index];
      if (own.candidate == present.candidate &&
          own.cache_load_factor == present.cache_load_factor) {
        edit.loads = unit_loads_[index];
      } else {
        space_.unit_loads(index, space_.candidate(index, own), own.cache_load_factor, edit.loads);
      }
      return true;
    };
    if (space_.colocated(table).empty()) return add(table, choice);
    return std::ranges::all_of(space_.colocated(table), [&](int member) {
      Choice own = member == table ? choice : choices_[member];
      std::ranges::fill(own.ranks, choice.ranks.front());
      return add(member, own);
    });
  }

  /// Applies the staged edits, and keeps them if `accept(excess)` then holds.
  template <class Accept>
  bool settle(Accept accept) {
    const double cost_before = cost_ms_;
    for (Edit& edit : edits_) exchange(edit);
    const double after = excess();
    if (accept(after)) {
      excess_ = after;
      return true;
    }
    for (Edit& edit : edits_) exchange(edit);
    cost_ms_ = cost_before;
    return false;
  }

  double energy(double excess) const {
    constexpr double kCostWeight = 0.05;  // of two plans that move the same, prefer the faster
    return excess + price_ * total_moved_ + kCostWeight * cost_ms_ / problem_.limit_ms;
  }

  void step() {
    edits_.clear();
    if (!propose()) return;
    const double allowed = energy(excess_) - temperature_ * std::log(1 - random_.uniform());
    // Most changes move more than any gain could pay for, and need not be tried.
    double more_moved = 0;
    for (const Edit& edit : edits_) more_moved += edit.moved - moved_[edit.table];
    if (price_ * (total_moved_ + more_moved) > allowed) return;
    if (settle([&](double after) { return energy(after) <= allowed; })) keep_if_best();
  }

  void keep_if_best() {
    if (excess_ == 0 && best_.loses_to(total_moved_, cost_ms_)) {
      best_ = {choices_, total_moved_, cost_ms_};
    }
  }

  int draw(std::size_t count) { return static_cast<int>(random_.below(count)); }

  int site_near(const ShardingOption& option, int rank) const {
    return std::min(rank / option.stride, space_.site_count(option) - 1) * option.stride;
  }

  bool propose() {
    const int table = draw(choices_.size());
    const auto& home = problem_.homes[table];
    Choice choice = choices_[table];
    const Candidate& present = space_.candidate(table, choice);
    const int unit = draw(choice.ranks.size());
    switch (draw(10)) {
      case 0: return home && *home != choice && stage(table, *home);
      case 1: return problem_.fresh[table] != choice && stage(table, problem_.fresh[table]);
      case 2:
      case 3:
        if (present.footprints.size() == 1) return false;
        choice.cache_load_factor =
            std::clamp(choice.cache_load_factor * std::exp(2 * random_.uniform() - 1),
                       present.smallest_cache(), present.largest_cache());
        return stage(table, choice);
      case 4:
      case 5:
      case 6: return change_option(table);
      case 7: {
        const int other = draw(choices_.size());
        Choice swapped = choices_[other];
        std::swap(choice.ranks[unit], swapped.ranks[draw(swapped.ranks.size())]);
        return stage(table, choice) && stage(other, swapped);
      }
      default:
        if (space_.site_count(present.option) == 1) return false;
        choice.ranks[unit] = site_near(present.option, draw(space_.rank_count()));
        return stage(table, choice);
    }
  }

  /// Another split or kernel, mostly on the ranks that hold those columns now.
  bool change_option(int table) {
    const Choice& present = choices_[table];
    const std::vector<Candidate>& candidates = space_.candidates(table);
    // Candidates are sorted by shard count, so those nearby are the likeliest to move little.
    const int index = draw(2) == 0 ? draw(candidates.size()) : present.candidate + draw(7) - 3;
    if (index < 0 || index >= std::ssize(candidates) || !candidates[index].fits()) return false;
    const Candidate& next = candidates[index];
    Choice choice{index, next.footprints[draw(next.footprints.size())].cache_load_factor};
    const std::size_t units = next.option.units();
    const int strays = units == present.ranks.size() ? 0 : draw(3);
    for (std::size_t unit = 0; unit < units; ++unit) {
      const int beside = present.ranks[unit * present.ranks.size() / units];
      const int rank = draw(3) < strays ? draw(space_.rank_count()) : beside;
      choice.ranks.push_back(site_near(next.option, rank));
    }
    return stage(table, choice);
  }

  /// Takes only changes that stay acceptable and move less, or as much at a lower cost.
  void descend(std::int64_t work) {
    for (work_ = 0; work_ < work; ++work_) {
      edits_.clear();
      const Outcome before{{}, total_moved_, cost_ms_};
      if (!propose()) continue;
      settle([&](double after) { return after == 0 && before.loses_to(total_moved_, cost_ms_); });
    }
  }

  /// Undoes every change that the limits do not need.
  void return_home() {
    for (bool changed = true; changed;) {
      changed = false;
      for (int table = 0; table < space_.table_count(); ++table) {
        const auto& home = problem_.homes[table];
        edits_.clear();
        if (!home || *home == choices_[table] || !stage(table, *home)) continue;
        const double before = total_moved_;
        const bool returned =
            settle([&](double after) { return after == 0 && total_moved_ < before + 0.5; });
        changed = changed || (returned && total_moved_ < before - 0.5);
      }
    }
  }

  const Search& search_;
  const SearchSpace& space_;
  const MovementProblem& problem_;
  Random random_;
  Assignment choices_;
  RankLoads loads_;
  std::vector<std::vector<Load>> unit_loads_;
  std::vector<double> moved_;
  std::vector<Edit> edits_;
  double total_moved_ = 0;
  double excess_ = 0;
  double cost_ms_ = 0;
  /// Of a byte moved, in units of excess.
  double price_ = 0;
  double temperature_ = 0;
  std::int64_t work_ = 0;
  Outcome best_;
};

/// Every table at home, if it and the tables colocated with it have one; the rest as if fresh.
Assignment at_home(const SearchSpace& space, const MovementProblem& problem) {
  Assignment assignment = problem.fresh;
  for (int table = 0; table < space.table_count(); ++table) {
    const auto& home = problem.homes[table];
    if (!home) continue;
    const bool together = std::ranges::all_of(space.colocated(table), [&](int member) {
      const auto& other = problem.homes[member];
      return other && std::ranges::count(other->ranks, home->ranks[0]) == std::ssize(other->ranks);
    });
    if (together) assignment[table] = *home;
  }
  return assignment;
}

}  // namespace

Assignment least_movement(const Search& search, const MovementProblem& problem) {
  const Assignment home = at_home(search.space, problem);
  const std::array starts{&home, &home, &problem.fresh};
  std::array<Outcome, starts.size()> outcomes;
  parallel_for(static_cast<int>(starts.size()), search.options.threads, [&](int i) {
    outcomes[i] = Mover(search, problem, search.options.seed * starts.size() + i)
                      .run(*starts[i], starts[i] == &home ? 1 : 0.25);
  });
  Outcome best{problem.fresh};
  for (const Outcome& outcome : outcomes) {
    if (!outcome.assignment.empty() && best.loses_to(outcome.moved, outcome.cost_ms))
      best = outcome;
  }
  return best.assignment;
}

}  // namespace rowstow::internal
