#include "outputs.hpp"
#include "rendering.hpp"
#include "rowstow/base/internal/files.hpp"
#include "rowstow/report/data.hpp"
#include "search_arguments.hpp"

namespace rowstow::cli {
namespace {

class ReportCommand final : public Command {
 public:
  Usage usage() override {
    return {"report",
            "Write one plan as an offline page, or its tables as CSV",
            "rowstow report spec.json plan.json --html plan.html",
            {spec_.file(),
             plan_file(plan_path_),
             {"--html", "Write the page to this file; - for stdout", &html_, "FILE"},
             {"--csv", "Write one row for each table; - for stdout", &csv_, "FILE"},
             spec_.set()}};
  }

  Exit run(bool json) override {
    const bool to_stdout = check_outputs({html_, csv_}, {spec_.path, plan_path_}, json);
    spec_.files.outputs = {html_, csv_};
    const Spec spec = spec_.load();
    const Plan plan = load_plan(plan_path_);
    ProgressBar bar;
    const Explanation explanation = explain(spec, plan, {}, SearchArguments().options(bar));
    bar.clear();
    if (!html_.empty()) {
      internal::write_file(html_, to_html(spec, plan, explanation, page_options(*this, spec_, {})));
    }
    if (!csv_.empty()) internal::write_file(csv_, to_csv(spec, plan, explanation.evaluation));
    if (!to_stdout)
      print(json ? to_json(explanation) : to_text(spec, explanation, text_options(spec_)));
    return explanation.evaluation.valid() ? Exit::kSuccess : Exit::kNegative;
  }

 private:
  SpecArguments spec_;
  std::string plan_path_;
  std::string html_;
  std::string csv_;
};

}  // namespace

std::unique_ptr<Command> report_command() { return std::make_unique<ReportCommand>(); }

}  // namespace rowstow::cli
