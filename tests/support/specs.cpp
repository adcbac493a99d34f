#include "support/specs.hpp"

#include <cmath>
#include <random>

#include "rowstow/spec/error.hpp"

namespace rowstow::testing {
namespace {

class Draw {
 public:
  explicit Draw(std::uint64_t seed) : engine_(seed) {}

  int below(int count) { return static_cast<int>(engine_() % count); }
  bool one_in(int count) { return below(count) == 0; }
  double spread(double low, double high) { return low * std::pow(high / low, below(1000) / 999.0); }
  template <class Enum>
  Enum any() {
    return all_values<Enum>()[below(names_of(Enum{}).size())];
  }
  template <class Enum>
  std::vector<Enum> some() {
    std::vector<Enum> values;
    for (Enum value : all_values<Enum>()) {
      if (one_in(2)) values.push_back(value);
    }
    return values;
  }

 private:
  std::mt19937_64 engine_;
};

Constraints random_constraints(Draw& draw, int world_size) {
  Constraints constraints;
  if (draw.one_in(2)) constraints.min_partition = 32 << draw.below(2);
  if (draw.one_in(3)) constraints.sharding_types = draw.some<ShardingType>();
  if (draw.one_in(3)) constraints.compute_kernels = draw.some<ComputeKernel>();
  if (draw.one_in(4)) constraints.min_cache_load_factor = draw.spread(0.01, 0.2);
  if (draw.one_in(5)) constraints.cache_load_factor = draw.spread(0.2, 0.6);
  if (draw.one_in(8)) constraints.colocate = draw.one_in(2) ? "left" : "right";
  if (draw.one_in(6)) {
    for (int rank = 0; rank < world_size; ++rank) {
      if (!draw.one_in(3)) constraints.ranks.push_back(rank);
    }
  }
  return constraints;
}

Table random_table(Draw& draw, int index, int world_size) {
  Table table{
      .name = "t" + std::to_string(index),
      .num_embeddings = draw.one_in(10) ? 1 + draw.below(5) : std::llround(draw.spread(1e5, 1e8)),
      .embedding_dim = std::array{8, 32, 64, 96, 128, 256}[draw.below(6)],
      .module = draw.one_in(4) ? "tower" : "",
      .data_type = draw.any<DataType>(),
      .pooling = draw.any<Pooling>(),
      .weighted = draw.one_in(5),
      .pooling_factor = draw.spread(0.3, 60),
      .constraints = random_constraints(draw, world_size)};
  if (draw.one_in(6)) {
    table.features = {{"a", draw.spread(1, 20)}, {"b", draw.spread(0.5, 5), 100}};
    table.pooling_factor = 1;
  }
  if (draw.one_in(8)) table.optimizer = Optimizer{.type = draw.any<OptimizerType>()};
  if (draw.one_in(4)) {  // a cliff, as when a scan only fits a large cache
    table.access =
        Access{.unique_lookups = std::min(200.0, static_cast<double>(table.num_embeddings)),
               .miss_curve = {{0, 1}, {0.3, 0.95}, {0.35, 0.1}, {1, 0}}};
  } else if (!draw.one_in(5)) {
    table.access = Access{.zipf = draw.spread(0.6, 1.4)};
  }
  return table;
}

Spec draw_spec(Draw& draw, const RandomSpecLimits& limits) {
  const int local = 1 + draw.below(limits.most_ranks_per_host);
  const int world = local * (1 + draw.below(limits.most_hosts));
  Spec spec = cluster(world, local, kGiB);
  spec.cost_model = limits.cost_model;
  spec.training.optimizer.type = draw.any<OptimizerType>();
  spec.training.pipeline = draw.one_in(2) ? Pipeline::kPrefetch : draw.any<Pipeline>();
  if (draw.one_in(4)) spec.training.comms = Comms{DataType::kFp16, DataType::kBf16};
  if (draw.one_in(3)) spec.training.dense_ms = draw.spread(0.01, 2);

  double bytes = 0;
  for (int i = 0, count = 1 + draw.below(limits.most_tables); i < count; ++i) {
    const Table& table = spec.tables.emplace_back(random_table(draw, i, world));
    bytes += static_cast<double>(table.num_embeddings * table.embedding_dim * 4);
  }
  const auto share = [&](double low, double high) {
    return 64 * kMiB + std::llround(bytes / world * draw.spread(low, high));
  };
  Topology& topology = spec.topology;
  topology.hbm = share(0.3, 5);
  topology.ddr_per_host.reset();
  if (draw.one_in(2)) {
    topology.ddr_per_rank = share(0.3, 8);
  } else {
    topology.ddr_per_host = local * share(0.3, 8);
  }
  if (world > 1 && draw.one_in(4)) {
    topology.devices.push_back({.ranks = {draw.below(world)}, .hbm = share(0.3, 5)});
    if (draw.one_in(2)) topology.devices[0].bandwidth.hbm = topology.bandwidth.hbm / 3;
  }
  return spec;
}

}  // namespace

Spec cluster(int world_size, int local_world_size, Bytes hbm) {
  Spec spec{.cost_model = CostModelKind::kTorchRec,
            .topology = make_topology("h100-80gb", world_size),
            .training = {.batch_size = 512}};
  spec.topology.local_world_size = local_world_size;
  spec.topology.full_host_size = 0;
  spec.topology.hbm = hbm;
  spec.topology.reserved_hbm = {};
  spec.topology.reserved_ddr = Reserve{};
  return spec;
}

Table table_of(const std::string& name, Bytes weights) {
  return {.name = name, .num_embeddings = weights / 512, .embedding_dim = 128};
}

Spec random_spec(std::uint64_t seed, const RandomSpecLimits& limits) {
  for (Draw draw(seed);;) {
    try {
      Spec spec = draw_spec(draw, limits);
      validate(spec);
      return spec;
    } catch (const InputError&) {
      // Its constraints contradict each other: draw again.
    }
  }
}

}  // namespace rowstow::testing
