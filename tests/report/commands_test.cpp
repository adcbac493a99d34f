#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "rowstow/report/data.hpp"
#include "rowstow/report/html.hpp"
#include "rowstow/report/text.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"
#include "support/specs.hpp"

using namespace rowstow;
using namespace rowstow::testing;
using nlohmann::json;

namespace {

/// 30 GiB that must stay in HBM, on two 16 GiB devices.
Spec small_spec() {
  Spec spec = cluster(2, 2, 16 * kGiB);
  for (const char* name : {"user", "item"}) {
    spec.tables.push_back(table_of(name, 15 * kGiB));
    spec.tables.back().constraints.compute_kernels = {ComputeKernel::kFused};
  }
  return spec;
}

json json_of(std::vector<std::string> arguments, int status) {
  arguments.emplace_back("--json");
  const CommandResult result = run_rowstow(arguments);
  INFO(result.err);
  CHECK(result.status == status);
  return json::parse(result.out);
}

}  // namespace

TEST_CASE("whatif prints its scenarios, and saves plans that pass check") {
  const ScratchFolder folder;
  const std::string spec = folder.write("spec.json", to_json(small_spec()));
  const json study = json_of({"whatif", spec, "--vary", "topology.world_size=1,2", "--save",
                              folder.path("saved"), "--csv", folder.path("out.csv")},
                             0);
  const json& scenarios = study["scenarios"];
  REQUIRE(scenarios.size() == 2);
  CHECK(scenarios[0]["settings"] == json{{"topology.world_size", 1}});
  CHECK(scenarios[0]["feasible"] == false);
  CHECK(scenarios[0]["cost_ms"].is_null());
  CHECK(scenarios[0]["samples_per_s"].is_null());
  CHECK_THAT(scenarios[0]["reason"].get<std::string>(), mentions("short by"));
  CHECK_FALSE(std::filesystem::exists(folder.path("saved/scenario-1.plan.json")));
  const json checked = json_of({"check", folder.path("saved/scenario-2.spec.json"),
                                folder.path("saved/scenario-2.plan.json")},
                               0);
  CHECK(checked["cost_ms"] == scenarios[1]["cost_ms"]);
  const std::string csv = read_text(folder.path("out.csv"));
  CHECK(csv.starts_with("scenario,name,topology.world_size,feasible,"));
  CHECK(std::ranges::count(csv, '\n') == 3);
}

TEST_CASE("whatif exits 1 if nothing passes, and 2 on bad usage without writing") {
  const ScratchFolder folder;
  const std::string spec = folder.write("spec.json", to_json(small_spec()));
  const json none = json_of({"whatif", spec, "--find", "fewest-devices", "--max-devices", "1"}, 1);
  CHECK(none["answers"][0]["best"].is_null());
  CHECK(none["answers"][0]["nearest_failure"]["world_size"] == 1);
  const std::vector<std::vector<std::string>> mistakes{{"--vary", "topology.world_size=2,zero"},
                                                       {"--find", "fewest"},
                                                       {"--find", "cheapest"},
                                                       {"--price", "h100-80gb"},
                                                       {"--price", "h100-80gb=-1"},
                                                       {"--price", "h900=1"},
                                                       {"--max-cost-ms", "0"},
                                                       {"--grow", "tables[*].embedding_dim"},
                                                       {"--find", "max-growth", "--grow", "x"},
                                                       {"--scenarios", folder.path("none.json")},
                                                       {"--csv", spec},
                                                       {"--csv", "-"}};
  for (std::vector<std::string> arguments : mistakes) {
    INFO(arguments.back());
    arguments.insert(arguments.begin(), {"whatif", spec, "--html", folder.path("page.html")});
    CHECK(json_of(arguments, 2)["status"] == "bad_input");
    CHECK_FALSE(std::filesystem::exists(folder.path("page.html")));
  }
  CHECK(load_spec(spec) == small_spec());
}

TEST_CASE("plan --from, diff, explain and report agree on a grown spec") {
  const ScratchFolder folder;
  const std::string spec =
      folder.write("spec.json", to_json(with_settings(small_spec(), {"topology.hbm=40GiB"})));
  const std::string before = folder.path("old.json");
  const std::string after = folder.path("new.json");
  const std::string growth = "--set=tables[user].num_embeddings=x2";
  const json old_plan = json_of({"plan", spec, "-o", before}, 0);
  const json planned =
      json_of({"plan", spec, growth, "--from", before, "--old-spec", spec, "-o", after}, 0);
  CHECK(planned["moved_bytes"] == 0);
  const json changes = json_of({"diff", spec, before, after, growth}, 0);
  CHECK(changes["moved_bytes"] == 0);
  CHECK(changes["created_bytes"] == 15 * kGiB);
  CHECK(changes["before"]["cost_ms"] == old_plan["estimate"]["cost_ms"]);
  CHECK(changes["after"]["cost_ms"] == planned["estimate"]["cost_ms"]);
  CHECK(json_of({"explain", spec, after, "user", growth}, 0)["chosen"]["name"] == "user");

  CHECK(json_of({"diff", spec, before, after}, 1)["valid"] == false);
  CHECK(json_of({"explain", spec, after}, 1)["valid"] == false);
  json_of({"report", spec, after, "--html", folder.path("page.html")}, 1);
  CHECK_THAT(read_text(folder.path("page.html")), mentions("Invalid plan"));
  json_of({"plan", spec, "--from", after, "--old-spec", spec}, 2);
  json_of({"plan", spec, "--tolerance", "1"}, 2);
  json_of({"report", spec, before, "--html", before}, 2);
}

TEST_CASE("each command's help ends with an example") {
  for (const std::string command : {"plan", "check", "explain", "diff", "report", "whatif"}) {
    CHECK_THAT(run_rowstow({command, "--help"}).out, mentions("Example:\n  rowstow " + command));
  }
}

TEST_CASE("names stay text in every format") {
  Spec spec = small_spec();
  const std::string name = "=1+1,\"<b>\x1b[31m";
  spec.tables[0].name = name;
  const PlanResult result = plan(spec);
  const Study study = whatif(spec, {.variants = {{name, {"tables[=*].pooling_factor=2"}},
                                                 {"@big", {"tables[=*].num_embeddings=x9"}}}});
  const Plan nothing;
  for (const std::string& text :
       {to_text(spec, result), to_text(study), to_text(spec, explain(spec, result.plan, name)),
        to_text(diff(spec, nothing, spec, result.plan)),
        to_text(spec, nothing, check(spec, nothing))}) {
    CHECK_THAT(text, mentions("<b>\\x1b[31m"));
    CHECK(text.find('\x1b') == std::string::npos);
  }
  for (const std::string& html : {to_html(spec, result), to_html(study), to_html(spec, nothing)}) {
    CHECK_THAT(html, mentions("&quot;&lt;b&gt;\\x1b[31m"));
    CHECK_THAT(html, !mentions("<b>"));
  }
  const std::string quoted = R"("'=1+1,""<b>\x1b[31m")";
  CHECK_THAT(to_csv(spec, result.plan, result.evaluation), mentions("\r\n" + quoted + ","));
  CHECK_THAT(to_csv(study), mentions("\r\n1," + quoted + ","));
  CHECK_THAT(to_csv(study), mentions("\r\n2,'@big,"));
  CHECK(json::parse(to_json(study))["scenarios"][0]["name"] == name);
}

TEST_CASE("every output says where its figures come from") {
  const Spec spec = small_spec();
  Study study = whatif(spec, {});
  PlanResult& result = study.scenarios[0].result;
  Explanation explanation = explain(spec, result.plan);
  PlanDiff changes = diff(spec, result.plan, spec, result.plan);
  result.evaluation.basis = explanation.evaluation.basis = changes.after.basis = "a bench test";
  for (const std::string& output :
       {to_text(spec, result), to_text(spec, result.plan, result.evaluation), to_text(study),
        to_text(spec, explanation), to_text(changes), to_json(result), to_json(result.evaluation),
        to_json(study), to_json(explanation), to_json(changes), to_csv(study),
        to_csv(spec, result.plan, result.evaluation), to_html(study),
        to_html(spec, result.plan, explanation)}) {
    CHECK_THAT(output, mentions("a bench test"));
  }
}

TEST_CASE("the page of any spec holds only finite figures") {
  const CostModelKind model = GENERATE(CostModelKind::kTorchRec);
  const PlanOptions quick{.search = {.effort = 0.02}};
  for (std::uint64_t seed = 0; seed < 15; ++seed) {
    INFO(seed);
    const Spec spec = random_spec(seed, {.most_tables = 6, .cost_model = model});
    const std::string html = to_html(spec, plan(spec, quick), {.planning = quick});
    for (const char* broken : {" nan", "-nan", "Mnan", ">nan", " inf ", "-inf", "Minf", "Vinf"}) {
      CHECK_THAT(html, !mentions(broken));
    }
  }
}

TEST_CASE("a sweep names the best for one size of the model, and only defaults that all share") {
  const std::string spec = R"({"topology": {"hardware": "h100-80gb", "world_size": 2},
    "training": {"batch_size": 512, "optimizer": "sgd"},
    "tables": [{"name": "t", "num_embeddings": 1e6, "embedding_dim": 64}]})";
  const Question question{.vary = {"tables[*].pooling_factor=90,2", "topology.world_size=1,2"}};
  const std::string text = to_text(whatif(SpecSource{spec}, question));
  CHECK_THAT(text, mentions("The best for 90 ids a sample:\nFastest: #2,"));
  CHECK_THAT(text, mentions("Defaults used: ddr_per_host 2 TiB, reserved_ddr 5%, reserved_hbm"));
  CHECK_THAT(text, mentions("pooling sum.\n"));
}

TEST_CASE("prefetch is among the slowest rank's work only if it delays the step") {
  Spec spec = cluster(1, 1, 16 * kGiB);
  spec.cost_model = CostModelKind::kNative;
  spec.training.pipeline = Pipeline::kPrefetch;
  spec.topology.bandwidth.host_link = 1e8;
  spec.tables = {table_of("t", 30 * kGiB)};
  spec.tables[0].constraints.compute_kernels = {ComputeKernel::kFusedUvmCaching};
  CHECK_THAT(to_text(spec, plan(spec)), mentions("by work: prefetch"));
  spec.training.dense_ms = 1e5;
  const std::string text = to_text(spec, plan(spec));
  CHECK_THAT(text, mentions("(prefetch is hidden)") && !mentions("by work: prefetch"));
}
