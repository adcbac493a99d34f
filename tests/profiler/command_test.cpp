#include <nlohmann/json.hpp>

#include "rowstow/spec/io.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"

namespace rowstow {
namespace {

using nlohmann::json;
using testing::run_rowstow;

constexpr const char* kSpec = R"({
  "topology": {"hardware": "h100-80gb", "world_size": 1},
  "training": {"batch_size": 2, "optimizer": "sgd"},
  "tables": [{"name": "user", "num_embeddings": 4, "embedding_dim": 8}]})";

TEST_CASE("profile prints one table's access block") {
  const std::string ids = "0\n1\n2\n2\n0\n2\n";
  const auto result = run_rowstow({"profile", "-", "--rows", "4", "--lookups-per-batch", "2",
                                   "--cold-misses", "count", "--json"},
                                  ids);
  REQUIRE(result.status == 0);
  const json document = json::parse(result.out);
  CHECK(document["unique_lookups"].get<double>() == 1.6667);
  CHECK(document["miss_curve"].dump() == "[[0.0,1.0],[0.25,0.8],[0.75,0.6],[1.0,0.6]]");
  CHECK_THAT(result.err, mentions("warning: the trace is too short"));

  const auto text = run_rowstow({"profile", "-", "--rows", "4e0", "--lookups-per-batch", "2"}, ids);
  CHECK_THAT(text.out, mentions("1.7 distinct rows in a batch (measured, exact)"));
  CHECK_THAT(text.out,
             mentions(R"([1.0, 0.0]], "measured_up_to": 0.75, "distinct_ids": [[2.0, 1.67]]})"));
}

TEST_CASE("profile fills in a spec, and a failed run leaves the output as it was") {
  const testing::ScratchFolder folder;
  const std::string output = folder.path("new.json");
  const std::vector<std::string> command{
      "profile",  "-",        "--spec", folder.write("spec.json", kSpec),
      "--column", "user=uid", "-o",     output};
  const auto good = run_rowstow(command, "day\tuid\n5\t1,2\n5\t1\n");
  REQUIRE(good.status == 0);
  CHECK_THAT(good.out, mentions("Profiled 1 of 1 table over 2 samples"));
  const Table table = load_spec(output).tables[0];
  CHECK(table.pooling_factor == 1.5);
  CHECK(table.access.value_or(Access{}).unique_lookups == 2);

  const auto bad = run_rowstow(command, "day\tuid\n5\t1\n5\tx\n");
  CHECK(bad.status == 2);
  CHECK_THAT(bad.err, mentions("error: stdin: line 3, column 2: \"x\" is not an id"));
  CHECK(load_spec(output).tables[0] == table);
}

TEST_CASE("profile refuses bad usage") {
  const testing::ScratchFolder folder;
  const std::string trace = folder.write("trace.txt", "1\n2\n");
  const auto refused = [&](std::vector<std::string> words, const std::string& message) {
    words.insert(words.begin(), {"profile", trace});
    const auto result = run_rowstow(words);
    CHECK(result.status == 2);
    CHECK_THAT(result.err, mentions(message));
  };
  refused({}, "--rows is missing");
  refused({"--rows", "0", "--lookups-per-batch", "1"}, "--rows 0: must be at least 1");
  refused({"--rows", "5", "--lookups-per-batch", "3"}, "2 ids, fewer than one batch of 3");
  refused({"--rows", "5", "--lookups-per-batch", "1", "-o", trace}, "would replace an input");
  refused({"--rows", "5", "--lookups-per-batch", "1", "--separator", "ab"}, "not a separator");
  refused({"--spec", "s.json", "--rows", "5"}, "excludes --rows");
  refused({"--spec", "s.json"}, "-o is missing");
  refused({"--spec", "s.json", "-o", "-", "--column", "user"}, "expected FEATURE=COLUMN");
  CHECK(testing::read_text(trace) == "1\n2\n");
}

}  // namespace
}  // namespace rowstow
