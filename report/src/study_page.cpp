#include <fmt/format.h>

#include "figures.hpp"
#include "page.hpp"
#include "summary_text.hpp"

namespace rowstow {
namespace {

using namespace internal;

std::string answers_verdict(const Study& study) {
  const bool single = study.answers.size() == 1;
  std::string html;
  for (const Answer& answer : study.answers) {
    std::string lead;
    if (answer.given != Variant{})
      lead = "With " + variant_in_words(answer.given.name, answer.given.settings);
    if (!single) lead += (lead.empty() ? "" : ": ") + answer.summary;
    html += "<p>" + (lead.empty() ? "" : element("strong", lead + ".") + " ");
    if (answer.best) {
      html += escaped(fmt::format("Scenario #{}: {}.", *answer.best + 1,
                                  scenario_figures(study.scenarios[*answer.best])));
    }
    html += "</p>\n";
    if (!answer.nearest_failure) continue;
    html += element(
        "p", "Nearest failure: " + nearest_failure_sentence(study, answer, *answer.nearest_failure),
        "note");
  }
  const std::string goal = goal_in_words(study.question);
  return verdict_block(study.any_passes(), single ? goal + ": " + study.answers[0].summary : goal,
                       html);
}

std::string sweep_opening(const Study& study) {
  std::vector<Tile> figures;
  for (const Highlight& highlight : highlights(study)) {
    const Scenario& scenario = study.scenarios[highlight.scenario];
    figures.push_back({fmt::format("{}: #{}", highlight.label, highlight.scenario + 1),
                       highlight.figure,
                       fmt::format("{}, {} per step", cluster_in_words(scenario.spec.topology),
                                   format_ms(scenario.result.evaluation.cost_ms))});
  }
  const std::string varied =
      study.question.vary.empty()
          ? ""
          : element("p", fmt::format("Varied: {}", fmt::join(study.question.vary, "; ")), "note");
  const std::string scope = highlights_scope(study);
  return verdict_block(study.any_passes(), sweep_verdict(study), varied) +
         (scope.empty() ? "" : element("p", scope)) + tiles(figures);
}

/// The scenario whose plan is shown.
std::optional<std::size_t> featured(const Study& study) {
  for (const Answer& answer : study.answers) {
    if (answer.best) return answer.best;
  }
  const std::vector<Highlight> best = highlights(study);
  return best.empty() ? std::nullopt : std::optional(best.front().scenario);
}

std::string closest_failure(const Study& study) {
  for (const Scenario& scenario : study.scenarios) {
    const Diagnosis& diagnosis = scenario.result.diagnosis;
    if (diagnosis.fixes.empty()) continue;
    return section(
        fmt::format("Scenario #{} comes closest", &scenario - study.scenarios.data() + 1),
        element("p", variant_in_words(scenario.name, scenario.settings) + ": " + scenario.failure +
                         ".") +
            shortage_figure(diagnosis) + element("h3", "What would help") +
            fixes_html(diagnosis.fixes));
  }
  return {};
}

}  // namespace

std::string to_html(const Study& study, const PageOptions& options) {
  std::string html = study.question.find ? answers_verdict(study) : sweep_opening(study);
  if (!study.warnings.empty()) html += section("Warnings", bullet_list(study.warnings));
  html += closest_failure(study) + section("Cost against speed", pareto_figure(study));

  const std::optional<std::size_t> shown = featured(study);
  TableStyle style{.bar_key = "samples_per_s", .span_key = "cost_ms"};
  for (std::size_t i = 0; i < study.scenarios.size(); ++i) {
    const bool best =
        i == shown || std::ranges::count(study.answers, std::optional(i), &Answer::best) > 0;
    style.row_classes.emplace_back(best ? "best" : study.scenarios[i].passes() ? "" : "fails");
  }
  html += section(study.question.find ? "Candidates" : "Scenarios",
                  sortable_table(scenario_sheet(study), style));

  std::vector<std::string> assumptions = study_assumptions(study);
  if (shown) {
    const Scenario& scenario = study.scenarios[*shown];
    PlanOptions planning = options.planning;
    planning.search.effort = study.effort;
    const Explanation explanation = explain(scenario.spec, scenario.result.plan, {}, planning);
    html += section(fmt::format("The plan of scenario #{}", *shown + 1),
                    element("p", "The charts below are for " +
                                     variant_in_words(scenario.name, scenario.settings) + ". " +
                                     bottleneck_sentence(explanation)) +
                        bullet_list(spec_assumptions(scenario.spec))) +
            plan_sections(scenario.spec, scenario.result.plan, explanation);
  }
  return page("what-if", html, assumptions, options);
}

}  // namespace rowstow
