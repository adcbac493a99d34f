// What a spec states and what it leaves to a preset, through settings and through saving.

#include <nlohmann/json.hpp>

#include "rowstow/spec/io.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"

using namespace rowstow;
using namespace rowstow::testing;

namespace {

constexpr const char* kShop = R"({"description": "shop",
  "topology": {"hardware": "h100-80gb", "world_size": 16},
  "training": {"global_batch_size": 4096, "optimizer": "sgd", "dense_ms": 6},
  "defaults": {"embedding_dim": 16},
  "tables": [{"name": "a", "num_embeddings": "2M"},
             {"name": "b", "num_embeddings": 9, "features": [{"name": "f", "batch_size": 50}]}]})";

Spec shop(std::vector<std::string> settings = {}) {
  return parse_spec(kShop, {std::move(settings)});
}

}  // namespace

TEST_CASE("a saved spec holds what was stated and what changed, and nothing else") {
  Spec spec = shop();
  spec.tables[0].access = Access{.zipf = 1.5};
  auto expected = nlohmann::json::parse(kShop);
  expected["version"] = 1;
  expected["tables"][0]["access"] = {{"zipf", 1.5}};
  CHECK(nlohmann::json::parse(to_stated_json(spec)) == expected);
}

TEST_CASE("a preset's figure follows the hardware after a save, and a stated one stays") {
  const bool stated = GENERATE(false, true);
  Spec spec = stated ? shop({"topology.ddr_per_host=2TiB"}) : shop();
  if (!stated && GENERATE(false, true)) spec.origin = {};
  const Spec saved = parse_spec(to_stated_json(spec), {{"topology.hardware=a10-24gb"}});
  CHECK(saved.topology.ddr_per_host == (stated ? 2048 : 512) * kGiB);
  CHECK(saved.topology.local_world_size == 4);
}

TEST_CASE("a saved spec carries a preset's file as a preset") {
  const ScratchFolder folder;
  folder.write("own.json", read_text(source_path("configs/hardware/a10-24gb.json")));
  const Spec spec = load_spec(folder.write("spec.json", kShop), {{"topology.hardware=own.json"}});
  CHECK(parse_spec(to_stated_json(spec)) == spec);
  CHECK(parse_spec(to_stated_json(spec), {{"topology.hardware=h100-80gb"}}).topology ==
        shop().topology);
}

TEST_CASE("dense_ms and a feature's batch scale from where they were stated") {
  const auto dense_ms = [](std::vector<std::string> settings) {
    const Spec spec = shop(std::move(settings));
    CHECK(parse_spec(to_stated_json(spec)) == spec);
    return spec.training.dense_ms;
  };
  CHECK(dense_ms({"topology.world_size=8"}) == 12);
  CHECK(dense_ms({"topology.hardware=a100-80gb"}) == Approx(6 * 989.0 / 312));
  CHECK(dense_ms({"topology.hbm_bandwidth=x2"}) == 6);
  CHECK(dense_ms({"training.dense_ms=5", "topology.world_size=8"}) == 10);
  CHECK(dense_ms({"topology.world_size=8", "training.dense_ms=5"}) == 5);
  CHECK(dense_ms({"topology.world_size=8", "training.dense_ms=x2"}) == 24);
  CHECK(shop({"topology.world_size=8"}).tables[1].features[0].batch_size == 100);
  CHECK(with_settings(shop({"topology.world_size=8"}), {"topology.world_size=16"}) == shop());
}

TEST_CASE("dense_ms belongs to the first valid spec, if the file needs mending") {
  std::string broken = kShop;
  broken.replace(broken.find("\"2M\""), 4, "0");
  std::vector<std::string> settings(40, "training.id_headroom=2");
  settings.insert(settings.end(), {"tables[a].num_embeddings=5", "topology.world_size=8"});
  CHECK(parse_spec(broken, {settings}).training.dense_ms == 12);
}

TEST_CASE("host memory has a reserve") {
  const auto usable = [](std::vector<std::string> settings) {
    return usable_ddr(shop(std::move(settings)).topology, 0);
  };
  CHECK(usable({"topology.ddr_per_host=100GiB"}) == 95 * kGiB);
  CHECK(usable({"topology.ddr_per_host=100GiB", "topology.reserved_ddr=25%"}) == 75 * kGiB);
  CHECK(usable({"topology.ddr_per_host=100GiB", "topology.reserved_ddr=200GiB"}) == 0);
  CHECK(usable({"topology.ddr_per_rank=10GiB"}) == 10 * kGiB);
  CHECK(usable({"topology.ddr_per_rank=10GiB", "topology.reserved_ddr=16GiB"}) == 8 * kGiB);
  CHECK_THROWS_WITH(shop({"topology.reserved_ddr=64"}), mentions("needs a unit"));
  CHECK_THROWS_WITH(shop({"topology.reserved_ddr=100%"}), mentions("reserved_ddr"));
}

TEST_CASE("NVLink domains are equal, and hold whole hosts") {
  const auto [world, domain] = GENERATE(
      table<int, int>({{2, 2}, {8, 8}, {72, 72}, {76, 4}, {128, 64}, {144, 72}, {192, 64}}));
  const Topology topology = make_topology("gb200-nvl72", world);
  CHECK(topology.domain_size() == domain);
  CHECK(topology.local_world_size == std::min(world, 4));
  CHECK_THROWS_WITH(shop({"topology.nvlink_domain_size=12"}), mentions("multiple"));
  CHECK_THROWS_WITH(shop({"topology.nvlink_domain_size=2"}), mentions("nvlink_domain_size"));
}

TEST_CASE("training.dense replaces dense_ms, and needs the card's peak") {
  const std::string dense = R"(training.dense={"flops_per_sample": 1e8, "parameters": "16M"})";
  CHECK(shop({dense}).training.dense == Dense{1e8, 16'000'000});
  CHECK(parse_spec(to_json(shop({dense}))) == shop({dense}));
  CHECK_THROWS_WITH(shop({dense, "topology.peak_flops=0"}), mentions("peak_flops"));
  CHECK_THROWS_WITH(shop({"topology.peak_flops=989"}), mentions("not TFLOP/s"));
  Spec both = shop({dense});
  both.training.dense_ms = 1;
  CHECK_THROWS_WITH(validate(both), mentions("excludes"));
}
