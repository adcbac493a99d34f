#include "rowstow/profiler/profile_trace.hpp"
#include "rowstow/spec/error.hpp"
#include "rowstow/spec/io.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"

namespace rowstow {
namespace {

/// Two samples a global batch.
Spec shop() {
  return parse_spec(R"({
    "topology": {"hardware": "h100-80gb", "world_size": 2},
    "training": {"batch_size": 1, "optimizer": "sgd"},
    "tables": [
      {"name": "user", "num_embeddings": 10, "embedding_dim": 8, "access": {"zipf": 1}},
      {"name": "item", "num_embeddings": 100, "embedding_dim": 8, "max_pooling_factor": 2,
       "features": [{"name": "seen"}, {"name": "bought"}]},
      {"name": "city", "num_embeddings": 10, "embedding_dim": 8, "pooling_factor": 3}]})");
}

constexpr const char* kLog =
    "user,seen,bought\n"
    "1,10 11 12,10\n"
    "1,11,\n"
    "2,10,\n"
    "1,13,13\n"
    "9,50 51,52\n";  // half a batch

SpecProfile profiled(const std::string& log, const std::vector<FeatureColumn>& columns = {},
                     const Spec& spec = shop(), std::optional<std::int64_t> batch = {}) {
  const testing::ScratchFolder folder;
  return profile_spec(folder.write("log.csv", log), spec, columns, batch,
                      {.profile = {ColdMisses::kCount}});
}

TEST_CASE("a spec gets the pooling factors and curves of its trace") {
  const SpecProfile result = profiled(kLog);
  CHECK(result.samples == 4);
  REQUIRE(result.tables.size() == 2);
  CHECK(result.spec.tables[0].access == Access{.unique_lookups = 1.5,
                                               .miss_curve = {{0, 1}, {0.1, 0.66667}, {1, 0.66667}},
                                               .global_batch_size = 2,
                                               .distinct_ids = {{2, 1.5}},
                                               .measured_up_to = 0.2});

  const Table& item = result.spec.tables[1];
  CHECK(item.features[0].pooling_factor == 1.5);
  CHECK(item.features[1].pooling_factor == 0.5);
  CHECK(item.max_pooling_factor == 3.0);
  // Both features share the batches {10, 11, 12} and {10, 13}.
  CHECK(item.access == Access{.unique_lookups = 2.5,
                              .miss_curve = {{0, 1}, {0.03, 0.8}, {1, 0.8}},
                              .global_batch_size = 2,
                              .distinct_ids = {{4, 2.5}},
                              .measured_up_to = 0.04});

  CHECK(result.spec.tables[2] == shop().tables[2]);
  REQUIRE(result.warnings.size() == 2);
  CHECK(result.warnings[0] == "1 table not profiled, for lack of a column: city");
  CHECK_THAT(result.warnings[1], mentions("raised from 2 to 3"));
  CHECK(parse_spec(to_json(result.spec)) == result.spec);
}

TEST_CASE("features are paired with columns by name, position or order") {
  const Spec expected = profiled(kLog).spec;
  const std::string body = std::string(kLog).substr(std::string(kLog).find('\n') + 1);
  CHECK(profiled("uid,seen,paid\n" + body, {{"user", "uid"}, {"item.bought", "3"}}).spec ==
        expected);

  Spec two = shop();
  two.tables.pop_back();
  CHECK(profiled(body, {{"*", "1-3"}}, two).spec.tables[1] == expected.tables[1]);
  two.tables.pop_back();
  CHECK(profiled("1\n1\n2\n1\n", {}, two).spec.tables[0] == expected.tables[0]);
}

TEST_CASE("another batch size is recorded with the curve") {
  const Access access = profiled(kLog, {}, shop(), 5).tables[0].profile.access;
  CHECK(access.global_batch_size == 5);
  CHECK(access.unique_lookups == 3);
}

TEST_CASE("a table that the trace cannot describe is left as it was") {
  Spec spec = shop();
  spec.tables[1].features[1].batch_size = 4;
  const SpecProfile result = profiled("user,seen,bought,city\n1,2,3,\n1,2,3,\n", {}, spec);
  CHECK(result.spec.tables[1] == spec.tables[1]);
  CHECK(result.spec.tables[2] == spec.tables[2]);
  REQUIRE(result.warnings.size() == 2);
  CHECK_THAT(result.warnings[0], mentions("own batch size: item"));
  CHECK_THAT(result.warnings[1], mentions("no id for it: city"));
}

TEST_CASE("a trace that does not fit its spec is refused") {
  CHECK_THROWS_WITH(profiled("a,b\n1,2\n"), mentions("no column named \"user\""));
  CHECK_THROWS_WITH(profiled("user,seen\n1,2\n"), mentions("table \"item\": it lacks bought"));
  CHECK_THROWS_WITH(profiled("user\n1\n"), mentions("1 sample, fewer than one global batch of 2"));
  CHECK_THROWS_WITH(profiled("user\n1\n10\n"), mentions("line 3: id 10 is outside"));
  CHECK_THROWS_WITH(profiled(kLog, {{"usr", "1"}}), mentions("no feature \"usr\""));
  CHECK_THROWS_WITH(profiled(kLog, {{"city", "town"}}), mentions("no column \"town\""));
  CHECK_THROWS_WITH(profiled(kLog, {{"user", "1"}, {"user", "2"}}), mentions("two columns"));
  CHECK_THROWS_WITH(profiled(kLog, {{"*", "1-3"}}), mentions("range of 4 positions"));
}

TEST_CASE("progress is reported, and can cancel") {
  const testing::ScratchFolder folder;
  std::vector<std::int64_t> seen;
  const auto stop = [&](std::int64_t samples, std::optional<double>) {
    seen.push_back(samples);
    return false;
  };
  CHECK_THROWS_AS(profile_spec(folder.write("log.csv", kLog), shop(), {}, {}, {.progress = stop}),
                  Cancelled);
  CHECK(seen == std::vector<std::int64_t>{5});
}

TEST_CASE("samples that are reordered on disk give the profile of those reordered in memory") {
  std::string log = "visit,user,seen,bought\n";
  for (int i = 0; i < 3000; ++i) {
    log += std::to_string(i * i % 701) + "," + std::to_string(i % 7) + ",";
    for (int k = 0; k < (i == 1500 ? 900 : i % 3); ++k) log += std::to_string((i + k) % 97) + "|";
    log += ",\n";
  }
  const testing::ScratchFolder folder;
  const auto path = folder.write("log.csv", log);
  SampleOrder order = GENERATE(SampleOrder{.shuffle = true}, SampleOrder{.group_by = "visit"},
                               SampleOrder{.shuffle = true, .group_by = "visit"});
  const Spec in_memory = profile_spec(path, shop(), {}, 20, {.order = order}).spec;
  CHECK(in_memory != profile_spec(path, shop(), {}, 20).spec);
  order.memory_bytes = 8000;
  CHECK(profile_spec(path, shop(), {}, 20, {.order = order}).spec == in_memory);
}

}  // namespace
}  // namespace rowstow
