#include <algorithm>

#include "rowstow/cost_model/miss_curve.hpp"
#include "rowstow/planner/diff.hpp"
#include "rowstow/planner/whatif.hpp"
#include "rowstow/spec/capacity.hpp"
#include "rowstow/spec/internal/placement_check.hpp"
#include "support/catch.hpp"

using namespace rowstow;

namespace {

/// 4.8 GiB of weights, on four devices of 4 GiB.
Spec hashed_users(std::vector<std::string> settings = {}) {
  return parse_spec(R"({
    "topology": {"hardware": "h100-80gb", "world_size": 4, "hbm": "4 GiB", "reserved_hbm": 0},
    "training": {"batch_size": 4096, "optimizer": "sgd"},
    "defaults": {"num_embeddings": 10000000, "embedding_dim": 128, "access": {"zipf": 1.05}},
    "tables": [{"name": "user", "hashing": {}, "constraints": {"compute_kernels": ["fused"]}}]})",
                    {std::move(settings)});
}

Plan keys_cut_at(std::int64_t row, std::int64_t rows = 10'000'000) {
  return {.tables = {{.name = "user",
                      .sharding_type = ShardingType::kRowWise,
                      .shards = {{0, {0, 0}, {row, 128}}, {1, {row, 0}, {rows - row, 128}}}}}};
}

MissCurve curve_under(std::vector<std::string> settings) {
  const Spec spec = hashed_users(std::move(settings));
  return miss_curve(spec, spec.tables[0]);
}

constexpr const char* kMeasured =
    R"(tables.access={"unique_lookups": 9000, "miss_curve": [[0, 1], [0.1, 0.4], [1, 0]]})";

}  // namespace

TEST_CASE("a hashing block is written as it was read, and checked") {
  const Spec spec =
      hashed_users({"tables.hashing.admit_after=3", "tables.hashing.half_life=7",
                    "tables.hashing.evict_by=frequency", "tables.padding_idx=-99999999",
                    "tables.hashing.bucket_rows=64", "tables.hashing.expected_keys=2B"});
  CHECK(spec.tables[0].hashing == Hashing{3, KeyEviction::kFrequency, 7, 64, 2'000'000'000});
  CHECK(parse_spec(to_json(spec)) == spec);
  CHECK(parse_spec(to_stated_json(spec)) == spec);
  for (const std::string setting : {"admit_after=0", "half_life=0", "bucket_rows=16",
                                    "bucket_rows=1000", "evict_by=scores", "expected_keys=0"}) {
    CHECK_THROWS_WITH(hashed_users({"tables.hashing." + setting}),
                      mentions("hashing." + setting.substr(0, setting.find('='))));
  }
  CHECK_THROWS_WITH(hashed_users({"cost_model=torchrec"}), mentions("only rowstow's own runtime"));
  CHECK_THROWS_WITH(hashed_users({"tables.pruning.physical_rows=9"}), mentions("both hashed and"));
  CHECK_THROWS_WITH(hashed_users({"tables.hashing.expected_keys=10", kMeasured}),
                    mentions("more distinct keys than the 10"));
}

TEST_CASE("hashed rows are cut between buckets, in their own order") {
  const Spec spec = hashed_users();
  const PlanResult result = plan(spec, {.search = {.effort = 0.1}});
  REQUIRE(result.found());
  CHECK(result.evaluation.notes.empty());
  Plan placed = keys_cut_at(5'120'000);
  CHECK(placement_faults(spec, placed).empty());
  CHECK_THAT(placement_faults(spec, keys_cut_at(5'000'000)).at(0),
             mentions("multiples of hashing.bucket_rows"));
  placed.tables[0].row_order = RowOrder::kScrambled;
  CHECK_THAT(placement_faults(spec, placed).at(0), mentions("must be identity"));
}

TEST_CASE("keys take memory and time, and spread evenly") {
  const Plan placed = keys_cut_at(5'120'000);
  const auto rated = [&](std::vector<std::string> settings) {
    return check(hashed_users(std::move(settings)), placed);
  };
  CHECK(rated({}).ranks[0].cost.memory.hbm.keys == Approx(17 * 5'120'000).epsilon(1e-3));
  CHECK(rated({"tables.hashing.admit_after=2"}).ranks[0].cost.memory.hbm.keys ==
        Approx(34 * 5'120'000).epsilon(1e-3));

  const auto input_ms = [&](const char* setting) {
    return rated({"tables.access=null", setting}).tables[0].cost[TimeTerm::kInput];
  };
  CHECK(input_ms("tables.hashing={}") > input_ms("tables.hashing=null"));
  // Keys that come back must evict others.
  CHECK(input_ms("tables.hashing.expected_keys=1B") > 1.2 * input_ms("tables.hashing={}"));

  const Evaluation even = rated({});
  CHECK(even.ranks[0].cost[TimeTerm::kUpdate] ==
        Approx(even.ranks[1].cost[TimeTerm::kUpdate]).epsilon(0.2));
}

TEST_CASE("more capacity invents no keys, and less loses some") {
  const std::string access = GENERATE(as<std::string>{}, "tables.access.zipf=0.9", kMeasured);
  const std::string path = GENERATE("tables[user]", "defaults");
  const MissCurve today = curve_under({access});
  const MissCurve roomy = curve_under({access, path + ".num_embeddings=x4"});
  const MissCurve tight = curve_under({access, path + ".num_embeddings=x0.25"});
  CHECK(roomy.unique_lookups() == today.unique_lookups());
  CHECK(tight.unique_lookups() == today.unique_lookups());
  // A cache of as many rows misses as much.
  CHECK(roomy.misses(0.025) == Approx(today.misses(0.1)));
  CHECK(tight.misses(0.4) == Approx(today.misses(0.1)));
  CHECK(today.misses(0.9) == 0);
  CHECK(tight.misses(1) == Approx(today.misses(0.25)));

  const Spec spec = hashed_users({access, path + ".num_embeddings=x0.25"});
  const Evaluation rated = check(spec, keys_cut_at(1'024'000, 2'500'000));
  const KeyEstimate keys = rated.tables.at(0).keys.value_or(KeyEstimate{});
  CHECK(keys.expected_keys == 9'000'000);
  CHECK(keys.lost_share == Approx(1 - 2.5 / 9));
  CHECK(keys.lost_share_of_batch == Approx(today.miss_share(0.25)));
  CHECK(keys.suggested_capacity == 10'000'000);
  CHECK_THAT(rated.notes.at(0), mentions("user (72.2% of 9000000 keys"));
  CHECK(parse_spec(to_stated_json(spec)) == spec);
}

TEST_CASE("a suggested capacity is at most 90% full, and allows for small buckets") {
  for (const std::int64_t keys : {1, 9, 10, 57, 1000, 90'000, 123'456'789}) {
    const std::int64_t capacity = suggested_capacity(keys, 1024);
    CHECK(10 * keys <= 9 * capacity);
    CHECK(capacity <= keys * 5 / 4 + 1);
  }
  CHECK(suggested_capacity(90'000, 32) > 130'000);
}

TEST_CASE("a sweep of the capacity shows the keys that are lost, and can limit them") {
  const Study study = whatif(
      hashed_users(),
      {.vary = {"tables[user].num_embeddings=x0.45,x1,x2,x9"}, .effort = 0, .max_lost_keys = 1});
  REQUIRE(study.scenarios.size() == 4);
  CHECK(study.scenarios[0].feasible());
  CHECK_THAT(study.scenarios[0].failure, mentions("50% of the keys of user lose their rows"));
  CHECK(study.scenarios[1].passes());
  CHECK(study.scenarios[2].lost_key_share() == 0.0);
  CHECK(id_count(study.scenarios[2].spec.tables[0]) == 9'000'000);
  CHECK_FALSE(study.scenarios[3].feasible());
}

TEST_CASE("keys grow with the model, and not with a capacity alone") {
  const auto grown = [](const std::string& path, const std::string& setting = "description=x") {
    const Study study = whatif(hashed_users({setting}), {.find = Goal::kMaxGrowth,
                                                         .grow = path,
                                                         .effort = 0,
                                                         .confidence = false,
                                                         .max_lost_keys = 1});
    const Answer& answer = study.answers.at(0);
    REQUIRE(answer.best);
    const Table& table = study.scenarios[answer.best.value_or(0)].spec.tables[0];
    return std::pair(table.num_embeddings / 1e7, id_count(table) / 1e7);
  };
  const auto [rows, keys] = grown(Question().grow);
  CHECK(rows > 3);
  CHECK(keys == Approx(0.9 * rows));
  // From a capacity that is too small, the search goes up.
  const auto [more_rows, same_keys] =
      grown("tables[user].num_embeddings", "tables.hashing.expected_keys=20M");
  CHECK(more_rows == Approx(rows).epsilon(0.02));
  CHECK(same_keys == 2);
  const auto [same_rows, more_keys] = grown("tables[user].hashing.expected_keys");
  CHECK(same_rows == 1);
  CHECK(more_keys == Approx(0.98).margin(0.015));

  const Study years = whatif(hashed_users(), {.effort = 0, .yearly_growth = 50, .years = 1});
  CHECK(id_count(years.scenarios.at(1).spec.tables[0]) == 13'500'000);
}

TEST_CASE("spare capacity is offered as a fix, and lost keys never are") {
  const auto fixes = [](const char* keys) {
    const Spec spec = hashed_users({"tables.num_embeddings=50M", keys});
    std::string settings;
    for (const Fix& fix : plan(spec, {.search = {.effort = 0}}).diagnosis.fixes)
      settings += fix.settings.at(0) + ' ';
    return settings;
  };
  CHECK_THAT(fixes("tables.hashing.expected_keys=9M"),
             mentions("tables[user].num_embeddings=10000000 "));
  CHECK_THAT(fixes("tables.hashing.expected_keys=45M"),
             mentions("compute_kernels") && !mentions("num_embeddings"));
}

TEST_CASE("keys stay on their ranks when each block's capacity doubles") {
  const Spec before = hashed_users(), after = hashed_users({"tables.num_embeddings=x2"});
  const Movement movement =
      diff(before, keys_cut_at(5'120'000), after, keys_cut_at(10'240'000, 20'000'000)).movement;
  CHECK(movement.moved == 0);
  CHECK(movement.created == Bytes{10'000'000} * 512);
}
