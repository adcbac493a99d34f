#include "scenario.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <set>
#include <thread>

#include "problem.hpp"
#include "rowstow/cost_model/step_time.hpp"
#include "rowstow/proposers/internal/bound.hpp"
#include "rowstow/proposers/internal/parallel.hpp"
#include "rowstow/spec/capacity.hpp"

namespace rowstow {
namespace internal {
namespace {

/// With enough digits to tell it from the limit.
std::string apart_from(double limit, double value) {
  int digits = 4;
  while (digits < 12 &&
         fmt::format("{:.{}g}", value, digits) == fmt::format("{:.{}g}", limit, digits)) {
    ++digits;
  }
  return fmt::format("{:.{}g}", value, digits);
}

void judge_plan(Scenario& scenario, const Question& question) {
  const PlanResult& result = scenario.result;
  scenario.failure = result.diagnosis.reason;
  scenario.failure_proved = result.status == Status::kInfeasible;
  if (!result.plan.estimate) return;
  const double bound_ms = result.plan.estimate->lower_bound_ms;
  if (const auto limit = question.max_cost_ms; limit && result.evaluation.cost_ms > *limit) {
    scenario.failure = fmt::format("the best plan found costs {} ms, over the limit of {} ms",
                                   apart_from(*limit, result.evaluation.cost_ms), *limit);
    scenario.failure_proved = bound_ms > *limit;
    if (scenario.failure_proved) {
      scenario.failure +=
          fmt::format(", and none costs less than {} ms", apart_from(*limit, bound_ms));
      return;
    }
  }
  if (const auto least = question.min_samples_per_s; least && scenario.samples_per_s() < *least) {
    const auto millions = [&](double rate) { return apart_from(*least / 1e6, rate / 1e6); };
    const double most = 1e3 * static_cast<double>(global_batch(scenario.spec)) /
                        least_step_ms(scenario.spec, bound_ms);
    scenario.failure = fmt::format("the best plan found trains {} M samples/s, short of {:g} M",
                                   millions(scenario.samples_per_s()), *least / 1e6);
    scenario.failure_proved = most < *least;
    if (scenario.failure_proved) scenario.failure += ", and none exceeds " + millions(most) + " M";
  }
}

}  // namespace

void judge(Scenario& scenario, const Question& question) {
  judge_plan(scenario, question);
  const double lost = 100 * scenario.lost_key_share().value_or(0);
  const double limit = question.max_lost_keys.value_or(100);
  scenario.fails_by_keys = scenario.passes() && lost > limit;
  if (!scenario.fails_by_keys) return;
  const auto worst = std::ranges::max_element(
      scenario.spec.tables, {}, [](const Table& table) { return lost_key_share(table); });
  scenario.failure = fmt::format("{}% of the keys of {} lose their rows, over the limit of {}%",
                                 apart_from(limit, lost), qualified_name(*worst), limit);
  scenario.failure_proved = true;
}

void plan_scenario(Scenario& scenario, const Question& question, const PlanOptions& options) {
  scenario.result = plan(scenario.spec, options);
  judge(scenario, question);
}

double weight_bytes(const Spec& spec) {
  double bytes = 0;
  for (const Table& table : spec.tables) {
    bytes += static_cast<double>(physical_rows(table)) *
             static_cast<double>(table.embedding_dim * size_of(table.data_type));
  }
  return bytes;
}

bool is_hopeless(const Spec& spec, const Question& question) {
  const Topology& topology = spec.topology;
  double room = 0;
  for (int rank = 0; rank < topology.world_size; ++rank) {
    room += static_cast<double>(usable_hbm(spec, rank));
    if (!topology.ddr_per_host || rank % topology.local_world_size == 0)
      room += static_cast<double>(usable_ddr(topology, rank));
  }
  return weight_bytes(spec) > room ||
         question.min_samples_per_s.value_or(0) * least_step_ms(spec, 0) >
             1e3 * static_cast<double>(global_batch(spec));
}

std::optional<PlanResult> with_plan(const Scenario& scenario, const Plan& plan,
                                    const PlanOptions& options) {
  const Spec& spec = scenario.spec;
  const auto model = options.cost_model ? options.cost_model(spec) : make_cost_model(spec);
  PlanResult result{.plan = plan, .evaluation = check(spec, plan, *model)};
  if (!result.evaluation.valid()) return std::nullopt;
  const double cost_ms = result.evaluation.cost_ms;
  const auto& own = scenario.result.plan.estimate;
  const double bound_ms = own ? own->lower_bound_ms : Problem(spec, options).search.bound().ms;
  const Estimate estimate{cost_ms, std::min(cost_ms, bound_ms)};
  result.plan.estimate = estimate;
  result.status = estimate.optimal() ? Status::kOptimal : Status::kFeasible;
  return result;
}

void plan_each(std::size_t count, std::string_view items, const PlanOptions& options,
               const std::function<void(std::size_t, const PlanOptions&)>& work) {
  if (count == 0) return;
  const int total = static_cast<int>(count);
  const std::thread::id owner = std::this_thread::get_id();
  std::atomic<int> done = 0;
  std::atomic<bool> cancelled = false;
  PlanOptions each = options;
  // Each item has one thread, unless there are too few to fill the cores.
  each.search.threads = std::max(1, thread_count(options.search.threads) / total);
  each.search.progress = [&](std::string_view, double) {
    if (options.search.progress && std::this_thread::get_id() == owner && !cancelled) {
      cancelled = !options.search.progress(fmt::format("{} of {} {}", done.load(), total, items),
                                           static_cast<double>(done) / total);
    }
    return !cancelled;
  };
  parallel_for(total, options.search.threads, [&](int i) {
    if (!each.search.progress({}, 0)) throw Cancelled();
    work(i, each);
    ++done;
  });
}

}  // namespace internal

double Scenario::samples_per_s() const {
  if (!feasible()) return 0;
  return 1e3 * static_cast<double>(global_batch(spec)) / result.evaluation.step_ms;
}

std::optional<double> Scenario::lost_key_share() const {
  std::optional<double> most;
  for (const Table& table : spec.tables) {
    if (table.hashing) most = std::max(most.value_or(0), rowstow::lost_key_share(table));
  }
  return most;
}

double Scenario::devices_paid_for() const {
  const Topology& topology = spec.topology;
  const double devices = topology.world_size;
  if (!feasible() || !topology.ddr_per_host || topology.host_count() > 1) return devices;
  const PoolEstimate& pool = result.evaluation.pools.front();
  const double share = static_cast<double>(pool.used.total()) /
                       static_cast<double>(std::max<Bytes>(pool.capacity, 1));
  return std::max(devices, share * topology.host_capacity());
}

std::optional<double> Scenario::usd_per_hour() const {
  const auto price = spec.topology.price_per_device_hour;
  return price ? std::optional(*price * devices_paid_for()) : std::nullopt;
}

std::optional<double> Scenario::usd_per_billion_samples() const {
  const auto hourly = usd_per_hour();
  if (!hourly || !feasible()) return std::nullopt;
  return *hourly / 3600 / samples_per_s() * 1e9;
}

bool Study::any_passes() const { return std::ranges::any_of(scenarios, &Scenario::passes); }

double Study::expense(const Scenario& scenario) const {
  return priced ? scenario.usd_per_hour().value_or(0) : scenario.spec.topology.world_size;
}

namespace {

bool is_scenario_file(std::string_view name) {
  constexpr std::string_view kPrefix = "scenario-";
  const std::size_t end = name.find_first_not_of("0123456789", kPrefix.size());
  if (!name.starts_with(kPrefix) || end == kPrefix.size() || end == name.npos) return false;
  return name.substr(end) == ".spec.json" || name.substr(end) == ".plan.json";
}

}  // namespace

void save_scenarios(const Study& study, const std::filesystem::path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) {
    throw EnvironmentError(fmt::format("cannot make {}: {}", folder.string(), error.message()),
                           "name a folder that can be written");
  }
  std::set<std::filesystem::path> written;
  for (std::size_t i = 0; i < study.scenarios.size(); ++i) {
    const Scenario& scenario = study.scenarios[i];
    const auto file = [&](const char* kind) {
      return folder / *written.emplace(fmt::format("scenario-{}.{}.json", i + 1, kind)).first;
    };
    if (!scenario.has_spec) continue;
    save_spec(scenario.spec, file("spec"));
    if (scenario.feasible()) save_plan(scenario.result.plan, file("plan"));
  }
  // An earlier study's files would pass for this one's.
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    const std::filesystem::path name = entry.path().filename();
    if (is_scenario_file(name.native()) && !written.contains(name)) remove(entry.path(), error);
  }
}

}  // namespace rowstow
