// The top of a search's page: what to buy, how that grows, what else would do, and how sure it is.

#include <fmt/format.h>

#include <array>
#include <cmath>
#include <map>

#include "answer_text.hpp"
#include "chart.hpp"
#include "figures.hpp"
#include "page.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/report/internal/format.hpp"
#include "rowstow/spec/capacity.hpp"
#include "sheets.hpp"
#include "summary_text.hpp"

namespace rowstow::internal {
namespace {

/// More sizes or lines than these would not be legible.
constexpr std::size_t kMaxSizes = 8;
constexpr std::array kSeriesColours{"c0", "c5", "c2", "c4"};

std::string answer_card(const Study& study, const Answer& answer, bool titled) {
  const std::string given = capitalized(given_in_words(answer.given));
  std::string html = given.empty() ? "" : element("p", given, "given");
  if (titled) html += element("h3", capitalized(answer.headline));
  if (!answer.best) {
    const auto nearest = answer.nearest_failure;
    if (nearest) html += element("p", "Nearest: " + failure_in_words(study, answer, *nearest));
    return "<div class=\"answer\">" + html + "</div>\n";
  }
  const Scenario& best = study.scenarios[*answer.best];
  std::vector<Tile> figures;
  if (const auto usd = best.usd_per_hour()) {
    figures.push_back(
        {"Price", format_usd(*usd) + " an hour",
         best.devices_paid_for() > best.spec.topology.world_size
             ? "for its share of the host's memory"
             : format_usd(best.usd_per_billion_samples().value_or(0)) + " per billion samples"});
  }
  const Evaluation& rated = best.result.evaluation;
  figures.push_back(
      {"Throughput", format_count(best.samples_per_s()) + " samples/s",
       format_ms(rated.step_ms) +
           (rated.step_ms > rated.cost_ms ? " a step" : " a step, without a dense model")});
  if (const double lost = best.lost_key_share().value_or(0); lost > kNegligibleKeyLoss) {
    figures.push_back(
        {"Keys lost", fmt::format("{:.3g}%", 100 * lost), "of a hashed table's keys have no row"});
  }
  if (const auto& sure = answer.confidence) {
    figures.push_back(
        {"Confidence", capitalized(std::string(name_of(sure->level))), weakest_sentence(*sure)});
  }
  html += tiles(figures);
  if (const std::string proof = proof_sentence(study, answer); !proof.empty())
    html += element("p", proof, "note");
  if (answer.confidence)
    html += element("p", "Range: " + range_in_words(*answer.confidence) + ".", "note");
  return "<div class=\"answer\">" + html + "</div>\n";
}

const char* unit_of(Goal goal) {
  switch (goal) {
    case Goal::kFewestDevices: return "devices";
    case Goal::kCheapest: return "US dollars per hour";
    case Goal::kLeastHostMemory: return "GiB of host memory";
    case Goal::kLargestBatch: return "samples per device";
    case Goal::kMaxGrowth: break;
  }
  return "growth factor";
}

/// What tells apart the answers for one size of the model.
std::string series_of(const Answer& answer) {
  Variant others{{}, answer.given.settings};
  std::erase_if(others.settings, [](const std::string& setting) {
    return sizes_the_model(setting) && setting.find("pooling_factor") == std::string::npos;
  });
  return given_in_words(others);
}

Sheet with_givens(const Study& study, std::vector<Column> columns) {
  columns.insert(columns.begin(), {study.answers.size() > 1 ? "for" : "", "given"});
  return {std::move(columns)};
}

Cell given_cell(const Answer& answer) {
  return {capitalized(answer.given.name.empty() || !series_of(answer).empty()
                          ? given_in_words(answer.given)
                          : answer.given.name)};
}

}  // namespace

std::string answers_opening(const Study& study) {
  const bool single = study.answers.size() == 1;
  std::string title = goal_in_words(study.question);
  if (single) title += ": " + study.answers[0].headline;
  const std::string premises = fmt::format("{}", fmt::join(premise_sentences(study), " "));
  std::string html = verdict_block(study.any_passes(), title, element("p", premises));
  for (const Answer& answer : study.answers) html += answer_card(study, answer, !single);
  return html;
}

std::string growth_figure(const Study& study) {
  std::map<double, std::string> sizes;
  std::map<std::string, std::map<double, const Answer*>> series;
  double highest = 0;
  for (const Answer& answer : study.answers) {
    sizes[answer.model_bytes] = shortened(printable(answer.given.name), 14);
    if (!answer.value) continue;
    series[series_of(answer)][answer.model_bytes] = &answer;
    highest = std::max({highest, *answer.value,
                        answer.confidence ? answer.confidence->pessimistic.value.value_or(0) : 0,
                        answer.confidence ? answer.confidence->optimistic.value.value_or(0) : 0});
  }
  if (sizes.size() < 2 || sizes.size() > kMaxSizes || series.empty() ||
      series.size() > kSeriesColours.size())
    return {};

  Axis x{.high = static_cast<double>(sizes.size()), .title = "the tables' weights"};
  std::map<double, double> place;
  for (const auto& [bytes, name] : sizes) {
    const std::string size = format_bytes(static_cast<Bytes>(std::min(bytes, 1e18)));
    place[bytes] = 0.5 + static_cast<double>(x.ticks.size());
    x.ticks.push_back({place[bytes], name.empty() || sizes.size() > 5
                                         ? size
                                         : fmt::format("{}: {}", name, size)});
  }
  const Goal goal = study.question.find.value_or(Goal::kFewestDevices);
  Chart chart({.height = 320, .left = 76, .top = 20}, x,
              linear_axis(highest, unit_of(goal), [](double v) { return fmt::format("{:g}", v); }));
  std::vector<LegendEntry> legend;
  std::vector<std::pair<Point, std::string>> labels;
  for (const auto& [name, answers] : series) {
    const std::string colour = kSeriesColours[legend.size()];
    legend.push_back({"dot " + colour, name.empty() ? "the answer" : name});
    std::vector<Point> points;
    for (const auto& [bytes, answer] : answers) {
      const Point point = points.emplace_back(Point{place[bytes], answer->value.value_or(0)});
      if (const auto& sure = answer->confidence) {
        chart.line({{point.x, sure->optimistic.value.value_or(point.y)},
                    {point.x, sure->pessimistic.value.value_or(point.y)}},
                   "line c6");
      }
      labels.emplace_back(point, answer->headline.substr(0, answer->headline.find(" on ")));
    }
    chart.line(points, "line " + colour);
    for (const Point& point : points) chart.dot(point, 6, "dot " + colour);
  }
  for (const auto& [point, words] : labels) {
    const std::string text = shortened(printable(words), 22);
    if (series.size() > 1 || sizes.size() > 5) {
      chart.label(point, text);
      continue;
    }
    // Clear of the range's bar, and of a line that rises.
    const Point at = chart.pixel(point);
    const bool last = point.x > x.high - 1;
    chart.text({at.x + (last ? -10 : 10), at.y + (last ? -10 : 18)}, text, last ? "end" : "start",
               "halo");
  }
  if (study.question.confidence) legend.push_back({"line c6", "its range"});
  return figure("", legend, chart.svg("The answer for each size of the model"));
}

std::string runners_up_table(const Study& study) {
  Sheet sheet = with_givens(study, {{"cluster", "cluster"},
                                    {"per hour", "usd", true},
                                    {"extra cost", "extra", true},
                                    {"samples/s", "rate", true},
                                    {"per billion samples", "per_billion", true}});
  for (const Answer& answer : study.answers) {
    for (std::size_t index : answer.runners_up) {
      const Scenario& other = study.scenarios[index];
      const double extra =
          study.expense(other) / study.expense(study.scenarios[answer.best.value_or(index)]) - 1;
      sheet.rows.push_back(
          {given_cell(answer),
           {cluster_in_words(other.spec.topology)},
           usd_cell(other.usd_per_hour()),
           std::isfinite(extra) ? Cell{fmt::format("{:+.0f}%", 100 * extra), extra} : Cell{},
           {format_count(other.samples_per_s()), other.samples_per_s()},
           usd_cell(other.usd_per_billion_samples())});
    }
  }
  return sheet.rows.empty() ? "" : sortable_table(sheet, {});
}

std::string sensitivity_table(const Study& study) {
  Sheet sheet = with_givens(study, {{"", "worse"}, {"", "better"}});
  for (const Answer& answer : study.answers) {
    if (!answer.confidence) continue;
    sheet.columns[1].heading = effect_in_words(*answer.confidence, true);
    sheet.columns[2].heading = effect_in_words(*answer.confidence, false);
    std::vector<Cell>& row = sheet.rows.emplace_back(1, given_cell(answer));
    for (const auto side : {&Sensitivity::worse, &Sensitivity::better}) {
      const std::string changes = changes_in_words(*answer.confidence, side);
      row.push_back({changes.empty() ? "none found" : changes});
    }
  }
  if (sheet.rows.empty()) return {};
  return element("p",
                 "The smallest change in each assumption, taken alone, that changes the answer. "
                 "Those that are not listed change nothing.") +
         sortable_table(sheet, {}) +
         element("p",
                 "The range has all assumptions off at once: id skew by 0.05 in its Zipf exponent, "
                 "ids a sample by 10%, links by 15%, kernels by 15% or by their calibration's "
                 "error, and guessed host memory by 25%. Confidence is low if one of these alone "
                 "makes the answer fail, and medium if together they do.",
                 "note");
}

}  // namespace rowstow::internal
