#include <fmt/format.h>

#include <filesystem>

#include "rowstow/spec/error.hpp"
#include "rowstow/spec/io.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"
#include "support/specs.hpp"

using namespace rowstow;
using namespace rowstow::testing;

namespace {

constexpr const char* kTable = R"("name": "t", "num_embeddings": 1000, "embedding_dim": 8)";

std::string spec_text(const std::string& table = kTable, const std::string& top = "",
                      const std::string& topology = "") {
  return fmt::format(R"({{{} "topology": {{"hardware": "h100-80gb", "world_size": 4 {}}},
    "training": {{"batch_size": 64, "optimizer": "sgd"}}, "tables": [{{{}}}]}})",
                     top, topology, table);
}

std::string with_field(const std::string& field) { return spec_text(kTable + (", " + field)); }

/// The message and the hint.
std::string refusal(const std::string& text) {
  try {
    parse_spec(text, {}, "my.json");
  } catch (const InputError& error) {
    return error.what() + (" | " + error.hint());
  }
  return "accepted";
}

}  // namespace

TEST_CASE("units") {
  CHECK(parse_bytes("80 GiB") == 80 * kGiB);
  CHECK(parse_bytes("80GB") == 80'000'000'000);
  CHECK(parse_bytes("1.5 tib") == 3 * kTiB / 2);
  CHECK(parse_rate("400 Gb/s") == 50e9);
  CHECK(parse_rate("35GB/s") == 35e9);
  CHECK(parse_count("40M") == 40'000'000);
  CHECK(parse_count("4e7") == 40'000'000);
  CHECK(parse_count("2.3B") == 2'300'000'000);
  for (const char* text : {"80 Gb", "80 G", "1,5 GiB", "GiB", "1e30 GiB", "nan", "0.15"}) {
    CHECK_THROWS_AS(parse_bytes(text), InputError);
  }
  CHECK_THROWS_AS(parse_rate("35"), InputError);
  CHECK_THROWS_AS(parse_rate("35 gb/s"), InputError);
  CHECK_THROWS_AS(parse_rate("2 tb/s"), InputError);
  CHECK_THROWS_AS(parse_count("500.000"), InputError);
  CHECK_THROWS_AS(parse_count("1.5"), InputError);
  CHECK(format_bytes(153'600'000'000) == "143.05 GiB");
}

TEST_CASE("a small memory needs its unit, and a share may stand in quotes") {
  const auto with = [](const char* field) { return parse_spec(spec_text(kTable, "", field)); };
  CHECK(with(R"(, "reserved_hbm": "0.15")").topology.reserved_hbm == Reserve{.share = 0.15});
  CHECK_THROWS_WITH(with(R"(, "reserved_hbm": 15)"), mentions("needs a unit"));
  CHECK_THROWS_WITH(with(R"(, "ddr_per_host": "512")"), mentions("needs a unit"));
  const Spec tiny = with(R"(, "ddr_per_host": "512 B")");
  CHECK(parse_spec(to_json(tiny)).topology.ddr_per_host == 512);
}

TEST_CASE("names are taken as TorchRec and PyTorch spell them") {
  const Spec base = parse_spec(spec_text(kTable));
  for (const std::string name : {"EmbOptimType.EXACT_ROWWISE_ADAGRAD", "RowWiseAdagrad"}) {
    CHECK(with_settings(base, {"training.optimizer=" + name}).training.optimizer.type ==
          OptimizerType::kRowwiseAdagrad);
  }
  CHECK(with_settings(base, {"tables.data_type=torch.bfloat16"}).tables[0].data_type ==
        DataType::kBf16);
  CHECK(with_settings(base, {"tables.data_type=float16"}).tables[0].data_type == DataType::kFp16);
}

TEST_CASE("brackets in a table's name are no pattern") {
  const Spec spec =
      parse_spec(spec_text(R"("name": "f[0]", "num_embeddings": 1, "embedding_dim": 4},
    {"name": "f0", "num_embeddings": 1, "embedding_dim": 4)"),
                 {{"tables[f[0]].num_embeddings=7"}});
  CHECK(spec.tables[0].num_embeddings == 7);
  CHECK(spec.tables[1].num_embeddings == 1);
}

TEST_CASE("a preset fills the topology, and the spec's own figures win") {
  std::vector<UsedDefault> defaults;
  const Spec spec =
      parse_spec(spec_text(kTable, "", R"(, "ddr_per_rank": "1 GiB")"), {{}, &defaults});
  CHECK(spec.topology.hbm == 81559 * kMiB);
  CHECK(spec.topology.local_world_size == 4);
  CHECK(spec.topology.ddr_per_rank == kGiB);
  CHECK_FALSE(spec.topology.ddr_per_host);
  CHECK(usable_hbm(spec, 0) == Approx(0.85 * 81559 * kMiB));
  const auto reserve = std::ranges::find(defaults, "reserved_hbm", &UsedDefault::key);
  CHECK((reserve != defaults.end() && reserve->value == "15%"));
  for (const std::string& name : preset_names()) {
    CHECK(make_topology(name, 16).bandwidth.inter_host > 0);
    CHECK_THAT(read_text(source_path("configs/hardware/" + name + ".json")),
               mentions("\"source\""));
  }
}

TEST_CASE("a preset file is found beside the spec") {
  const ScratchFolder folder;
  folder.write("mine.json", R"({"topology": {"hbm": "3 GiB", "ddr_per_host": "9 GiB",
    "hbm_bandwidth": "1 TB/s", "host_link_bandwidth": "9 GB/s", "intra_host_bandwidth": "9 GB/s"}})");
  const Spec spec =
      load_spec(folder.write("spec.json", spec_text()), {{"topology.hardware=mine.json"}});
  CHECK(spec.topology.hbm == 3 * kGiB);
  CHECK(parse_spec(to_json(spec)).topology.bandwidth == spec.topology.bandwidth);
}

TEST_CASE("a table's fields win over the defaults key by key") {
  const Table table =
      parse_spec(
          spec_text(
              R"("name": "t", "num_embeddings": 9, "pooling_factor": 3, "access": null,
         "constraints": {"min_partition": 8})",
              R"("defaults": {"embedding_dim": 16, "features": [{"name": "f"}], "access": {"zipf": 1},
         "constraints": {"min_partition": 4, "ranks": [1]}},)"))
          .tables.at(0);
  CHECK(table == Table{.name = "t",
                       .num_embeddings = 9,
                       .embedding_dim = 16,
                       .pooling_factor = 3,
                       .constraints = {.min_partition = 8, .ranks = {1}}});
}

TEST_CASE("a spec as people save it reads as the clean one") {
  const std::string clean = with_field(R"("data_type": "fp16")");
  std::string utf16 = "\xFF\xFE";
  for (char letter : clean) utf16 += {letter, '\0'};
  for (const std::string& text :
       {"\xEF\xBB\xBF" + clean, utf16, "// mine, }\r\n" + clean + "/* end */",
        with_field(R"("data_type": "FP16", /* , */)"),
        spec_text(
            R"("name": "t", "num_embeddings": "1K", "embedding_dim": 8.0, "data_type": "fp16")")}) {
    CHECK(parse_spec(text) == parse_spec(clean));
  }
  CHECK(parse_spec(spec_text(R"("name": "a\",]//", "num_embeddings": 1, "embedding_dim": 4)"))
            .tables[0]
            .name == "a\",]//");
}

TEST_CASE("bad input is refused with file, path, value and rule") {
  const auto sized = [](const char* rows, const char* width) {
    return spec_text(
        fmt::format(R"("name": "t", "num_embeddings": {}, "embedding_dim": {})", rows, width));
  };
  const std::vector<std::pair<std::string, std::string>> cases{
      {"{\n  \"a\": 1 2}", "my.json: line 2, column 10: malformed JSON"},
      {"", "my.json: empty"},
      {"[1]", "must be an object"},
      {std::string(100, '['), "nested deeper"},
      {with_field(R"("name": "u")"), "tables[0].name: the key appears twice"},
      {with_field(R"("poling_factor": 2)"),
       R"(tables[0].poling_factor = 2: unknown key | did you mean "pooling_factor"?)"},
      {with_field(std::string(R"("weighted": true}, {)") + kTable),
       R"(tables[1].name = "t": duplicate)"},
      {sized("0", "8"), "tables[0].num_embeddings = 0: must be at least 1"},
      {sized("9", "-8"), "tables[0].embedding_dim = -8: must be at least 1"},
      {sized("1e30", "8"), "tables[0].num_embeddings = 1e+30: too large"},
      {sized("18446744073709551615", "8"), "too large"},
      {sized("1e12", "65536"), "past the limit"},
      {sized("2.5", "8"), "must be a whole number"},
      {spec_text(R"("name": "t", "embedding_dim": 8)"), "tables[0].num_embeddings: is required"},
      {spec_text(kTable, R"("version": 2,)"), "version = 2: newer than this rowstow"},
      {spec_text(kTable, R"("defaults": {"pooling_factor": -1},)"), "defaults.pooling_factor = -1"},
      {spec_text(kTable, "", R"(, "local_world_size": 3)"),
       "must be a multiple of local_world_size"},
      {spec_text(kTable, "", R"(, "reserved_hbm": "90 GiB")"), "leaves nothing"},
      {spec_text(kTable, "", R"(, "hbm_bandwidth": 900)"), "a rate needs a unit"},
      {spec_text(kTable, "", R"(, "ddr_per_host": 1, "ddr_per_rank": 1)"),
       "cannot be given together"},
      {spec_text(kTable, "", R"(, "devices": [{"ranks": [4]}])"), "topology.devices[0].ranks = 4"},
      {with_field(R"("access": {"unique_lookups": 9, "miss_curve": [[0, 0.5], [1, 0.6]]})"),
       "tables[0].access.miss_curve[1] = [1, 0.6]: a larger cache cannot miss more"},
      {with_field(R"("constraints": {"cache_load_factor": 0.1, "min_cache_load_factor": 0.2})"),
       "below min_cache_load_factor"},
      {with_field(R"("constraints": {"sharding_types": ["row_wise"], "colocate": "x"})"),
       "colocate keeps the table on one"},
      {with_field(R"("constraints": {"compute_kernels": ["dense"], "ranks": [0]})"),
       "no sharding type is left"},
      {with_field(
           R"("constraints": {"colocate": "x", "ranks": [0]}}, {"name": "u", "num_embeddings": 1,
         "embedding_dim": 4, "constraints": {"colocate": "x", "ranks": [1]})"),
       "no rank in common"}};
  for (const auto& [text, expected] : cases) CHECK_THAT(refusal(text), mentions(expected));
}

TEST_CASE("a saved spec loads as it was") {
  for (int seed = 0; seed < 100; ++seed) {
    const Spec spec = random_spec(seed);
    REQUIRE(parse_spec(to_json(spec)) == spec);
  }
}

TEST_CASE("plans") {
  const Plan plan{CostModelKind::kNative,
                  Estimate{2, 1},
                  SearchRecord{"auto", {{0, 2.5}, {7, {}}}},
                  {{"t",
                    "m",
                    ShardingType::kRowWise,
                    ComputeKernel::kFusedUvmCaching,
                    0.1,
                    RowOrder::kScrambled,
                    {{1, {0, 0}, {5, 8}}, {0, {5, 0}, {4, 8}}}}}};
  CHECK(parse_plan(to_json(plan)) == plan);
  CHECK_THAT(to_json(plan), mentions("\"requires\""));
  REQUIRE(shards_on_rank(plan, 0).size() == 1);
  CHECK(shards_on_rank(plan, 0)[0].shard->offset.rows == 5);
  CHECK(parse_plan(R"({"version": 1, "tables": [], "novel": 1, "search": {"seconds": 2}})") ==
        Plan{});
  CHECK_THROWS_WITH(parse_plan(R"({"version": 1, "requires": ["warp"], "tables": []})"),
                    mentions("warp"));
  CHECK_THROWS_WITH(parse_plan(spec_text()), mentions("this is a spec"));
}

TEST_CASE("a file is replaced whole, through a link, and a failure leaves nothing") {
  namespace fs = std::filesystem;
  const ScratchFolder folder;
  fs::create_symlink(folder.write("real.json", "old"), folder.path("link.json"));
  save_plan({}, folder.path("link.json"));
  CHECK(load_plan(folder.path("real.json")) == Plan{});
  CHECK_THROWS_AS(save_plan({}, folder.path("missing/plan.json")), EnvironmentError);
  CHECK_THROWS_AS(save_plan({}, "/dev/full"), EnvironmentError);
  CHECK(std::distance(fs::directory_iterator(folder.path()), {}) == 2);
}
