#include <filesystem>

#include "rowstow/planner/internal/documents.hpp"
#include "rowstow/spec/internal/json.hpp"
#include "search_arguments.hpp"
#include "spec_arguments.hpp"
#include "summary.hpp"

namespace rowstow::cli {
namespace {

class PlanCommand final : public Command {
 public:
  Usage usage() override {
    return {"plan", "Decide how each table is split, where it lives and how large its cache is",
            "rowstow plan spec.json -o plan.json --set topology.world_size=16",
            search_.after(
                {spec_.file(),
                 {"-o,--output", "Write the plan to this file; - for stdout", &output_, "PLAN"},
                 spec_.set()})};
  }

  Exit run(bool json) override {
    std::error_code ignored;
    if (std::filesystem::equivalent(spec_.path, output_, ignored)) {
      throw InputError(output_ + ": the plan would replace the spec", "give -o another file");
    }
    const Spec spec = spec_.load();
    ProgressBar bar;
    const PlanResult result = plan(spec, search_.options(bar));
    bar.clear();

    // Standard output holds one document, so a plan that goes there stands for the summary.
    const bool to_stdout = output_ == "-";
    if (result.found() && !output_.empty() && !(to_stdout && json)) save_plan(result.plan, output_);
    if (json) {
      print_json(internal::result_document(result));
    } else if (!result.found() && to_stdout) {
      print_note("no plan", result.diagnosis.reason);
    } else if (!result.found()) {
      print(failure_summary(result));
    } else if (!to_stdout) {
      print(plan_summary(spec, result.plan, result.evaluation, "Fits", result.plan.estimate,
                         spec_.defaults_used));
    }
    return result.found() ? Exit::kSuccess : Exit::kNegative;
  }

 private:
  SpecArguments spec_;
  SearchArguments search_;
  std::string output_;
};

}  // namespace

std::unique_ptr<Command> plan_command() { return std::make_unique<PlanCommand>(); }

}  // namespace rowstow::cli
