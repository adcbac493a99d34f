#include <algorithm>
#include <sstream>

#include "rowstow/planner/internal/enumerator.hpp"
#include "rowstow/spec/io.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"
#include "support/specs.hpp"

using namespace rowstow;
using namespace rowstow::testing;
using enum TimeTerm;

namespace {

/// Holds one line of TorchRec's figures against the option that we enumerate for it.
void check_figures(const Spec& spec, const CostModel& model, const std::string& line) {
  std::istringstream fields(line);
  std::string name;
  std::string type;
  std::string kernel;
  ShardQuery query;
  int shards = 0;
  fields >> name >> type >> kernel >> query.cache_load_factor >> shards >> query.size.rows >>
      query.size.columns;
  query.table = std::ranges::find(spec.tables, name, &Table::name) - spec.tables.begin();

  const auto options = enumerate_options(spec, model, query.table);
  const auto option = std::ranges::find_if(options, [&](const ShardingOption& o) {
    return name_of(o.split.sharding_type) == type && name_of(o.split.compute_kernel) == kernel &&
           o.width == query.size.columns;
  });
  REQUIRE(option != options.end());
  CHECK(option->shard_count() == shards);
  CHECK(std::ranges::count(option->runs, query.size.rows, &RowRun::rows) == 1);

  query.split = option->split;
  const Cost cost = model.shard_cost(query);
  for (TimeTerm term : {kLookup, kForwardComms, kUpdate, kBackwardComms, kPrefetch}) {
    double ms = -1;
    fields >> ms;
    CHECK(std::abs(cost[term] - ms) <= 1e-9 * ms);
  }
  Bytes hbm = -1;
  Bytes ddr = -1;
  fields >> hbm >> ddr;
  // What fits by FBGEMM's memory must also fit by TorchRec's estimate.
  const Load load = model.load_of(cost);
  CHECK(load.hbm >= hbm);
  CHECK(load.ddr >= ddr);
  if (spec.tables[query.table].data_type == DataType::kFp32) CHECK(load.ddr == ddr);
}

}  // namespace

TEST_CASE("the torchrec model gives TorchRec's times, and at least its memory") {
  const std::string name = GENERATE("one_host", "two_hosts", "three_hosts", "precisions");
  Spec spec = load_spec(source_path("tests/data/torchrec_estimates/" + name + ".json"));
  for (Table& table : spec.tables) {  // asks for replicas too
    const auto kernels = all_values<ComputeKernel>();
    table.constraints.compute_kernels.assign(kernels.begin(), kernels.end());
  }
  const auto model = make_cost_model(spec);
  std::istringstream lines(
      read_text(source_path("tests/data/torchrec_estimates/" + name + ".txt")));
  int checked = 0;
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with('#')) continue;
    INFO(name << ": " << line);
    check_figures(spec, *model, line);
    ++checked;
  }
  CHECK(checked >= 86);
}

TEST_CASE("every legal column width is enumerated") {
  Spec spec = cluster(2, 2, kGiB);
  spec.tables = {{.name = "t",
                  .num_embeddings = 9,
                  .embedding_dim = 120,
                  .constraints = {{ShardingType::kColumnWise}, {ComputeKernel::kFused}, 12}}};
  std::vector<std::int64_t> widths;
  for (const auto& option : enumerate_options(spec, *make_cost_model(spec), 0))
    widths.push_back(option.width);
  CHECK(widths == std::vector<std::int64_t>{120, 60, 40, 24, 20, 12});
}

TEST_CASE("inference has no backward pass and no optimizer state; a CPU rank has no HBM") {
  Spec spec = cluster(2, 2, kGiB);
  spec.tables = {table_of("t", kGiB)};
  spec.training.optimizer.type = OptimizerType::kNone;
  spec.topology.compute_device = ComputeDevice::kCpu;
  const Cost cost = make_cost_model(spec)->shard_cost({.size = {kGiB / 512, 128}});
  CHECK(cost[kLookup] > 0);
  CHECK(cost[kUpdate] + cost[kBackwardComms] == 0);
  CHECK(cost.memory == MemoryBytes{.host = {.weights = kGiB}});
}
