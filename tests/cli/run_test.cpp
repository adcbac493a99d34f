#include <cstdlib>
#include <nlohmann/json.hpp>

#include "support/catch.hpp"
#include "support/files.hpp"

using namespace rowstow::testing;
using nlohmann::json;
using Words = std::vector<std::string>;

namespace {

constexpr const char* kSpec = R"({
  "cost_model": "torchrec",
  "topology": {"hardware": "h100-80gb", "world_size": 2},
  "training": {"batch_size": 200, "optimizer": "adam", "pipeline": "prefetch"},
  "defaults": {"embedding_dim": 4, "num_embeddings": 20000},
  "tables": [
    {"name": "user", "pooling_factor": 2.5, "access": {"zipf": 1}},
    {"name": "item", "access": {"unique_lookups": 150, "miss_curve": [[0, 1], [0.02, 0.6], [0.3, 0.1], [1, 0]]}}
  ]})";

constexpr const char* kPlan = R"({"version": 1, "tables": [
  {"name": "item", "sharding_type": "table_wise", "compute_kernel": "fused_uvm_caching",
   "cache_load_factor": 0.16, "shards": [{"rank": 0, "offset": [0, 0], "size": [20000, 4]}]},
  {"name": "user", "sharding_type": "row_wise", "compute_kernel": "fused_uvm_caching",
   "cache_load_factor": 0.16, "shards": [{"rank": 0, "offset": [0, 0], "size": [10000, 4]},
                                         {"rank": 1, "offset": [10000, 0], "size": [10000, 4]}]}]})";

struct Files : ScratchFolder {
  CommandResult run(const Words& more) const {
    Words words{"run", write("spec.json", kSpec), write("plan.json", kPlan), "--backend", "cpu"};
    words.insert(words.end(), more.begin(), more.end());
    return run_rowstow(words);
  }
  json document(Words more) const {
    more.emplace_back("--json");
    const CommandResult result = run(more);
    INFO(result.err);
    REQUIRE(result.status == 0);
    return json::parse(result.out);
  }
  /// 1,000 samples: 50 users take turns, and no item comes twice.
  std::string trace() const {
    std::string text = "uid,item\n";
    for (int i = 0; i < 1000; ++i) {
      text += std::to_string(i % 50 * 400) + ',' + std::to_string(i) + '\n';
    }
    return write("trace.csv", text);
  }
};

}  // namespace

TEST_CASE("run draws ids that miss as predicted, in the planned memory, without a host wait") {
  const json report = Files().document({"--steps", "100", "--warmup", "200"});
  CHECK(report["backend"] == "cpu");
  CHECK(report["host_waits"] == 0);
  CHECK(report["verified"].is_null());
  CHECK(report["whole_run"]["steps"] == 300);
  CHECK(report["lookups"] == 400 + 1000);
  CHECK(report["tables"][0]["unique_lookups"] == 150);
  for (const json& table : report["tables"]) {
    CHECK(table["misses"] == Approx(table["predicted_misses"].get<double>()).epsilon(0.05));
    CHECK(table["bytes_from_host"] == Approx(48 * table["misses"].get<double>()));
  }
  for (const json& rank : report["ranks"]) {
    CHECK(rank["hbm_bytes"] == rank["planned_hbm_bytes"]);
    CHECK(rank["host_bytes"] == rank["planned_host_bytes"]);
    // The plan leaves room to align every array, and this one is small.
    for (const std::string tier : {"hbm_bytes", "host_bytes"}) {
      CHECK(rank["carved_" + tier] < rank[tier]);
      CHECK(rank["carved_" + tier] > 0.8 * rank[tier].get<double>());
    }
  }
}

TEST_CASE("run verifies, and its checksum follows the seed and the steps alone") {
  const Files files;
  const json first = files.document({"--steps", "6", "--verify"});
  CHECK(first["verified"] == true);
  const auto checksum = [&](const Words& words) {
    return files.document(words)["weights_checksum"];
  };
  CHECK(checksum({"--steps", "2", "--warmup", "4", "--threads", "2", "--microbatches", "3", "--set",
                  "training.prefetch_depth=4"}) == first["weights_checksum"]);
  CHECK(checksum({"--steps", "6", "--seed", "1"}) != first["weights_checksum"]);
  CHECK_THAT(files.run({"--steps", "2", "--verify"}).out,
             mentions("on cpu (") && mentions("Verified:"));

  files.document({"--steps", "4", "--save", files.path("saved")});
  CHECK(checksum({"--steps", "2", "--load", files.path("saved"), "--verify"}) ==
        first["weights_checksum"]);
  const json other =
      files.document({"--steps", "2", "--load", files.path("saved"), "--verify", "--seed", "1"});
  CHECK(other["verified"] == true);
  CHECK(other["weights_checksum"] != first["weights_checksum"]);

  // The sums of these weights overflow the output, and the reference's doubles do not.
  const CommandResult overflow =
      files.run({"--steps", "2", "--verify", "--set", "tables[*].data_type=fp16", "--set",
                 "training.optimizer.learning_rate=6e4"});
  CHECK(overflow.status == 1);
  CHECK_THAT(overflow.out, mentions("Not verified:"));
}

TEST_CASE("run goes on in the checkpoint's trace, and reads any other from its start") {
  const Files files;
  const std::string trace = files.trace(), saved = files.path("saved");
  const json whole = files.document({"--trace", trace});
  files.document({"--trace", trace, "--draw-missing", "--steps", "1", "--save", saved});
  const auto resumed = [&](const Words& words, const std::string& note) {
    Words all{"--json"};
    all.insert(all.end(), words.begin(), words.end());
    const CommandResult result = files.run(all);
    CHECK_THAT(result.err, mentions(note));
    return json::parse(result.out);
  };

  const std::string copy = files.write("copy.csv", read_text(trace));
  const json rest =
      resumed({"--trace", copy, "--load", saved, "--verify"}, "after the 400 samples");
  CHECK(rest["weights_checksum"] == whole["weights_checksum"]);
  CHECK(rest["verified"] == true);
  CHECK(resumed({"--trace", trace, "--load", saved, "--set", "training.batch_size=150"},
                "after the 400 samples")["steps"] == 2);
  CHECK(resumed({"--trace", trace, "--load", saved, "--from-start"}, "its start")["steps"] == 3);

  std::string text = read_text(trace);
  const std::string other = files.write("other.csv", text.replace(text.find(",7\n"), 2, ",8"));
  const json another = resumed({"--trace", other, "--load", saved, "--verify"}, "on another");
  CHECK(another["steps"] == 3);
  CHECK(another["verified"] == true);

  files.document({"--steps", "2", "--save", saved, "--overwrite"});
  CHECK(resumed({"--trace", trace, "--load", saved}, "no place in a trace")["steps"] == 3);
}

TEST_CASE("run refuses a folder that it cannot save to before it trains") {
  const Files files;
  // Training would stop at this trace's id.
  const std::string trace = "item=" + files.write("items.txt", "1\n20000\n");
  const CommandResult under_file =
      files.run({"--trace", trace, "--save", files.path("items.txt/a")});
  CHECK(under_file.status == 3);
  CHECK_THAT(under_file.err, mentions("items.txt/a: cannot save there"));
  files.write("manifest.json", "{}");
  CHECK_THAT(files.run({"--trace", trace, "--save", files.path()}).err,
             mentions("not a checkpoint's"));
  CHECK_THAT(files.run({"--trace", trace, "--draw-missing", "--save", files.path("new/a")}).err,
             mentions("20000"));
  CHECK_FALSE(std::filesystem::exists(files.path("new")));
}

TEST_CASE("run has the options that its hints name") {
  const Files files;
  files.document({"--steps", "2", "--save", files.path("saved")});
  Words words{"--steps", "1", "--load", files.path("saved"), "--set", "training.optimizer=adagrad"};
  CHECK_THAT(files.run(words).err, mentions("--weights-only"));
  words.emplace_back("--weights-only");
  CHECK(files.document(words)["last_step"] == 1);
  CHECK(files.document({"--steps", "1", "--load", files.path("saved"), "--load-table",
                        "item"})["weights_checksum"] !=
        files.document({"--steps", "3"})["weights_checksum"]);
  CHECK_THAT(files.run({"--trace", "user=" + files.trace()}).err,
             mentions("--trace FILE --column FEATURE=COLUMN") && mentions("uid"));
}

TEST_CASE("run refuses stdin under mpirun") {
  setenv("OMPI_COMM_WORLD_RANK", "0", 1);
  const CommandResult result = Files().run({"--trace", "item=-"});
  unsetenv("OMPI_COMM_WORLD_RANK");
  CHECK(result.status == 2);
  CHECK_THAT(result.err, mentions("only rank 0 has stdin"));
}

TEST_CASE("run reads a trace to its short last batch, and counts cold misses apart") {
  const Files files;
  const json report = files.document(
      {"--trace", files.trace(), "--column", "user=uid", "--warmup", "1", "--verify"});
  CHECK(report["steps"] == 2);
  CHECK(report["verified"] == true);
  CHECK(report["tables"][0]["whole_run"]["misses"] == 1000);
  CHECK(report["tables"][0]["misses"] == 300);
  CHECK(report["tables"][1]["whole_run"]["misses"] == 50);
  CHECK(report["tables"][1]["misses"] == 0);

  const CommandResult one_column =
      files.run({"--trace", "item=" + files.write("items.txt", "1\n2\n1\n"), "--json"});
  CHECK(json::parse(one_column.out)["tables"][0]["misses"] == 2);
  CHECK_THAT(one_column.err, mentions("ids are drawn for features in no trace: user"));
}

TEST_CASE("run prunes, and writes a spec that can be planned again from the old plan") {
  const ScratchFolder files;
  const std::string spec = files.write("spec.json", R"({
    "topology": {"hardware": "h100-80gb", "world_size": 2},
    "training": {"batch_size": 500, "optimizer": "sgd"},
    "tables": [{"name": "user", "num_embeddings": 20000, "embedding_dim": 4, "access": {"zipf": 1.1},
                "pruning": {"physical_rows": 2000, "interval": 10, "sample_interval": 2, "keep_scores": true}}]})");
  const std::string plan = files.path("plan.json"), observed = files.path("observed.json");
  REQUIRE(run_rowstow({"plan", spec, "-o", plan}).status == 0);
  const CommandResult result =
      run_rowstow({"run", spec, plan, "--backend", "cpu", "--warmup", "30", "--steps", "10",
                   "--verify", "--write-spec", observed, "--json"});
  REQUIRE(result.status == 0);
  const json report = json::parse(result.out);
  CHECK(report["shared_lookups"] < 300);
  CHECK(report["reassigned_rows"] > 0);
  CHECK(report["host_waits"] == 0);
  CHECK(json::parse(read_text(observed))["tables"][0]["access"]["zipf"] ==
        Approx(1.1).margin(0.03));
  CHECK(run_rowstow({"plan", observed, "--from", plan}).status == 0);
  CHECK_THAT(run_rowstow({"run", observed, plan, "--steps", "1"}).out,
             mentions("Lookups with their own row"));
  CHECK(run_rowstow({"run", spec, plan, "--steps", "1", "--write-spec", spec}).status == 2);
}

TEST_CASE("run refuses bad input with a remedy") {
  const Files files;
  const auto [words, status, message] = GENERATE_REF(table<Words, int, std::string>(
      {{{}, 2, "give --steps N"},
       {{"--steps", "0"}, 2, "the number of steps is 0"},
       {{"--steps", "1", "--timeout", "0"}, 2, "the time-out is 0"},
       {{"--steps", "1", "--threads", "-1"}, 2, "-1 threads"},
       {{"--steps", "1", "--set", "tables[user].num_embeddings=x2"}, 2, "not one for this spec"},
       {{"--steps", "1", "--load", "missing"}, 2, "missing/manifest.json"},
       {{"--steps", "1", "--weights-only"}, 2, "need --load DIR"},
       {{"--steps", "1", "--column", "user=1"}, 2, "--column needs --trace"},
       {{"--steps", "1", "--set", "training.batch_size=1e7", "--set",
         "tables[*].pooling_factor=1e4"},
        3,
        "too little host memory"}}));
  const CommandResult result = files.run(words);
  CHECK(result.status == status);
  CHECK_THAT(result.err, mentions(message) && mentions("hint:"));
}

TEST_CASE("run names the line of a bad id, and a warm-up that leaves nothing") {
  const Files files;
  CHECK_THAT(files.run({"--trace", "item=" + files.write("items.txt", "1\n20000\n")}).err,
             mentions("items.txt") && mentions("20000"));
  CHECK_THAT(files.run({"--trace", files.trace(), "--warmup", "3"}).err,
             mentions("the trace ends after 3 steps"));
}
