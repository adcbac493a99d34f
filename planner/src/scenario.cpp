#include "scenario.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

namespace rowstow {
namespace internal {

void plan_scenario(Scenario& scenario, std::optional<double> max_cost_ms,
                   const PlanOptions& options) {
  const PlanResult& result = scenario.result = plan(scenario.spec, options);
  scenario.failure = result.diagnosis.reason;
  scenario.failure_proved = result.status == Status::kInfeasible;
  if (!result.plan.estimate || !max_cost_ms || result.evaluation.cost_ms <= *max_cost_ms) return;
  const Estimate& estimate = *result.plan.estimate;
  scenario.failure_proved = estimate.lower_bound_ms > *max_cost_ms;
  // Enough digits to tell the cost from the limit.
  const auto ms = [&](double value) {
    int digits = 4;
    while (digits < 12 &&
           fmt::format("{:.{}g}", value, digits) == fmt::format("{:.{}g}", *max_cost_ms, digits)) {
      ++digits;
    }
    return fmt::format("{:.{}g} ms", value, digits);
  };
  scenario.failure = fmt::format("the best plan found costs {}, over the limit of {} ms",
                                 ms(estimate.cost_ms), *max_cost_ms);
  if (scenario.failure_proved) {
    scenario.failure += ", and none costs less than " + ms(estimate.lower_bound_ms);
  }
}

void report_progress(const PlanOptions& options, std::string_view stage, double done) {
  if (options.search.progress && !options.search.progress(stage, done)) throw Cancelled();
}

}  // namespace internal

double Scenario::samples_per_s() const {
  if (!feasible()) return 0;
  return 1e3 * static_cast<double>(global_batch(spec)) / result.evaluation.step_ms;
}

std::optional<double> Scenario::usd_per_hour() const {
  const auto price = spec.topology.price_per_device_hour;
  return price ? std::optional(*price * spec.topology.world_size) : std::nullopt;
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
