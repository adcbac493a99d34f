#include "answers.hpp"

#include "rowstow/report/data.hpp"
#include "rowstow/report/html.hpp"
#include "rowstow/report/text.hpp"

namespace rowstow::python {
namespace {

using namespace nb::literals;

/// An answer in both forms, for those from which nothing else is drawn later.
struct Rendered {
  std::string json;
  std::string text;
};

TextOptions text_options(const SourcedSpec& spec) { return {.defaults_used = spec.defaults_used}; }

PageOptions page_options(const SourcedSpec& spec, const PlanOptions& planning) {
  return {.subject = spec.source.path.filename().string(),
          .defaults_used = spec.defaults_used,
          .planning = planning};
}

using Planned = std::pair<std::optional<Plan>, Rendered>;

template <class Result>
Planned planned(const SourcedSpec& spec, const Result& whole, const PlanResult& result) {
  return {result.found() ? std::optional(result.plan) : std::nullopt,
          {to_json(whole), to_text(spec.spec, whole, text_options(spec))}};
}

Planned plan_spec(const SourcedSpec& spec, const Search& search) {
  return interruptibly(search, [&](const PlanOptions& options) {
    const PlanResult result = plan(spec.spec, options);
    return planned(spec, result, result);
  });
}

Planned replan_spec(const SourcedSpec& spec, const Plan& old_plan, std::optional<double> tolerance,
                    const Search& search) {
  return interruptibly(search, [&](const PlanOptions& options) {
    const ReplanResult whole =
        replan(spec.spec, old_plan, tolerance.value_or(kDefaultTolerance), options);
    return planned(spec, whole, whole.result);
  });
}

Rendered check_plan(const SourcedSpec& spec, const Plan& plan) {
  const Evaluation evaluation = check(spec.spec, plan);
  return {to_json(evaluation), to_text(spec.spec, plan, evaluation, text_options(spec))};
}

Rendered explain_plan(const SourcedSpec& spec, const Plan& plan, const std::string& table) {
  return interruptibly({}, [&](const PlanOptions& options) {
    const Explanation explanation = explain(spec.spec, plan, table, options);
    return Rendered{to_json(explanation), to_text(spec.spec, explanation, text_options(spec))};
  });
}

Rendered diff_plans(const SourcedSpec& old_spec, const Plan& old_plan, const SourcedSpec& spec,
                    const Plan& plan) {
  const PlanDiff changes = diff(old_spec.spec, old_plan, spec.spec, plan);
  return {to_json(changes), to_text(changes, text_options(spec))};
}

std::string plan_page(const SourcedSpec& spec, const Plan& plan) {
  return interruptibly({}, [&](const PlanOptions& options) {
    return to_html(spec.spec, plan, page_options(spec, options));
  });
}

void bind_question(nb::module_& module) {
  nb::class_<Question>(module, "Question")
      .def(nb::init<>())
      .def_rw("vary", &Question::vary)
      .def_rw("max_cost_ms", &Question::max_cost_ms)
      .def_rw("min_samples_per_s", &Question::min_samples_per_s)
      .def_rw("max_lost_keys", &Question::max_lost_keys)
      .def_rw("yearly_growth", &Question::yearly_growth)
      .def_rw("years", &Question::years)
      .def_rw("confidence", &Question::confidence)
      .def_rw("prices", &Question::prices)
      .def_rw("grow", &Question::grow)
      .def_rw("max_devices", &Question::max_devices)
      .def_rw("effort", &Question::effort)
      .def(
          "find",
          [](Question& self, const std::string& goal) { self.find = named<Goal>("find", goal); },
          "goal"_a)
      .def(
          "parse_scenarios",
          [](Question& self, const std::string& text) { self.variants = parse_variants(text); },
          "text"_a)
      .def(
          "load_scenarios",
          [](Question& self, const std::filesystem::path& path) {
            self.variants = load_variants(path);
          },
          "path"_a);
}

void bind_study(nb::module_& module) {
  nb::class_<Study>(module, "Study")
      .def(
          "__init__",
          [](Study* self, const SourcedSpec& spec, const Question& question, const Search& search) {
            new (self) Study(interruptibly(search, [&](const PlanOptions& options) {
              return whatif(spec.source, question, options);
            }));
          },
          "spec"_a, "question"_a, "search"_a)
      .def(
          "render",
          [](const Study& self) {
            return Rendered{to_json(self), to_text(self)};
          },
          WithoutGil())
      .def(
          "to_csv", [](const Study& self) { return to_csv(self); }, WithoutGil())
      .def(
          "to_html",
          [](const Study& self, const SourcedSpec& spec) {
            return interruptibly({}, [&](const PlanOptions& options) {
              return to_html(self, page_options(spec, options));
            });
          },
          "spec"_a)
      .def("save", &save_scenarios, "folder"_a, WithoutGil())
      .def(
          "spec",
          [](const Study& self, std::size_t index) -> std::optional<SourcedSpec> {
            const Scenario& scenario = self.scenarios.at(index);
            if (!scenario.has_spec) return std::nullopt;
            return SourcedSpec{source_of(scenario.spec), scenario.spec};
          },
          "index"_a, WithoutGil())
      .def(
          "plan",
          [](const Study& self, std::size_t index) {
            const PlanResult& result = self.scenarios.at(index).result;
            return result.found() ? std::optional(result.plan) : std::nullopt;
          },
          "index"_a);
}

}  // namespace

void bind_answers(nb::module_& module) {
  nb::class_<Rendered>(module, "Rendered")
      .def_ro("json", &Rendered::json)
      .def_ro("text", &Rendered::text);
  module.def("plan", &plan_spec, "spec"_a, "search"_a);
  module.def("replan", &replan_spec, "spec"_a, "old_plan"_a, "tolerance"_a.none(), "search"_a);
  module.def("check", &check_plan, "spec"_a, "plan"_a, WithoutGil());
  module.def("explain", &explain_plan, "spec"_a, "plan"_a, "table"_a);
  module.def("diff", &diff_plans, "old_spec"_a, "old_plan"_a, "spec"_a, "plan"_a, WithoutGil());
  module.def("page", &plan_page, "spec"_a, "plan"_a);
  bind_question(module);
  bind_study(module);
}

}  // namespace rowstow::python
