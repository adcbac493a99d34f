#include <fmt/format.h>

#include <array>

#include "answer_text.hpp"
#include "figures.hpp"
#include "page.hpp"
#include "summary_text.hpp"

namespace rowstow {
namespace {

using namespace internal;

std::string sweep_opening(const Study& study) {
  std::vector<Tile> figures;
  for (const Highlight& highlight : highlights(study)) {
    const Scenario& scenario = study.scenarios[highlight.scenario];
    figures.push_back({fmt::format("{}: #{}", highlight.label, highlight.scenario + 1),
                       highlight.figure,
                       fmt::format("{}, {} per step", cluster_in_words(scenario.spec.topology),
                                   format_ms(scenario.result.evaluation.step_ms))});
  }
  const std::string varied =
      study.question.vary.empty()
          ? ""
          : element("p", fmt::format("Varied: {}", fmt::join(study.question.vary, "; ")), "note");
  const std::string scope = highlights_scope(study);
  return verdict_block(
             study.any_passes(), sweep_verdict(study),
             element("p", fmt::format("{}", fmt::join(premise_sentences(study), " "))) + varied) +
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

/// A search's failures are many, and are folded away.
std::string scenario_tables(const Study& study, std::optional<std::size_t> shown) {
  Sheet all = scenario_sheet(study);
  for (Column& column : all.columns) {
    if (column.heading == "num_embeddings") column.heading = "table size";
    if (column.heading == "world_size") column.heading = "devices";
    if (study.question.find && column.key == "usd_per_billion_samples") column.heading.clear();
  }
  std::array<Sheet, 2> sheets{Sheet{all.columns}, Sheet{all.columns}};
  std::array<TableStyle, 2> styles;
  styles.fill({.bar_key = "samples_per_s", .span_key = "cost_ms"});
  for (std::size_t i = 0; i < all.rows.size(); ++i) {
    const bool passes = study.scenarios[i].passes();
    const bool best =
        i == shown || std::ranges::count(study.answers, std::optional(i), &Answer::best) > 0;
    const std::size_t part = study.question.find && !passes ? 1 : 0;
    sheets[part].rows.push_back(all.rows[i]);
    styles[part].row_classes.emplace_back(best ? "best" : passes ? "" : "fails");
  }
  std::string html = sheets[0].rows.empty() ? "" : sortable_table(sheets[0], styles[0]);
  if (sheets[1].rows.empty()) return html;
  return fmt::format("{}<details>{}{}</details>\n", html,
                     element("summary", counted(sheets[1].rows.size(), "failed candidate")),
                     sortable_table(sheets[1], styles[1]));
}

}  // namespace

std::string to_html(const Study& study, const PageOptions& options) {
  std::string html = study.question.find ? answers_opening(study) : sweep_opening(study);
  if (!study.warnings.empty()) html += section("Warnings", bullet_list(study.warnings));
  html += section("As the model grows", growth_figure(study)) +
          section("Runners-up", runners_up_table(study)) +
          section("How sure", sensitivity_table(study));
  html += closest_failure(study) + section("Cost against speed", pareto_figure(study));

  const std::optional<std::size_t> shown = featured(study);
  html += section(study.question.find ? "Candidates" : "Scenarios", scenario_tables(study, shown));

  std::vector<std::string> assumptions = study_assumptions(study);
  if (shown) {
    const Scenario& scenario = study.scenarios[*shown];
    PlanOptions planning = options.planning;
    planning.search.effort = study.effort;
    const Explanation explanation = explain(scenario.spec, scenario.result.plan, {}, planning);
    html += section(fmt::format("The plan of scenario #{}", *shown + 1),
                    element("p", "The charts below are for " +
                                     cluster_in_words(scenario.spec.topology) + ". " +
                                     bottleneck_sentence(explanation)) +
                        bullet_list(spec_assumptions(scenario.spec))) +
            plan_sections(scenario.spec, scenario.result.plan, explanation);
  }
  return page("what-if", html, assumptions, options);
}

}  // namespace rowstow
