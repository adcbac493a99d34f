#include "cases.hpp"

#include <algorithm>
#include <random>

namespace rowstow::testing {
namespace {

using std::int64_t;

struct Dice {
  int below(int64_t count) { return static_cast<int>(engine() % count); }
  bool one_in(int count) { return below(count) == 0; }
  template <class Value>
  Value pick(std::initializer_list<Value> values) {
    return values.begin()[below(std::ssize(values))];
  }
  DataType data_type() { return static_cast<DataType>(below(3)); }

  std::mt19937_64 engine;
};

Optimizer random_optimizer(Dice& dice) {
  Optimizer optimizer{static_cast<OptimizerType>(dice.below(dice.one_in(3) ? 5 : 4)), 0.05};
  if (optimizer.type != OptimizerType::kNone) optimizer.weight_decay = dice.pick({0.0, 0.02});
  if (optimizer.type == OptimizerType::kAdagrad ||
      optimizer.type == OptimizerType::kRowwiseAdagrad) {
    optimizer.initial_accumulator_value = dice.pick({0.0, 0.1});
  }
  if (optimizer.type == OptimizerType::kRowwiseAdagrad && dice.one_in(2)) {
    optimizer.weight_decay_mode = WeightDecayMode::kDecoupled;
  }
  return optimizer;
}

Table random_table(Dice& dice, int index) {
  Table table{.name = "t" + std::to_string(9 - index),
              .num_embeddings = dice.pick({1, 3, 40, 150, 333, 700}),
              .embedding_dim = dice.pick({1, 3, 4, 8, 10, 16, 36, 130}),
              .module = dice.one_in(4) ? "tower" : "",
              .data_type = dice.one_in(2) ? DataType::kFp32 : dice.data_type(),
              .pooling = static_cast<Pooling>(dice.below(3)),
              .weighted = dice.one_in(4),
              .pooling_factor = dice.pick({0.5, 1.0, 3.0})};
  if (dice.one_in(4)) table.output_data_type = dice.data_type();
  if (dice.one_in(2)) table.max_pooling_factor = 6;
  if (dice.one_in(3)) table.optimizer = random_optimizer(dice);
  if (dice.one_in(3)) {
    table.features = {{table.name + "_b", 2}, {table.name + "_a", 1}};
    if (dice.one_in(2)) table.features.push_back({table.name + "_c", dice.pick({0.0, 1.0})});
    if (dice.one_in(2)) table.features[dice.below(2)].batch_size = dice.pick({1, 5, 20});
    for (Feature& feature : table.features) {
      if (dice.one_in(2)) feature.pooling = static_cast<Pooling>(dice.below(3));
    }
  } else if (dice.one_in(16)) {
    table.pooling_factor = 0;
  }
  if (dice.one_in(3)) table.padding_idx = dice.pick({0, 0, -1});
  return table;
}

Pruning random_pruning(Dice& dice, int64_t ids) {
  const int interval = dice.pick({1, 2, 3, 5});
  return {std::max<int64_t>(ids * dice.pick({1, 3, 9, 10}) / 10, 1),
          interval,
          1 + dice.below(std::min(interval, 2)),
          dice.pick({0.0, 0.5, 0.9, 1.0}),
          static_cast<EvictBy>(dice.below(2)),
          dice.one_in(3),
          dice.pick({2, 5, 16, 256})};
}

void make_hashed(Dice& dice, Table& table) {
  table.hashing = {dice.pick({1, 1, 2, 3}), static_cast<KeyEviction>(dice.below(2)),
                   dice.pick({1, 3, 10000}), dice.pick({32, 64, 128})};
}

/// Cut points from 0 to `size`.
std::vector<int64_t> random_cuts(Dice& dice, int64_t size, int parts, bool may_be_empty) {
  std::vector<int64_t> cuts{0, size};
  while (std::ssize(cuts) <= parts) cuts.push_back(dice.below(size + 1));
  std::ranges::sort(cuts);
  if (!may_be_empty) cuts.erase(std::unique(cuts.begin(), cuts.end()), cuts.end());
  return cuts;
}

TablePlan random_placement(Dice& dice, const Topology& topology, const Table& table) {
  using enum ShardingType;
  const auto type = static_cast<ShardingType>(dice.below(7));
  if (type == kDataParallel && table.pruning) return random_placement(dice, topology, table);
  TablePlan plan{table.name, table.module, type, ComputeKernel::kDense};
  if (type == kDataParallel) {
    for (int rank = 0; rank < topology.world_size; ++rank) {
      plan.shards.push_back({rank, {}, {table.num_embeddings, table.embedding_dim}});
    }
    return plan;
  }
  plan.compute_kernel = topology.compute_device == ComputeDevice::kCpu
                            ? ComputeKernel::kFused
                            : static_cast<ComputeKernel>(std::min(1 + dice.below(4), 3));
  if (plan.compute_kernel == ComputeKernel::kFusedUvmCaching) {
    plan.cache_load_factor = dice.pick({0.001, 0.2, 0.9});
  }
  if (dice.one_in(2) && !maps_ids(table)) plan.row_order = RowOrder::kScrambled;
  const bool by_row = type == kRowWise || type == kTableRowWise || type == kGridShard;
  const bool by_column = type == kColumnWise || type == kTableColumnWise || type == kGridShard;
  const bool one_host = type == kTableRowWise || type == kTableColumnWise;
  const int ranks = one_host ? topology.local_world_size : topology.world_size;
  const int first = one_host ? dice.below(topology.host_count()) * ranks : 0;
  auto rows = random_cuts(dice, physical_rows(table), by_row ? 2 + dice.below(ranks) : 1, true);
  for (int64_t& cut : rows) {
    if (cut < rows.back()) cut -= cut % row_unit(table);
  }
  const auto columns =
      random_cuts(dice, table.embedding_dim, by_column ? 2 + dice.below(2) : 1, false);
  for (std::size_t c = 1; c < columns.size(); ++c) {
    for (std::size_t r = 1; r < rows.size(); ++r) {
      plan.shards.push_back({first + dice.below(ranks),
                             {rows[r - 1], columns[c - 1]},
                             {rows[r] - rows[r - 1], columns[c] - columns[c - 1]}});
    }
  }
  return plan;
}

}  // namespace

Spec spec_of(std::vector<Table> tables, int64_t batch, OptimizerType optimizer, int ranks) {
  static const Topology kPreset = make_topology("h100-80gb", 16);
  Spec spec{.topology = kPreset, .tables = std::move(tables)};
  spec.topology.world_size = spec.topology.local_world_size = ranks;
  spec.training = {.batch_size = batch, .optimizer = {optimizer, 0.05}};
  return spec;
}

Table small_table(const std::string& name, int64_t rows, int64_t columns, double most_ids) {
  return {.name = name,
          .num_embeddings = rows,
          .embedding_dim = columns,
          .pooling_factor = most_ids / 2,
          .max_pooling_factor = most_ids};
}

Case on_one_rank(const Spec& spec, ComputeKernel kernel, double load_factor) {
  Case result{spec};
  for (const Table& table : spec.tables) {
    TablePlan& plan = result.plan.tables.emplace_back(grid_of(table, 1, {0}));
    plan.compute_kernel = kernel;
    if (kernel == ComputeKernel::kFusedUvmCaching) plan.cache_load_factor = load_factor;
  }
  return result;
}

TablePlan grid_of(const Table& table, int column_parts, const std::vector<int>& ranks) {
  TablePlan plan{table.name, table.module, ShardingType::kGridShard};
  const int64_t blocks = std::ssize(ranks) / column_parts;
  for (int64_t i = 0; i < std::ssize(ranks); ++i) {
    const auto corner = [&](int64_t past) {
      return Extent{physical_rows(table) * (i / column_parts + past) / blocks,
                    table.embedding_dim * (i % column_parts + past) / column_parts};
    };
    const Extent first = corner(0);
    plan.shards.push_back(
        {ranks[i], first, {corner(1).rows - first.rows, corner(1).columns - first.columns}});
  }
  return plan;
}

Spec random_runtime_spec(std::uint64_t seed, int ranks) {
  Dice dice{std::mt19937_64(seed)};
  Spec spec = spec_of({}, dice.pick({1, 7, 16, 33}), OptimizerType::kSgd, ranks);
  for (int count = 1 + dice.below(4); count > 0; --count) {
    spec.tables.push_back(random_table(dice, count));
  }
  do {
    spec.topology.local_world_size = 1 + dice.below(ranks);
  } while (ranks % spec.topology.local_world_size != 0);
  Training& training = spec.training;
  training.optimizer = random_optimizer(dice);
  training.pipeline = static_cast<Pipeline>(std::min(dice.below(5), 2));
  if (training.pipeline == Pipeline::kPrefetch) {
    training.prefetch_depth = dice.pick({1, 2, 4});
    training.lookahead = training.prefetch_depth + dice.pick({0, 0, 3});
  }
  if (dice.one_in(3)) training.comms = {dice.data_type(), dice.data_type()};
  training.id_headroom = 2;
  for (Table& table : spec.tables) {
    if (dice.one_in(4)) table.pruning = random_pruning(dice, table.num_embeddings);
  }
  for (Table& table : spec.tables) {
    if (!table.pruning && dice.one_in(3)) make_hashed(dice, table);
  }
  return spec;
}

Plan random_plan(const Spec& spec, std::uint64_t seed) {
  Dice dice{std::mt19937_64(~seed)};
  Plan plan;
  for (const Table& table : spec.tables) {
    plan.tables.push_back(random_placement(dice, spec.topology, table));
  }
  for (TablePlan& table : plan.tables) {
    if (table.sharding_type == ShardingType::kDataParallel) continue;
    table.exchange = static_cast<Exchange>(dice.below(3));
  }
  return plan;
}

Case random_case(std::uint64_t seed, int ranks) {
  const Spec spec = random_runtime_spec(seed, ranks);
  return {spec, random_plan(spec, seed)};
}

bool keeps_scores(const Spec& spec) {
  return std::ranges::any_of(
      spec.tables, [](const Table& table) { return table.pruning && table.pruning->has_scores(); });
}

int64_t key_of(int64_t id) {
  constexpr int64_t kEdges[]{0, -1, INT64_MIN, INT64_MAX};
  // The others differ only in their upper halves.
  return id < 4 ? kEdges[id] : static_cast<int64_t>(id * 0x9E3779B1ULL << 32);
}

HostBatch batch_of(const std::vector<std::vector<int64_t>>& bags) {
  HostBatch batch{.samples = {std::ssize(bags)}};
  for (const std::vector<int64_t>& bag : bags) {
    batch.ids.insert(batch.ids.end(), bag.begin(), bag.end());
    batch.offsets.push_back(std::ssize(batch.ids));
  }
  return batch;
}

HostBatch random_batch(const Spec& spec, std::uint64_t seed, bool is_short) {
  Dice dice{std::mt19937_64(seed)};
  const bool weighted = std::ranges::any_of(spec.tables, &Table::weighted);
  HostBatch batch;
  for (const std::size_t index : table_order(spec)) {
    const Table& table = spec.tables[index];
    for (const Feature& feature : features_of(table)) {
      const int64_t full = feature.batch_size.value_or(batch_per_rank(spec));
      const auto longest =
          static_cast<int64_t>(table.max_pooling_factor.value_or(2 * feature.pooling_factor));
      batch.samples.push_back(is_short ? dice.below(full + 1) : full);
      for (int64_t sample = 0; sample < batch.samples.back(); ++sample) {
        for (int length = dice.below(longest + 1); length > 0; --length) {
          int64_t id = dice.below(table.num_embeddings * (table.hashing ? 3 : 1));
          if (table.max_pooling_factor && dice.one_in(2)) id = dice.below(1 + id / 8);
          batch.ids.push_back(table.hashing ? key_of(id) : id);
          if (weighted) batch.weights.push_back(0.25F * static_cast<float>(1 + dice.below(7)));
        }
        batch.offsets.push_back(std::ssize(batch.ids));
      }
    }
  }
  if (keeps_scores(spec) && !dice.one_in(4)) {
    batch.scores.resize(batch.ids.size());
    for (float& score : batch.scores) score = 0.1F * static_cast<float>(dice.below(30));
  }
  return batch;
}

Script plain_script(const Spec& spec, int steps, std::uint64_t seed) {
  Dice dice{std::mt19937_64(seed)};
  Script script(steps);
  for (Step& step : script) {
    step.gradient_seed = dice.engine();
    for (int rank = 0; rank < spec.topology.world_size; ++rank) {
      step.batches.push_back(random_batch(spec, dice.engine()));
    }
  }
  return script;
}

Script random_script(const Spec& spec, int steps, std::uint64_t seed) {
  Dice dice{std::mt19937_64(~seed)};
  Script script = plain_script(spec, steps, seed);
  for (Step& step : script) {
    if (dice.one_in(3)) step.action = static_cast<Action>(dice.below(4));
    if (dice.one_in(4)) step.options.learning_rate = 0.02;
    if (dice.one_in(4)) step.options.learning_rate_factor = 0.5;
    if (dice.one_in(4)) step.options.loss_scale = 4;
    if (dice.one_in(4)) step.options.max_gradient = 0.3;
    step.weight_gradients = std::ranges::any_of(spec.tables, &Table::weighted) && dice.one_in(2);
    for (HostBatch& batch : step.batches) {
      if (dice.one_in(6)) batch = random_batch(spec, dice.engine(), /*is_short=*/true);
    }
  }
  return script;
}

}  // namespace rowstow::testing
