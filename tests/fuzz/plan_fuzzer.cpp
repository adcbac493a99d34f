// A plan that is accepted must also survive saving, and checking against a spec.

#include "fuzzer.hpp"
#include "rowstow/planner/check.hpp"
#include "rowstow/spec/io.hpp"

void rowstow::testing::fuzz(const std::string& input) {
  static const Spec spec = load_spec(source_path("tests/data/v1/spec.json"));
  const Plan plan = parse_plan(input);
  without_refusal([&] {
    expect(parse_plan(to_json(plan)) == plan, "a saved plan loads as it was");
    const Evaluation evaluation = check(spec, plan);
    expect(!evaluation.valid() || evaluation.cost_ms > 0, "a valid plan has a cost");
  });
}
