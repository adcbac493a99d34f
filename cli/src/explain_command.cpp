#include "rendering.hpp"
#include "rowstow/report/data.hpp"
#include "search_arguments.hpp"

namespace rowstow::cli {
namespace {

class ExplainCommand final : public Command {
 public:
  Usage usage() override {
    return {"explain",
            "Show what limits a plan's speed, or why a table was sharded as it was",
            "rowstow explain spec.json plan.json user",
            {spec_.file(),
             plan_file(plan_path_),
             {"TABLE", "A table's name, or MODULE.NAME", &table_},
             spec_.set()}};
  }

  Exit run(bool json) override {
    const Spec spec = spec_.load();
    ProgressBar bar;
    const Explanation explanation =
        explain(spec, load_plan(plan_path_), table_, SearchArguments().options(bar));
    bar.clear();
    print(json ? to_json(explanation) : to_text(spec, explanation, text_options(spec_)));
    return explanation.evaluation.valid() ? Exit::kSuccess : Exit::kNegative;
  }

 private:
  SpecArguments spec_;
  std::string plan_path_;
  std::string table_;
};

}  // namespace

std::unique_ptr<Command> explain_command() { return std::make_unique<ExplainCommand>(); }

}  // namespace rowstow::cli
