#include "rowstow/spec/error.hpp"
#include "rowstow/spec/io.hpp"
#include "support/catch.hpp"

using namespace rowstow;

namespace {

Spec edited(const std::vector<std::string>& settings) {
  return parse_spec(R"({
    "topology": {"hardware": "a100-80gb", "world_size": 4, "hbm": "10 GiB"},
    "training": {"batch_size": 64, "optimizer": "adam"},
    "defaults": {"embedding_dim": 8},
    "tables": [
      {"name": "user_id", "num_embeddings": "1K",
       "access": {"unique_lookups": 100, "miss_curve": [[0, 1], [1, 0]]}},
      {"name": "user_tags", "num_embeddings": 10, "features": [{"name": "a"}, {"name": "b", "pooling_factor": 3}]},
      {"name": "item", "num_embeddings": 7}]})",
                    {settings});
}

}  // namespace

TEST_CASE("a setting multiplies a figure wherever it came from") {
  const Spec spec =
      edited({"tables[user*].num_embeddings=x2", "tables[item].embedding_dim=x1.5",
              "topology.host_link_bandwidth=x0.5", "tables[user_tags].pooling_factor=x2",
              "training.global_batch_size=x4"});
  CHECK(spec.tables[0].num_embeddings == 2000);
  CHECK(spec.tables[2].num_embeddings == 7);
  CHECK(spec.tables[2].embedding_dim == 12);
  CHECK(spec.tables[1].features[1].pooling_factor == 6);
  CHECK(spec.topology.bandwidth.host_link == 11e9);
  CHECK(batch_per_rank(spec) == 256);
}

TEST_CASE("defaults are worked out after the settings") {
  CHECK(edited({"topology.world_size=16"}).topology.local_world_size == 8);
  CHECK(edited({"training.optimizer.learning_rate=0.5"}).training.optimizer ==
        Optimizer{.type = OptimizerType::kAdam, .learning_rate = 0.5});
}

TEST_CASE("another preset replaces the spec's device figures, but not other settings") {
  CHECK(edited({"topology.hardware=h200-141gb"}).topology.hbm == 143771 * kMiB);
  CHECK(edited({"topology.hbm=5GiB", "topology.hardware=h200-141gb"}).topology.hbm == 5 * kGiB);

  const Spec calibrated = edited({"topology.timing.step_us=12345"});
  REQUIRE(calibrated.topology.timing.step_us == 12345);
  CHECK(with_settings(calibrated, {"topology.hardware=h200-141gb"}).topology.timing ==
        make_topology("h200-141gb", 4).timing);
}

TEST_CASE("a miss curve remembers the size at which it was taken") {
  const Spec spec = with_settings(edited({"topology.world_size=8", "tables[0].num_embeddings=50"}),
                                  {"training.batch_size=x2"});
  const Access access = spec.tables[0].access.value_or(Access{});
  CHECK(access.global_batch_size == 256);
  CHECK(access.num_embeddings == 1000);
  CHECK_FALSE(access.pooling_factor);
}

TEST_CASE("a bad setting is refused") {
  CHECK_THROWS_WITH(edited({"topology.world_size"}), mentions("is not a setting"));
  CHECK_THROWS_WITH(edited({"topology.wrold_size=2"}), mentions("unknown key"));
  CHECK_THROWS_WITH(edited({"tables[nobody].embedding_dim=4"}), mentions("matches no table"));
  CHECK_THROWS_WITH(edited({"training.optimizer=x2"}), mentions("no number to multiply"));
  CHECK_THROWS_WITH(edited({"topology.world_size.deep=2"}), mentions("not a field"));
}
