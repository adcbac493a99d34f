// A spec that is accepted must also survive saving, and planning if it is small.

#include "fuzzer.hpp"
#include "rowstow/planner/planner.hpp"

void rowstow::testing::fuzz(const std::string& input) {
  // Files that the spec names are sought in an empty folder, so absolute paths are left out.
  static const ScratchFolder folder;
  if (input.find("\"/") != std::string::npos) return;
  const Spec spec = parse_spec(input, {}, folder.path("spec.json"));
  without_refusal([&] {
    const std::string saved = to_json(spec);
    expect(to_json(parse_spec(saved)) == saved, "a saved spec loads as it was");
    if (spec.tables.size() > 8 || spec.topology.world_size > 16) return;
    const PlanResult result = plan(spec, {.proposer = make_proposer("scaleup"),
                                          .search = {.threads = 1, .probes = 2},
                                          .suggest_fixes = false});
    expect(!result.found() || check(spec, parse_plan(to_json(result.plan))).valid(),
           "a saved plan is valid");
  });
}
