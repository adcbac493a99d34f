#include <fmt/format.h>

#include <algorithm>

#include "console.hpp"
#include "rowstow/planner/internal/documents.hpp"
#include "rowstow/spec/internal/json.hpp"
#include "rowstow/spec/internal/text.hpp"
#include "spec_arguments.hpp"
#include "summary.hpp"

namespace rowstow::cli {
namespace {

std::string fault_list(const std::vector<std::string>& faults) {
  constexpr std::size_t kMostFaults = 20;
  std::string text =
      styled("Invalid:", Tone::kBad) + " " + internal::counted(faults.size(), "fault") + "\n";
  for (std::size_t i = 0; i < std::min(faults.size(), kMostFaults); ++i) {
    text += "  " + internal::printable(faults[i]) + "\n";
  }
  if (faults.size() > kMostFaults)
    text += fmt::format("  and {} more; --json lists all\n", faults.size() - kMostFaults);
  return text;
}

class CheckCommand final : public Command {
 public:
  Usage usage() override {
    return {"check",
            "Validate and rate any plan, whoever wrote it",
            "rowstow check spec.json plan.json",
            {spec_.file(),
             {.names = "PLAN",
              .help = "The plan, a JSON file; - for stdin",
              .target = &plan_path_,
              .required = true},
             spec_.set()}};
  }

  Exit run(bool json) override {
    const Spec spec = spec_.load();
    const Plan plan = load_plan(plan_path_);
    const Evaluation evaluation = check(spec, plan);
    if (json) {
      print_json(internal::evaluation_document(evaluation));
      return evaluation.valid() ? Exit::kSuccess : Exit::kNegative;
    }
    if (!evaluation.valid())
      print(fault_list(evaluation.faults) + (evaluation.ranks.empty() ? "" : "\n"));
    if (!evaluation.ranks.empty()) {
      // The plan's own bound may be for another spec, so it is not repeated.
      print(plan_summary(spec, plan, evaluation, evaluation.valid() ? "Valid" : "If it fitted",
                         std::nullopt, spec_.defaults_used));
    }
    return evaluation.valid() ? Exit::kSuccess : Exit::kNegative;
  }

 private:
  SpecArguments spec_;
  std::string plan_path_;
};

}  // namespace

std::unique_ptr<Command> check_command() { return std::make_unique<CheckCommand>(); }

}  // namespace rowstow::cli
