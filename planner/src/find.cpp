// Inverse questions. Device counts are tried in turn, because cost is not monotonic in them.
// Memory, batch and growth are bisected, because more of the load or less of the memory never
// helps.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "rowstow/base/internal/text.hpp"
#include "rowstow/spec/internal/settings.hpp"
#include "scenario.hpp"

namespace rowstow::internal {
namespace {

using Settings = std::vector<std::string>;
using Index = std::optional<std::size_t>;

constexpr std::int64_t kMaxHostGib = std::int64_t{1} << 20;
constexpr std::int64_t kMaxBatch = std::int64_t{1} << 30;
/// Growth is found to a hundredth.
constexpr std::int64_t kGrowthSteps = 100;
constexpr std::int64_t kMaxGrowth = 1'000'000 * kGrowthSteps;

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

class Finder {
 public:
  Finder(const SpecMaker& maker, const Scenario& start, const PlanOptions& options, Study& study)
      : maker_(maker),
        start_(start),
        question_(study.question),
        scenarios_(study.scenarios),
        first_(scenarios_.size()),
        full_(options),
        quick_(options) {
    quick_.search.effort = 0;
  }

  Answer run(Goal goal) {
    switch (goal) {
      case Goal::kFewestDevices: fewest_devices(); break;
      case Goal::kCheapest: cheapest(); break;
      case Goal::kLeastHostMemory: least_host_memory(); break;
      case Goal::kLargestBatch: largest_batch(); break;
      case Goal::kMaxGrowth: max_growth(); break;
    }
    answer_.given = {start_.name, start_.settings};
    sort_candidates();
    return answer_;
  }

 private:
  /// A short search settles most candidates: by a plan that passes, or by proof that none can.
  /// `key` orders the candidates for the reader.
  std::size_t attempt(const Settings& settings, double key) {
    Scenario scenario{start_.name, joined(start_.settings, settings)};
    try {
      scenario.spec = maker_.make(scenario.settings);
    } catch (const InputError& error) {
      scenario.has_spec = false;
      scenario.result.status = Status::kInfeasible;
      scenario.failure = scenario.result.diagnosis.reason = error.what();
      scenario.failure_proved = true;
    }
    if (scenario.has_spec) {
      plan_scenario(scenario, question_.max_cost_ms, quick_);
      if (!scenario.passes() && !scenario.failure_proved) {
        plan_scenario(scenario, question_.max_cost_ms, full_);
      }
    }
    scenarios_.push_back(std::move(scenario));
    keys_.push_back(key);
    return scenarios_.size() - 1;
  }

  /// Gives a scenario that the reader will look at the full search.
  void polish(Index index) {
    if (!index || !scenarios_[*index].feasible()) return;
    Scenario again = scenarios_[*index];
    plan_scenario(again, question_.max_cost_ms, full_);
    if (again.feasible() && cost_of(again) <= cost_of(scenarios_[*index])) {
      scenarios_[*index] = std::move(again);
    }
  }

  static double cost_of(const Scenario& scenario) {
    return scenario.feasible() ? scenario.result.evaluation.cost_ms : HUGE_VAL;
  }

  void sort_candidates() {
    polish(answer_.best);
    polish(answer_.nearest_failure);
    std::vector<std::size_t> order(keys_.size());
    for (std::size_t i = 0; i < order.size(); ++i) order[i] = first_ + i;
    std::ranges::stable_sort(order, {}, [&](std::size_t i) { return keys_[i - first_]; });
    std::vector<Scenario> sorted;
    sorted.reserve(order.size());
    for (std::size_t i : order) sorted.push_back(std::move(scenarios_[i]));
    std::ranges::move(sorted, scenarios_.begin() + static_cast<std::ptrdiff_t>(first_));
    for (Index* index : {&answer_.best, &answer_.nearest_failure}) {
      if (*index) *index = first_ + (std::ranges::find(order, **index) - order.begin());
    }
  }

  /// Any count within one host, then whole hosts.
  std::vector<int> device_counts(const Settings& hardware) const {
    const int host = maker_.make(joined(start_.settings, hardware)).topology.host_capacity();
    std::vector<int> counts;
    for (int n = 1; n <= question_.max_devices; n += n < host ? 1 : host) counts.push_back(n);
    return counts;
  }

  /// Tries the candidates in order, until one passes.
  void take_first(const std::vector<std::pair<double, Settings>>& candidates) {
    for (const auto& [key, settings] : candidates) {
      // Of those at the same price, the fastest wins.
      if (answer_.best && key > keys_[*answer_.best - first_]) break;
      const std::size_t index = attempt(settings, key);
      if (!scenarios_[index].passes()) continue;
      if (answer_.best) {
        polish(answer_.best);
        polish(index);
      }
      if (!answer_.best ||
          scenarios_[index].samples_per_s() > scenarios_[*answer_.best].samples_per_s()) {
        answer_.best = index;
      }
    }
    for (std::size_t i = first_; i < scenarios_.size(); ++i) {
      const Index nearest = answer_.nearest_failure;
      if (scenarios_[i].passes()) continue;
      if (answer_.best || !nearest || cost_of(scenarios_[i]) <= cost_of(scenarios_[*nearest])) {
        answer_.nearest_failure = i;
      }
    }
    answer_.summary =
        answer_.best ? devices_in_words(scenarios_[*answer_.best].spec.topology)
                     : fmt::format("none of up to {}", counted(question_.max_devices, "device"));
  }

  void add_device_counts(const Settings& hardware, double price,
                         std::vector<std::pair<double, Settings>>& candidates) const {
    for (int count : device_counts(hardware)) {
      candidates.emplace_back(price * count,
                              joined(hardware, {fmt::format("topology.world_size={}", count)}));
    }
  }

  void fewest_devices() {
    std::vector<std::pair<double, Settings>> candidates;
    add_device_counts({}, 1, candidates);
    take_first(candidates);
  }

  void cheapest() {
    std::vector<std::pair<double, Settings>> candidates;
    for (const Settings& hardware : priced_hardware(maker_, start_)) {
      const Spec spec = maker_.make(joined(start_.settings, hardware));
      add_device_counts(hardware, spec.topology.price_per_device_hour.value_or(0), candidates);
    }
    std::ranges::stable_sort(candidates, {}, [](const auto& candidate) { return candidate.first; });
    take_first(candidates);
    if (!answer_.best) return;
    answer_.summary +=
        fmt::format(", ${:.2f} an hour", scenarios_[*answer_.best].usd_per_hour().value_or(0));
  }

  /// The passing value nearest to `hardest`, starting from `present`. The values from `easiest`
  /// up to it pass, and its other neighbour has been seen to fail.
  template <class SettingFor>
  std::optional<std::int64_t> bisect(std::int64_t easiest, std::int64_t present,
                                     std::int64_t hardest, SettingFor setting_for) {
    std::optional<std::int64_t> works;
    std::optional<std::int64_t> fails;
    const auto probe = [&](std::int64_t value) {
      const std::size_t index = attempt({setting_for(value)}, static_cast<double>(value));
      const bool passes = scenarios_[index].passes();
      (passes ? works : fails) = value;
      (passes ? answer_.best : answer_.nearest_failure) = index;
    };
    std::int64_t value =
        std::clamp(present, std::min(easiest, hardest), std::max(easiest, hardest));
    probe(value);
    const std::int64_t end = works ? hardest : easiest;
    while (!(works && fails) && value != end) {
      value = end > value ? std::min(end, std::max<std::int64_t>(4 * value, 1))
                          : std::max(end, value / 4);
      probe(value);
    }
    while (works && fails && std::abs(*works - *fails) > 1) probe((*works + *fails) / 2);
    return works;
  }

  /// Says so if the answer is only where the search stops.
  const char* or_more() const { return answer_.nearest_failure ? "" : ", the most that was tried"; }

  void least_host_memory() {
    const Topology& topology = start_.spec.topology;
    const char* owner = topology.ddr_per_host ? "host" : "rank";
    const Bytes present = topology.ddr_per_host.value_or(topology.ddr_per_rank.value_or(0));
    const auto gib = bisect(kMaxHostGib, present / kGiB, 0, [&](std::int64_t value) {
      return fmt::format("topology.ddr_per_{}={}GiB", owner, value);
    });
    answer_.summary =
        gib ? fmt::format("{} GiB of host memory per {}", *gib, owner) : "no amount of host memory";
  }

  void largest_batch() {
    const Spec& spec = start_.spec;
    const std::int64_t world = spec.topology.world_size;
    const auto batch = bisect(1, batch_per_rank(spec), kMaxBatch, [&](std::int64_t value) {
      return spec.training.batch_size ? fmt::format("training.batch_size={}", value)
                                      : fmt::format("training.global_batch_size={}", value * world);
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
      return fmt::format("{}=x{}", question_.grow, factor(value));
    });
    answer_.summary = steps
                          ? fmt::format("{} times {}{}", factor(*steps), question_.grow, or_more())
                          : "no size passes, even a hundredth of the present one";
  }

  const SpecMaker& maker_;
  const Scenario& start_;
  const Question& question_;
  std::vector<Scenario>& scenarios_;
  /// This answer's candidates start here, and `keys_` has one for each.
  std::size_t first_;
  std::vector<double> keys_;
  PlanOptions full_;
  PlanOptions quick_;
  Answer answer_;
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

void find_answer(const SpecMaker& maker, const Scenario& start, const PlanOptions& options,
                 Study& study) {
  const Goal goal = study.question.find.value_or(Goal::kFewestDevices);
  study.answers.push_back(Finder(maker, start, options, study).run(goal));
}

}  // namespace rowstow::internal
