#include <algorithm>
#include <filesystem>

#include "rowstow/spec/io.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"

using namespace rowstow;
using namespace rowstow::testing;

namespace {

std::string case_path(const std::string& name) {
  return source_path("tests/data/cases/" + name + ".json");
}

}  // namespace

TEST_CASE("every example plans, and its plan passes check") {
  const ScratchFolder folder;
  const std::string plan = folder.path("plan.json");
  for (const auto& entry : std::filesystem::directory_iterator(source_path("configs/examples"))) {
    if (entry.path().extension() != ".json") continue;
    INFO(entry.path());
    const CommandResult planned =
        run_rowstow({"plan", entry.path(), "-o", plan, "--effort", "0.1"});
    REQUIRE(planned.status == 0);
    CHECK(planned.err.empty());
    CHECK(planned.out.starts_with("Fits: "));
    CHECK(planned.out.find("Slowest rank") < planned.out.find("Memory per rank"));
    CHECK(planned.out.find("Memory per rank") < planned.out.find("Tables with"));
    CHECK_THAT(run_rowstow({"check", entry.path(), plan, "--json"}).out,
               mentions("\"valid\": true"));
  }
}

TEST_CASE("a plan goes through pipes, and --json prints the plan") {
  const std::string spec = case_path("tight_packing");
  const std::string piped = run_rowstow({"plan", "-", "-o", "-"}, read_text(spec)).out;
  CHECK(parse_plan(run_rowstow({"plan", spec, "--json"}).out) == parse_plan(piped));
  CHECK(run_rowstow({"check", spec, "-"}, piped).out.starts_with("Valid: "));

  const CommandResult smaller =
      run_rowstow({"check", "--set", "topology.hbm=50GiB", spec, "-"}, piped);
  CHECK(smaller.status == 1);
  CHECK(smaller.out.starts_with("Invalid: 2 faults"));
}

TEST_CASE("a failed run has its exit status, and leaves the output file as it was") {
  const ScratchFolder folder;
  const std::string output = folder.write("plan.json", "precious");

  const CommandResult infeasible =
      run_rowstow({"plan", case_path("adam_state"), "-o", output, "--json"});
  CHECK(infeasible.status == 1);
  CHECK_THAT(infeasible.out, mentions(R"("status": "infeasible")") && mentions("\"reason\"") &&
                                 mentions("\"fixes\""));

  const CommandResult misspelt = run_rowstow({"plan", case_path("misspelt_type"), "-o", output});
  CHECK(misspelt.status == 2);
  CHECK(misspelt.out.empty());
  CHECK(misspelt.err.starts_with("error: " + case_path("misspelt_type")));
  CHECK(misspelt.err.ends_with("\nhint: did you mean \"row_wise\"?\n"));
  CHECK(std::ranges::count(misspelt.err, '\n') == 2);
  CHECK(read_text(output) == "precious");

  CHECK(run_rowstow({"plan", output, "-o", output}).status == 2);
  CHECK(run_rowstow({"plan", case_path("host_pool"), "-o", folder.path("missing/plan.json")})
            .status == 3);
}

TEST_CASE("bad usage is refused with a remedy, in JSON too") {
  const std::string spec = case_path("host_pool");
  const std::vector<std::pair<std::vector<std::string>, std::string>> cases{
      {{}, "--help"},
      {{"plna", spec}, "did you mean \"plan\"?"},
      {{"plan"}, "SPEC is required"},
      {{"plan", spec, "--efort", "2"}, "did you mean \"--effort\"?"},
      {{"plan", spec, "--proposer", "gredy"}, "did you mean \"greedy\"?"},
      {{"plan", spec, "--effort", "-1"}, "effort = -1"},
      {{"plan", spec, spec}, "unexpected argument"},
      {{"plan", "nowhere.json"}, "nowhere.json: cannot read"}};
  for (auto [arguments, expected] : cases) {
    const CommandResult result = run_rowstow(arguments);
    CHECK(result.status == 2);
    CHECK_THAT(result.err, mentions(expected));
    arguments.emplace_back("--json");
    CHECK(run_rowstow(arguments).out.starts_with("{\n \"status\": \"bad_input\""));
  }
}

TEST_CASE("a name cannot send escape codes to the terminal") {
  const CommandResult result = run_rowstow(
      {"plan", case_path("host_pool"), "--set", R"(tables[t0].name="\u001b[2J\u009b")"});
  CHECK_THAT(result.out, mentions("\\x1b[2J\\x9b") && !mentions("\x1b"));
}
