#include "console.hpp"
#include "rendering.hpp"
#include "rowstow/report/data.hpp"

namespace rowstow::cli {
namespace {

class CheckCommand final : public Command {
 public:
  Usage usage() override {
    return {"check",
            "Validate any plan, and predict its time and memory",
            "rowstow check spec.json plan.json",
            {spec_.file(), plan_file(plan_path_), spec_.set()}};
  }

  Exit run(bool json) override {
    const Spec spec = spec_.load();
    const Plan plan = load_plan(plan_path_);
    const Evaluation evaluation = check(spec, plan);
    print(json ? to_json(evaluation) : to_text(spec, plan, evaluation, text_options(spec_)));
    return evaluation.valid() ? Exit::kSuccess : Exit::kNegative;
  }

 private:
  SpecArguments spec_;
  std::string plan_path_;
};

}  // namespace

std::unique_ptr<Command> check_command() { return std::make_unique<CheckCommand>(); }

}  // namespace rowstow::cli
