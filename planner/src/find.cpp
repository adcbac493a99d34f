// Inverse questions. Device counts are tried in turn, because cost is not monotonic in them.
// Memory, batch and growth are bisected, because more of the load or less of the memory never
// helps.

#include "find.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "boundary.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/spec/internal/settings.hpp"

namespace rowstow::internal {
namespace {

using Settings = std::vector<std::string>;
using Index = std::optional<std::size_t>;

constexpr std::int64_t kMaxHostGib = std::int64_t{1} << 20;
constexpr std::int64_t kMaxBatch = std::int64_t{1} << 30;
/// Growth is found to a hundredth.
constexpr std::int64_t kGrowthSteps = 100;
constexpr std::int64_t kMaxGrowth = 1'000'000 * kGrowthSteps;

/// Of the candidates that have a plan, this many near the answer get the full search.
constexpr std::size_t kFullyPlanned = 8;
/// A bisection tries this many values past a failure that is not proved.
constexpr int kLookPast = 2;
/// Another preset is a runner-up at up to this many times the answer's price.
constexpr double kRunnerUpPrice = 3;
/// A bisected answer counts as changed once it moves by this share.
constexpr double kNotableMove = 0.05;

Settings joined(Settings first, const Settings& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

std::string devices_in_words(const Topology& topology) {
  const std::string devices = topology.hardware.empty()
                                  ? counted(topology.world_size, "device")
                                  : fmt::format("{} x {}", topology.world_size, topology.hardware);
  return fmt::format("{} on {}", devices, counted(topology.host_count(), "host"));
}

/// The settings that choose each priced preset; no setting if only the spec has a price.
std::vector<Settings> priced_hardware(const SpecMaker& maker, const Scenario& start) {
  const auto is_hardware = [](const std::string& s) {
    return setting_path(s) == "topology.hardware";
  };
  if (std::ranges::any_of(start.settings, is_hardware)) return {{}};
  std::vector<Settings> choices;
  const Topology& own = start.spec.topology;
  if (own.price_per_device_hour && !maker.prices().contains(own.hardware)) choices.emplace_back();
  for (const auto& price : maker.prices()) choices.push_back({"topology.hardware=" + price.first});
  return choices;
}

/// A cluster to try. `key` is its devices, or the least that it can cost an hour.
struct Offer {
  double key = 0;
  Settings hardware;
  int devices = 0;
};

class Finder {
 public:
  Finder(const Question& question, const SpecMaker& maker, const Scenario& start,
         const PlanOptions& options, const Retrial* retrial = nullptr)
      : maker_(maker),
        start_(start),
        question_(question),
        retrial_(retrial),
        full_(options),
        quick_(options) {
    quick_.search.effort = 0;
  }

  Findings run() {
    switch (question_.find.value_or(Goal::kFewestDevices)) {
      case Goal::kFewestDevices: best_cluster({{}}); break;
      case Goal::kCheapest: best_cluster(priced_hardware(maker_, start_)); break;
      case Goal::kLeastHostMemory: least_host_memory(); break;
      case Goal::kLargestBatch: largest_batch(); break;
      case Goal::kMaxGrowth: max_growth(); break;
    }
    if (answer_.headline.empty()) answer_.headline = answer_.summary;
    answer_.given = {start_.name, start_.settings};
    answer_.model_bytes = weight_bytes(start_.spec);
    if (retrial_ != nullptr) return {answer_};
    polish_nearest();
    sort_candidates();
    return {answer_, std::move(scenarios_), std::move(holder_), std::move(rivals_), least_move_};
  }

 private:
  Scenario candidate(const Settings& settings) const {
    const Variant variant{start_.name, joined(start_.settings, settings)};
    try {
      Scenario scenario = maker_.scenario(variant);
      if (retrial_ != nullptr) retrial_->change(scenario);
      return scenario;
    } catch (const InputError& error) {
      Scenario scenario{variant.name, variant.settings};
      scenario.has_spec = false;
      scenario.result.status = Status::kInfeasible;
      scenario.failure = scenario.result.diagnosis.reason = error.what();
      scenario.failure_proved = true;
      return scenario;
    }
  }

  /// A short search settles most candidates: by a plan that passes, or by proof that none can.
  /// `key` orders the candidates for the reader. A retrial needs no reasons, except that
  /// `is_on_easy_side` asks why a batch fails.
  std::size_t attempt(const Settings& settings, double key) {
    Scenario& scenario = scenarios_.emplace_back(candidate(settings));
    keys_.push_back(key);
    if (scenario.has_spec && retrial_ != nullptr && question_.find != Goal::kLargestBatch &&
        is_hopeless(scenario.spec, question_)) {
      scenario.failure = "too little memory, or too slow a dense model";
      scenario.failure_proved = true;
    } else if (scenario.has_spec) {
      plan_scenario(scenario, question_, quick_);
      scenario.rough = full_.search.effort > 0 && (scenario.feasible() || !scenario.failure_proved);
      if (!scenario.passes() && !scenario.failure_proved) polish(scenario, full_);
    }
    return scenarios_.size() - 1;
  }

  /// Gives a candidate the plan that it would get alone, unless only the short search's passes.
  void polish(Scenario& scenario, const PlanOptions& options) const {
    if (!std::exchange(scenario.rough, false)) return;
    Scenario again = scenario;
    plan_scenario(again, question_, options);
    if (again.passes() || !scenario.passes()) scenario = std::move(again);
  }

  void polish_nearest() {
    const Index centre = answer_.best ? answer_.best : answer_.nearest_failure;
    std::vector<std::size_t> order;
    for (std::size_t i = 0; i < scenarios_.size(); ++i) {
      if (scenarios_[i].rough) order.push_back(i);
    }
    std::ranges::stable_sort(order, {}, [&](std::size_t i) {
      return std::pair(i != answer_.nearest_failure,
                       std::abs(keys_[i] - keys_[centre.value_or(0)]));
    });
    order.resize(std::min(order.size(), kFullyPlanned));
    plan_each(order.size(), "candidates", full_, [&](std::size_t i, const PlanOptions& options) {
      polish(scenarios_[order[i]], options);
    });
  }

  void sort_candidates() {
    std::vector<std::size_t> order(keys_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](std::size_t i) { return keys_[i]; });
    std::vector<Scenario> sorted;
    sorted.reserve(order.size());
    for (std::size_t i : order) sorted.push_back(std::move(scenarios_[i]));
    scenarios_ = std::move(sorted);
    renumber(answer_, [&](std::size_t i) { return std::ranges::find(order, i) - order.begin(); });
  }

  bool by_price() const { return question_.find == Goal::kCheapest; }

  /// Any count within one host, then whole hosts; the smallest or cheapest first.
  std::vector<Offer> clusters_of(const std::vector<Settings>& choices) const {
    std::vector<Offer> clusters;
    for (const Settings& hardware : choices) {
      const Topology topology = maker_.make(joined(start_.settings, hardware)).topology;
      const double unit = by_price() ? topology.price_per_device_hour.value_or(0) : 1;
      const int host = topology.host_capacity();
      for (int n = 1; n <= question_.max_devices; n += n < host ? 1 : host) {
        if (retrial_ != nullptr && (unit * n < retrial_->least || unit * n > retrial_->most))
          continue;
        clusters.push_back({unit * n, hardware, n});
      }
    }
    std::ranges::stable_sort(clusters, {}, &Offer::key);
    return clusters;
  }

  std::size_t attempt(const Offer& cluster) {
    const std::size_t index =
        attempt(joined(cluster.hardware, {fmt::format("topology.world_size={}", cluster.devices)}),
                cluster.key);
    // The price depends on the plan, through its host memory.
    if (scenarios_[index].passes() && retrial_ == nullptr) polish(scenarios_[index], full_);
    return index;
  }

  double expense_of(std::size_t index) const {
    return by_price() ? scenarios_[index].usd_per_hour().value_or(0) : keys_[index];
  }

  /// Of those at the same price, to the cent, the fastest wins.
  std::pair<double, double> rank_of(std::size_t index) const {
    return {std::round(100 * expense_of(index)), -scenarios_[index].samples_per_s()};
  }

  void best_cluster(const std::vector<Settings>& choices) {
    const std::vector<Offer> clusters = clusters_of(choices);
    const double reach = retrial_ != nullptr ? 1 : kRunnerUpPrice;
    std::map<Settings, std::size_t> best_of;
    Settings winner;
    for (const Offer& cluster : clusters) {
      if (answer_.best && cluster.key > reach * expense_of(*answer_.best)) break;
      const auto own = best_of.find(cluster.hardware);
      if (own != best_of.end() && cluster.key > expense_of(own->second)) continue;
      const std::size_t index = attempt(cluster);
      if (!scenarios_[index].passes()) continue;
      if (own == best_of.end() || rank_of(index) < rank_of(own->second))
        best_of[cluster.hardware] = index;
      if (answer_.best && rank_of(index) >= rank_of(*answer_.best)) continue;
      answer_.best = index;
      winner = cluster.hardware;
    }
    find_nearest_failure();
    if (!answer_.best) {
      answer_.summary = fmt::format("none of up to {}", counted(question_.max_devices, "device"));
      return;
    }
    const std::size_t best = *answer_.best;
    const double expense = expense_of(best);
    answer_.value = expense;
    answer_.summary = answer_.headline = devices_in_words(scenarios_[best].spec.topology);
    if (by_price()) answer_.summary += fmt::format(", ${:.2f} an hour", expense);
    if (retrial_ != nullptr) return;

    holder_ = scenarios_[best];
    find_rivals(expense);
    best_of.erase(winner);
    for (const auto& other : best_of) answer_.runners_up.push_back(other.second);
    const auto larger = std::ranges::find_if(clusters, [&](const Offer& cluster) {
      return cluster.hardware == winner && cluster.key > expense;
    });
    if (larger != clusters.end()) add_if_faster(*larger);
    std::ranges::sort(answer_.runners_up, {}, [&](std::size_t i) { return rank_of(i); });
  }

  void add_if_faster(const Offer& cluster) {
    const std::size_t index = attempt(cluster);
    if (scenarios_[index].passes() && scenarios_[index].samples_per_s() > holder_.samples_per_s()) {
      answer_.runners_up.push_back(index);
    }
  }

  /// The dearest failure below the answer: if possible one for which a plan may yet exist, or else
  /// one on the same card. Without an answer, the one nearest to the limit.
  void find_nearest_failure() {
    const auto slowness = [&](std::size_t i) {
      const Scenario& scenario = scenarios_[i];
      if (!scenario.feasible()) return HUGE_VAL;
      return std::max(scenario.result.evaluation.cost_ms / question_.max_cost_ms.value_or(HUGE_VAL),
                      question_.min_samples_per_s.value_or(0) / scenario.samples_per_s());
    };
    const auto relevance = [&](std::size_t i, std::size_t best) {
      const Scenario& scenario = scenarios_[i];
      return std::pair(scenario.result.status == Status::kNotFound,
                       scenario.spec.topology.hardware == scenarios_[best].spec.topology.hardware);
    };
    Index& nearest = answer_.nearest_failure;
    for (std::size_t i = 0; i < scenarios_.size(); ++i) {
      if (scenarios_[i].passes()) continue;
      const bool nearer = !nearest || (answer_.best ? relevance(i, *answer_.best) >=
                                                          relevance(*nearest, *answer_.best)
                                                    : slowness(i) <= slowness(*nearest));
      if (nearer && (!answer_.best || keys_[i] < expense_of(*answer_.best))) nearest = i;
    }
  }

  /// Of each preset's cheaper clusters, the largest and the fastest.
  void find_rivals(double expense) {
    std::map<std::string, std::pair<std::size_t, std::size_t>> of_preset;
    for (std::size_t i = 0; i < scenarios_.size(); ++i) {
      const Scenario& scenario = scenarios_[i];
      if (!scenario.has_spec || scenario.passes() || keys_[i] >= expense) continue;
      auto& [largest, fastest] =
          of_preset.try_emplace(scenario.spec.topology.hardware, i, i).first->second;
      largest = i;
      if (scenario.samples_per_s() >= scenarios_[fastest].samples_per_s()) fastest = i;
    }
    for (const auto& preset : of_preset) {
      for (std::size_t i : std::set{preset.second.first, preset.second.second}) {
        rivals_.push_back(scenarios_[i]);
      }
    }
  }

  /// A smaller batch is no cure for too few samples a second, nor a smaller capacity for lost keys,
  /// so those limits are applied last.
  bool is_on_easy_side(const Scenario& scenario) const {
    if (scenario.fails_by_keys)
      return question_.find != Goal::kMaxGrowth || !question_.grow.ends_with("expected_keys");
    if (question_.find != Goal::kLargestBatch) return scenario.passes();
    return scenario.feasible() &&
           scenario.result.evaluation.cost_ms <= question_.max_cost_ms.value_or(HUGE_VAL);
  }

  /// The passing value nearest to `hardest`, starting from `present`.
  template <class SettingsFor>
  std::optional<std::int64_t> bisect(std::int64_t easiest, std::int64_t present,
                                     std::int64_t hardest, SettingsFor settings_for) {
    std::map<std::int64_t, std::size_t> tried;
    const Boundary boundary = find_boundary(
        easiest, present, hardest, retrial_ == nullptr ? kLookPast : 0, [&](std::int64_t value) {
          tried[value] = attempt(settings_for(value), static_cast<double>(value));
          const Scenario& scenario = scenarios_.back();
          return is_on_easy_side(scenario) ? Verdict::kPasses
                 : scenario.failure_proved ? Verdict::kImpossible
                                           : Verdict::kMissed;
        });
    const auto index_of = [&](std::optional<std::int64_t> value) {
      return value ? Index(tried.at(*value)) : std::nullopt;
    };
    const std::optional<std::int64_t> works = boundary.passes;
    answer_.best = index_of(works);
    answer_.nearest_failure = index_of(boundary.fails);
    if (!works || !answer_.best) return std::nullopt;
    if (!scenarios_[*answer_.best].passes()) {
      answer_.nearest_failure = std::exchange(answer_.best, std::nullopt);
      return std::nullopt;
    }
    answer_.value = static_cast<double>(*works);
    answer_.nearest_impossible = index_of(boundary.impossible);
    if (retrial_ != nullptr) return works;

    polish(scenarios_[*answer_.best], full_);
    const auto moved = [&](std::int64_t towards, std::int64_t least) {
      const std::int64_t step =
          std::max<std::int64_t>(least, std::llround(kNotableMove * static_cast<double>(*works)));
      return candidate(settings_for(std::clamp(towards, *works - step, *works + step)));
    };
    least_move_ = kNotableMove;
    holder_ = moved(easiest, 0);
    // The answer's plan is a good guess for one so near.
    holder_.result = scenarios_[*answer_.best].result;
    if (boundary.fails) rivals_.push_back(moved(hardest, 1));
    return works;
  }

  /// Says so if the answer is only where the search stops.
  const char* or_more() const { return answer_.nearest_failure ? "" : ", the most that was tried"; }

  void least_host_memory() {
    const Topology& topology = start_.spec.topology;
    const char* owner = topology.ddr_per_host ? "host" : "rank";
    const Bytes present = topology.ddr_per_host.value_or(topology.ddr_per_rank.value_or(0));
    const auto gib = bisect(kMaxHostGib, present / kGiB, 0, [&](std::int64_t value) {
      return Settings{fmt::format("topology.ddr_per_{}={}GiB", owner, value)};
    });
    answer_.summary =
        gib ? fmt::format("{} GiB of host memory per {}", *gib, owner) : "no amount of host memory";
  }

  void largest_batch() {
    const Spec& spec = start_.spec;
    const std::int64_t world = spec.topology.world_size;
    const auto batch = bisect(1, batch_per_rank(spec), kMaxBatch, [&](std::int64_t value) {
      return Settings{spec.training.batch_size
                          ? fmt::format("training.batch_size={}", value)
                          : fmt::format("training.global_batch_size={}", value * world)};
    });
    answer_.summary = batch ? fmt::format("{} per rank, {} in all{}", counted(*batch, "sample"),
                                          *batch * world, or_more())
                            : "no batch size";
  }

  void max_growth() {
    const auto factor = [](std::int64_t steps) {
      return static_cast<double>(steps) / kGrowthSteps;
    };
    const auto steps = bisect(1, kGrowthSteps, kMaxGrowth, [&](std::int64_t value) {
      return growth_settings(question_, start_.spec, fmt::to_string(factor(value)));
    });
    if (steps) answer_.value = factor(*steps);
    if (steps)
      answer_.headline =
          setting_in_words(fmt::format("{}=x{}", question_.grow, factor(*steps))) + or_more();
    answer_.summary = steps
                          ? fmt::format("{} times {}{}", factor(*steps), question_.grow, or_more())
                          : "no size passes, even a hundredth of the present one";
  }

  const SpecMaker& maker_;
  const Scenario& start_;
  const Question& question_;
  const Retrial* retrial_;
  std::vector<Scenario> scenarios_;
  /// One for each scenario.
  std::vector<double> keys_;
  PlanOptions full_;
  PlanOptions quick_;
  Answer answer_;
  Scenario holder_;
  double least_move_ = 0;
  std::vector<Scenario> rivals_;
};

Settings searched_paths(Goal goal, const Question& question) {
  switch (goal) {
    case Goal::kLeastHostMemory: return {"topology.ddr_per_host", "topology.ddr_per_rank"};
    case Goal::kLargestBatch: return {"training.batch_size", "training.global_batch_size"};
    case Goal::kMaxGrowth: return {question.grow};
    default: return {"topology.world_size"};
  }
}

}  // namespace

void require_searchable(const Question& question, const SpecMaker& maker,
                        const std::vector<Scenario>& starts) {
  if (!question.find) return;
  const Goal goal = *question.find;
  const Settings searched = searched_paths(goal, question);
  for (const Scenario& start : starts) {
    for (const std::string& setting : start.settings) {
      if (std::ranges::count(searched, setting_path(setting)) == 0) continue;
      throw InputError(fmt::format("{} searches for {}, so varying it would change nothing",
                                   name_of(goal), setting_path(setting)),
                       "leave that variation out");
    }
    if (goal == Goal::kMaxGrowth) maker.make(joined(start.settings, {question.grow + "=x1"}));
    if (goal != Goal::kCheapest) continue;
    const std::vector<Settings> choices = priced_hardware(maker, start);
    if (choices.empty() || (choices[0].empty() && !start.spec.topology.price_per_device_hour)) {
      const std::string& hardware = start.spec.topology.hardware;
      throw InputError("cheapest needs a price" + (hardware.empty() ? "" : " for " + hardware),
                       "give one for each preset to compare, as in --price h100-80gb=3.50");
    }
  }
}

void renumber(Answer& answer, const std::function<std::size_t(std::size_t)>& new_index) {
  for (Index* index : {&answer.best, &answer.nearest_failure, &answer.nearest_impossible}) {
    if (*index) *index = new_index(**index);
  }
  for (std::size_t& index : answer.runners_up) index = new_index(index);
}

Findings find_answer(const Question& question, const SpecMaker& maker, const Scenario& start,
                     const PlanOptions& options) {
  return Finder(question, maker, start, options).run();
}

Outcome outcome_of(const Question& question, const Answer& answer) {
  return {answer.value, question.find == Goal::kCheapest ? answer.summary : answer.headline};
}

Outcome find_again(const Question& question, const SpecMaker& maker, const Scenario& start,
                   const PlanOptions& options, const Retrial& retrial) {
  return outcome_of(question, Finder(question, maker, start, options, &retrial).run().answer);
}

}  // namespace rowstow::internal
