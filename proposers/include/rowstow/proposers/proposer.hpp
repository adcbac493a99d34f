#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "rowstow/proposers/line_search.hpp"
#include "rowstow/proposers/partitioner.hpp"
#include "rowstow/proposers/relaxation.hpp"
#include "rowstow/proposers/search_space.hpp"

namespace rowstow {
namespace internal {
struct Bound;
struct Envelope;
}  // namespace internal

/// The parts of the `auto` proposer, each of which can be switched off.
enum class Technique {
  /// Start also from the options that prices on memory pick.
  kPrices,
  /// Anneal from the best start. The next four are parts of that.
  kAnnealing,
  kOptionChanges,
  /// Try every column width, not only the narrowest.
  kAllWidths,
  /// Let caches grow above their floors.
  kCacheSizing,
  /// End by penalising only the load above a target.
  kPlateau,
  /// Search small problems exhaustively.
  kExactSearch,
  /// Among plans of nearly equal cost, prefer the simpler.
  kTidying,
  /// Under `native`, anneal on with blocks of any size on any ranks.
  kReshaping,
  /// Under `native`, prefer among plans of nearly equal cost the one that does best under stress.
  kStress
};
constexpr auto names_of(Technique) {
  return name_list("prices", "annealing", "option_changes", "all_widths", "cache_sizing", "plateau",
                   "exact_search", "tidying", "reshaping", "stress");
}

/// Told what is being done and how much of the whole is done, from 0 to 1. Returning false
/// cancels. It is called only on the thread that started the work.
using ProgressCallback = std::function<bool(std::string_view stage, double done)>;

struct SearchOptions {
  /// Multiplies the work of the local search, and is rounded down to 0.01, 0.1 or a power of 2 from
  /// 1 on. More never gives a dearer plan. Work is counted, not timed, so results repeat.
  double effort = 1;
  std::uint64_t seed = 0;
  /// 0 for all cores. It changes no result.
  int threads = 0;
  Partitioner partitioner = Partitioner::kGreedy;
  /// How the scale-up searches for its budget, and in how many probes.
  LineSearch budget_search = LineSearch::kLuusJaakola;
  int probes = 16;
  std::vector<Technique> disabled;
  ProgressCallback progress;

  bool uses(Technique technique) const {
    return disabled.empty() || std::ranges::count(disabled, technique) == 0;
  }
};

/// The efforts at which `auto` has a finished plan, from 0 up to this one.
std::vector<double> effort_levels(double effort);

/// What a proposer works from.
class Search {
 public:
  Search(const SearchSpace& search_space, const SearchOptions& search_options);

  const SearchSpace& space;
  const SearchOptions& options;
  const Relaxation relaxation;

  /// About what a good plan costs; finite even if no listed option fits.
  double scale_ms() const;
  /// What holds for every valid plan, listed or not. Each is worked out on first use.
  const internal::Envelope& envelope() const;
  const internal::Bound& bound() const;

  /// May be called from any thread. Throws Cancelled once the callback has asked to stop.
  void report(std::string_view stage, double done) const;

 private:
  std::thread::id owner_ = std::this_thread::get_id();
  mutable std::atomic<bool> cancelled_ = false;
  mutable double done_ = 0;
  mutable std::once_flag envelope_once_, bound_once_;
  mutable std::shared_ptr<const internal::Envelope> envelope_;
  mutable std::shared_ptr<const internal::Bound> bound_;
};

struct Proposal {
  /// Placed and within memory; absent if none was found.
  std::optional<Assignment> assignment;
  std::vector<BudgetProbe> probes;
  /// A bound that the proposer proved for every valid plan.
  double lower_bound_ms = 0;
  /// If not empty, the plan in place of the assignment's, in the spec's order. Its shards need not
  /// be those of any option.
  std::vector<TablePlan> tables;

  bool found() const { return assignment || !tables.empty(); }
};

/// Chooses an option, a cache size and ranks for every table. Whatever it proposes is checked.
class Proposer {
 public:
  virtual ~Proposer() = default;
  virtual std::string name() const = 0;
  virtual Proposal propose(const Search& search) const = 0;
};

/// `auto`, `greedy`, `scaleup` and `exhaustive`.
std::vector<std::string> proposer_names();
/// Throws InputError for another name.
std::shared_ptr<const Proposer> make_proposer(const std::string& name);

}  // namespace rowstow
