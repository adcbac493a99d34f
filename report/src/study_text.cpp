#include <fmt/format.h>

#include "answer_text.hpp"
#include "rowstow/report/internal/text_table.hpp"
#include "sheets.hpp"
#include "summary_text.hpp"
#include "text_parts.hpp"

namespace rowstow {
namespace {

using namespace internal;

/// Of a search's candidates, those with a plan are listed if they are this close to an answer.
constexpr std::size_t kNeighbours = 4;

std::string answer_lines(const Study& study, const Answer& answer, bool color) {
  std::string question = goal_in_words(study.question);
  if (answer.given != Variant{}) {
    question += (answer.given.name.empty() ? " " : ", ") + given_in_words(answer.given);
  }
  std::string text =
      toned(printable(question) + ":", answer.best ? Tone::kGood : Tone::kBad, color) + " " +
      printable(study.question.find == Goal::kCheapest ? answer.summary : answer.headline) + "\n";
  if (answer.best) {
    text += fmt::format("  #{}: {}\n", *answer.best + 1,
                        scenario_figures(study.scenarios[*answer.best]));
  }
  if (answer.nearest_failure) {
    text += lines_of({fmt::format("  Nearest failure: #{}, {}", *answer.nearest_failure + 1,
                                  failure_in_words(study, answer, *answer.nearest_failure))});
  }
  if (const std::string proof = proof_sentence(study, answer); !proof.empty())
    text += lines_of({"  " + proof});
  if (const auto& sure = answer.confidence) {
    const std::string worse = changes_in_words(*sure, &Sensitivity::worse);
    const std::string better = changes_in_words(*sure, &Sensitivity::better);
    text +=
        fmt::format("  Confidence: {}. {}\n", name_of(sure->level),
                    worse.empty() ? weakest_sentence(*sure)
                                  : capitalized(effect_in_words(*sure, true)) + " " + worse + ".");
    if (!better.empty())
      text += "  " + capitalized(effect_in_words(*sure, false)) + " " + better + ".\n";
    text += lines_of({"  Range: " + range_in_words(*sure) + "."});
  }
  return text;
}

std::string sweep_lines(const Study& study, bool color) {
  std::string text =
      toned(sweep_verdict(study), study.any_passes() ? Tone::kGood : Tone::kBad, color) + "\n";
  if (const std::string scope = highlights_scope(study); !scope.empty()) text += lines_of({scope});
  for (const Highlight& highlight : highlights(study)) {
    text += fmt::format("{}: #{}, {}\n", highlight.label, highlight.scenario + 1, highlight.figure);
  }
  return text;
}

bool is_listed(const Study& study, std::size_t index) {
  const auto near = [&](std::optional<std::size_t> other) {
    const std::size_t reach = study.scenarios[index].feasible() ? kNeighbours : 1;
    return other && index + reach >= *other && index <= *other + reach;
  };
  return !study.question.find || std::ranges::any_of(study.answers, [&](const Answer& answer) {
    return near(answer.best) || near(answer.nearest_failure) ||
           std::ranges::count(answer.runners_up, index) > 0;
  });
}

std::string scenario_table(const Study& study) {
  const Sheet sheet = scenario_sheet(study);
  std::vector<std::size_t> columns;
  std::vector<std::string> headings;
  for (std::size_t i = 0; i < sheet.columns.size(); ++i) {
    if (!sheet.shows(i)) continue;
    columns.push_back(i);
    headings.push_back((sheet.columns[i].numeric ? ">" : "") + sheet.columns[i].heading);
  }
  TextTable table(headings);
  std::size_t hidden = 0;
  for (std::size_t index = 0; index < sheet.rows.size(); ++index) {
    if (!is_listed(study, index)) {
      ++hidden;
      continue;
    }
    std::vector<std::string> cells;
    cells.reserve(columns.size());
    for (std::size_t column : columns) cells.push_back(sheet.rows[index][column].text);
    table.add_row(cells);
  }
  return table.render() +
         (hidden == 0
              ? ""
              : fmt::format("  and {} further from the answer; --json lists all\n", hidden));
}

}  // namespace

std::string to_text(const Study& study, const TextOptions& options) {
  std::string text = study.question.find ? "" : sweep_lines(study, options.color);
  for (const Answer& answer : study.answers) text += answer_lines(study, answer, options.color);
  text += lines_of(premise_sentences(study)) + "\n" + scenario_table(study);
  for (const Scenario& scenario : study.scenarios) {
    const std::vector<Fix>& fixes = scenario.result.diagnosis.fixes;
    if (fixes.empty()) continue;
    text += fmt::format("\n#{} comes closest.{}", &scenario - study.scenarios.data() + 1,
                        fix_list(fixes, options.color));
  }
  return text + "\n" + lines_of(study_assumptions(study));
}

}  // namespace rowstow
