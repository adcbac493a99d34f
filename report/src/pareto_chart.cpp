#include <fmt/format.h>

#include <map>
#include <set>

#include "chart.hpp"
#include "figures.hpp"
#include "page.hpp"
#include "rowstow/spec/internal/settings.hpp"
#include "summary_text.hpp"

namespace rowstow::internal {
namespace {

constexpr std::array kColours{"c0", "c5", "c2", "c4", "c3", "c1"};
/// Up to this many points all get a label; beyond it, those on the front.
constexpr std::size_t kMaxLabelled = 24;

Axis axis_for(const std::vector<double>& values, const std::string& title, const TickLabel& label) {
  const auto [low, high] = std::ranges::minmax(values);
  if (low > 0 && high > 20 * low) return log_axis(low / 1.4, high * 1.4, title, label);
  return linear_axis(1.08 * high, title, label);
}

/// The scenario's number and, on the front, what neither its place nor its colour tells.
std::string point_label(const Study& study, const Scenario& scenario) {
  std::string label = fmt::format("#{}", &scenario - study.scenarios.data() + 1);
  if (!scenario.pareto) return label;
  if (!scenario.name.empty() && !study.question.find)
    return label + ": " + shortened(printable(scenario.name), 20);
  std::vector<std::string> values;
  for (const std::string& setting : scenario.settings) {
    const bool is_count = setting_path(setting) == "topology.world_size";
    if (is_count && study.priced) values.insert(values.begin(), setting_value(setting) + " x");
    if (!is_count && !sizes_the_model(setting)) values.push_back(setting_value(setting));
  }
  if (values.size() == 1 && values[0].ends_with(" x"))
    values[0].replace(values[0].size() - 1, 1, "devices");
  if (!values.empty()) label += fmt::format(": {}", fmt::join(values, " "));
  return shortened(printable(label), 26);
}

}  // namespace

std::string pareto_figure(const Study& study) {
  std::vector<const Scenario*> planned;
  std::vector<double> expenses;
  std::vector<double> speeds;
  std::map<int, std::vector<const Scenario*>> by_model;
  for (const Scenario& scenario : study.scenarios) {
    // A search's failures would bury the clusters that one can choose from.
    if (!scenario.feasible() || scenario.rough || (study.question.find && !scenario.passes()))
      continue;
    planned.push_back(&scenario);
    expenses.push_back(study.expense(scenario));
    speeds.push_back(scenario.samples_per_s());
    by_model[scenario.model].push_back(&scenario);
  }
  // The candidates of the other goals all have one cluster, and are in the table in order.
  const auto goal = study.question.find;
  // Several answers are easier to compare in the table of runners-up.
  if (study.answers.size() > 1) return {};
  if (planned.size() < 2 || (goal && goal != Goal::kFewestDevices && goal != Goal::kCheapest))
    return {};

  Axis x = axis_for(expenses, study.priced ? "US dollars per hour" : "devices",
                    [](double value) { return fmt::format("{:g}", value); });
  if (const std::set<double> counts(expenses.begin(), expenses.end()); !study.priced) {
    x.ticks.clear();
    for (double count : counts) {
      if (!x.ticks.empty() && x.share(count) - x.share(x.ticks.back().at) < 0.03) continue;
      x.ticks.push_back({count, fmt::format("{:g}", count)});
    }
  }
  Chart chart({.height = 340, .left = 76, .right = 24, .top = 20}, x,
              axis_for(speeds, "samples per second", format_count));
  const auto place = [&](const Scenario* s) {
    return Point{study.expense(*s), s->samples_per_s()};
  };
  const bool coloured = by_model.size() > 1 && by_model.size() <= kColours.size();
  std::vector<LegendEntry> legend;
  for (const auto& [model, scenarios] : by_model) {
    const std::string colour = kColours[coloured ? legend.size() : 0];
    if (coloured) legend.push_back({"solid " + colour, model_in_words(*scenarios.front())});
    std::vector<Point> front;
    for (const Scenario* scenario : scenarios) {
      if (scenario->pareto) front.push_back(place(scenario));
    }
    std::ranges::sort(front, {}, &Point::x);
    chart.line(front, "line " + colour);
    for (const Scenario* scenario : scenarios) {
      const std::string tooltip = fmt::format("#{} {}: {}", scenario - study.scenarios.data() + 1,
                                              variant_in_words(scenario->name, scenario->settings),
                                              scenario_figures(*scenario));
      chart.dot(place(scenario), scenario->pareto ? 6 : 4,
                (scenario->pareto ? "dot " : "ring ") + colour, tooltip);
    }
  }
  for (bool on_front : {true, false}) {
    for (const Scenario* scenario : planned) {
      if (scenario->pareto != on_front || (!on_front && planned.size() > kMaxLabelled)) continue;
      chart.label(place(scenario), point_label(study, *scenario));
    }
  }
  const std::string plain = coloured ? " ink" : " c0";
  legend.push_back({"dot" + plain, "on the Pareto front"});
  if (!std::ranges::all_of(planned, &Scenario::pareto)) {
    legend.push_back({"ring" + plain, !std::ranges::all_of(planned, &Scenario::passes)
                                          ? "beaten, or too slow"
                                          : "beaten by another"});
  }
  std::string caption = fmt::format(
      "Up and to the left is better: for a scenario on the front, no other is faster {}.",
      study.priced ? "at the same price or less" : "on as few devices");
  if (by_model.size() > 1) caption += " Each size of the model has its own front.";
  if (planned.size() < study.scenarios.size())
    caption += goal ? " Failed candidates are left out."
                    : " Scenarios without a plan are only in the table.";
  return figure("", legend, chart.svg("Speed against cost, with the Pareto front"), caption);
}

}  // namespace rowstow::internal
