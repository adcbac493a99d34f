#include "console.hpp"
#include "rendering.hpp"
#include "rowstow/report/data.hpp"
#include "rowstow/spec/internal/placement_check.hpp"

namespace rowstow::cli {
namespace {

class DiffCommand final : public Command {
 public:
  Usage usage() override {
    return {"diff",
            "Show what changes between two plans, and how many bytes must move",
            "rowstow diff grown.json old_plan.json new_plan.json --old-spec spec.json",
            {spec_.file(),
             plan_file(old_plan_, "OLD_PLAN", "The plan in use"),
             plan_file(new_plan_, "NEW_PLAN", "The plan for SPEC"),
             {"--old-spec", "The old plan's spec, if it is not SPEC", &old_spec_, "OLD"},
             spec_.set()}};
  }

  Exit run(bool json) override {
    const SpecSource source = read_source(spec_.path);
    const Spec spec =
        parse_spec(source.text, {spec_.settings, &spec_.defaults_used, &spec_.files}, source.path);
    const Plan old_plan = load_plan(old_plan_);
    const PlanDiff changes =
        diff(spec_of(old_plan, spec, source), old_plan, spec, load_plan(new_plan_));
    print(json ? to_json(changes) : to_text(changes, text_options(spec_)));
    return changes.after.valid() ? Exit::kSuccess : Exit::kNegative;
  }

 private:
  /// Without --old-spec: SPEC, and without its settings if the old plan cannot be for them.
  Spec spec_of(const Plan& old_plan, const Spec& spec, const SpecSource& source) {
    if (!old_spec_.empty()) {
      Spec old_spec = load_spec(old_spec_, {.files = &spec_.files});
      const std::vector<std::string> faults = placement_faults(old_spec, old_plan);
      if (faults.empty()) return old_spec;
      throw InputError(old_plan_ + " is not a plan for " + old_spec_ + ": " + faults.front(),
                       "give the spec that it was made for");
    }
    if (spec_.settings.empty() || placement_faults(spec, old_plan).empty()) return spec;
    try {
      return parse_spec(source.text, {.files = &spec_.files}, source.path);
    } catch (const InputError&) {
      return spec;  // the file is a spec only with its settings
    }
  }

  SpecArguments spec_;
  std::string old_plan_;
  std::string new_plan_;
  std::string old_spec_;
};

}  // namespace

std::unique_ptr<Command> diff_command() { return std::make_unique<DiffCommand>(); }

}  // namespace rowstow::cli
