#include "outputs.hpp"
#include "rendering.hpp"
#include "rowstow/base/internal/files.hpp"
#include "rowstow/report/data.hpp"
#include "rowstow/spec/internal/placement_check.hpp"
#include "search_arguments.hpp"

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
                 {"--html", "Write an HTML page that shows the plan, or why there is none", &html_,
                  "FILE"},
                 spec_.set(),
                 {"--from", "Move as few bytes as possible from this plan", &old_plan_, "OLD_PLAN"},
                 {"--tolerance",
                  "With --from: how many percent more than a fresh plan it may cost; 5 by default",
                  &tolerance_, "PERCENT"},
                 {"--old-spec", "With --from: the spec that the old plan must match", &old_spec_,
                  "OLD"}})};
  }

  Exit run(bool json) override {
    if (old_plan_.empty() && (tolerance_ || !old_spec_.empty())) {
      throw InputError("--tolerance and --old-spec are for re-planning", "add --from OLD_PLAN");
    }
    if (old_plan_.empty() && search_.effort() && !search_.is_auto()) {
      throw InputError("--effort is for --proposer auto, and for re-planning", "leave it out");
    }
    // The JSON holds the plan already. The new plan may replace the old one, but a page may not.
    if (json && output_ == "-") output_.clear();
    const bool to_stdout = check_outputs({output_, html_}, {spec_.path, old_spec_}, json);
    check_outputs({html_}, {old_plan_}, json);
    spec_.files.outputs = {output_, html_};
    const Spec spec = spec_.load();
    ProgressBar bar;
    const PlanOptions options = search_.options(bar);
    const ReplanResult planned =
        old_plan_.empty() ? ReplanResult{plan(spec, options)}
                          : replan(spec, load_old_plan(),
                                   tolerance_.value_or(100 * kDefaultTolerance) / 100, options);
    const PlanResult& result = planned.result;
    const std::string page =
        html_.empty() ? "" : to_html(spec, result, page_options(*this, spec_, options));
    bar.clear();

    if (result.found() && !output_.empty()) save_plan(result.plan, output_);
    if (!html_.empty()) internal::write_file(html_, page);
    if (json) {
      print(old_plan_.empty() ? to_json(result) : to_json(planned));
    } else if (!to_stdout) {
      const TextOptions text = text_options(spec_);
      print(old_plan_.empty() ? to_text(spec, result, text) : to_text(spec, planned, text));
    } else if (!result.found()) {
      print_note("no plan", result.diagnosis.reason);
    }
    return result.found() ? Exit::kSuccess : Exit::kNegative;
  }

 private:
  Plan load_old_plan() {
    Plan old_plan = load_plan(old_plan_);
    if (old_spec_.empty()) return old_plan;
    const std::vector<std::string> faults =
        placement_faults(load_spec(old_spec_, {.files = &spec_.files}), old_plan);
    if (!faults.empty()) {
      throw InputError(old_plan_ + " is not a plan for " + old_spec_ + ": " + faults.front(),
                       "give the spec that it was made for, or leave --old-spec out");
    }
    return old_plan;
  }

  SpecArguments spec_;
  SearchArguments search_;
  std::string output_;
  std::string html_;
  std::string old_plan_;
  std::string old_spec_;
  std::optional<double> tolerance_;
};

}  // namespace

std::unique_ptr<Command> plan_command() { return std::make_unique<PlanCommand>(); }

}  // namespace rowstow::cli
