#include "storage/shards.hpp"

#include <algorithm>
#include <cmath>

#include "rowstow/runtime/internal/initial_row.hpp"

namespace rowstow::runtime {
namespace {

TableOptions options_of(const Table& table, const RuntimeOptions& options) {
  const auto found = options.tables.find(qualified_name(table));
  return found != options.tables.end() ? found->second : TableOptions{};
}

std::int64_t whole_vec4s(std::int64_t floats) { return (floats + 3) / 4 * 4; }

}  // namespace

std::uint64_t table_key(const std::string& name, std::uint64_t seed) {
  return ops::mix(hash_of(name) + ops::mix(seed));
}

ops::FirstValues first_values_of(const Table& table, const RuntimeOptions& options) {
  const auto bound = static_cast<float>(1 / std::sqrt(table.num_embeddings));
  const Initializer first =
      options_of(table, options).initializer.value_or(Initializer::uniform(-bound, bound));
  return {first.is_normal, first.shift, first.scale};
}

void initial_row(const Table& table, const RuntimeOptions& options, std::int64_t id,
                 std::int64_t step, std::span<float> row) {
  std::vector<float> stored(row.size());
  const ops::ShardView shard{.home = {reinterpret_cast<std::byte*>(stored.data()), nullptr},
                             .table_key = table_key(qualified_name(table), options.seed),
                             .first_row = id,
                             .columns = static_cast<int>(row.size()),
                             .type = table.data_type};
  first_values_of(table, options).write(shard, 0, step, ops::OnlyLane{});
  for (std::size_t i = 0; i < row.size(); ++i) {
    row[i] = ops::load(stored.data(), table.data_type, static_cast<std::int64_t>(i));
  }
}

Shards::Shards(Context& context, const Shards* base) : context_(context) {
  for (const ShardId id : context.plan.local_shards()) {
    const TableGrid& grid = context.plan.tables[id.table];
    ops::ShardView view = base != nullptr ? (*base)[count()] : describe(count());
    if (base == nullptr) allocate_rows(view, grid);
    view.packed = context.routes.packed[count()];
    view.id_capacity = checked_count(grid.id_capacity_of(id.block), "ids");
    allocate_sums(view, grid);
    views_.push_back(view);

    summary_.keys += view.rows;
    summary_.id_capacity += view.id_capacity;
    summary_.lanes = std::max(summary_.lanes, (view.columns + 3) / 4);
    summary_.any_sequence |= grid.sent_sequence_bags() > 0;
    summary_.any_scaled |= view.scaled;
    summary_.optimizers |= 1U << static_cast<int>(grid.optimizer);
    if (view.hashed) add_hashed(count() - 1);
    if (!grid.cached) continue;
    summary_.cached_shards = count();
    summary_.cached_keys = summary_.keys;
    summary_.cached_id_capacity = summary_.id_capacity;
  }
  checked_count(summary_.id_capacity, "ids");
  if (context.plan.world_size > 1) allocate_replica_gradients();
  device_views_ = context.upload(views_);
  hashed_.replicas.list = context.upload(key_replicas_);
  checked_count(hashed_.id_capacity, "ids");
  for (int shard = 0; base == nullptr && shard < count(); ++shard) initialise(shard);
}

ops::ShardView Shards::describe(int shard) const {
  const ExchangePlan& routes = context_.routes;
  const ShardId id = context_.plan.local_shards()[shard];
  const TableGrid& grid = context_.plan.tables[id.table];
  const Table& table = *grid.table;
  const Optimizer& optimizer = optimizer_of(context_.plan.spec, table);
  const int columns = grid.columns_of(id.part);
  const std::int64_t first_position = grid.first_position(id.block);
  const std::int64_t positions = grid.first_position(id.block + 1) - first_position;
  const std::int64_t padding =
      table.padding_idx && !maps_ids(table)
          ? routes.tables[id.table].map.position_of(*padding_id(table)) - first_position
          : -1;
  const bool accumulates =
      optimizer.type == OptimizerType::kAdagrad || optimizer.type == OptimizerType::kRowwiseAdagrad;
  return {.map = maps_ids(table) ? RowMap() : routes.tables[id.table].map,
          .table_key = table_key(grid.name, context_.options.seed),
          .rows = grid.rows_of(id.block),
          .first_row = grid.row_starts[id.block],
          .positions = positions,
          .padding_row = padding >= 0 && padding < positions ? padding : -1,
          .first_key = summary_.keys,
          .table = id.table,
          .columns = columns,
          .first_column = static_cast<int>(grid.column_starts[id.part]),
          .table_columns = static_cast<int>(table.embedding_dim),
          .row_bytes = columns * size_of(table.data_type),
          .state_floats = static_cast<int>(state_floats(optimizer.type, columns)),
          .type = table.data_type,
          .output_type = grid.direct ? grid.output_type : grid.forward_type,
          .gradient_type = grid.direct ? grid.output_type : grid.backward_type,
          .config = {optimizer.type, optimizer.weight_decay_mode, optimizer.learning_rate,
                     optimizer.beta1, optimizer.beta2, static_cast<float>(optimizer.epsilon),
                     static_cast<float>(optimizer.weight_decay),
                     accumulates ? static_cast<float>(optimizer.initial_accumulator_value) : 0,
                     ops::largest_of(table.data_type)},
          .direct = grid.direct,
          .weighted = table.weighted && !grid.deduplicated(),
          .trains =
              optimizer.type != OptimizerType::kNone && !options_of(table, context_.options).frozen,
          .scaled = grid.deduplicated() && grid.layout->row_format().scaled,
          .counted = grid.deduplicated() && grid.layout->row_format().counted,
          .hashed = table.hashing.has_value(),
          .first_recv_split = routes.first_recv_splits[shard],
          .sources = routes.first_recv_splits[shard + 1] - routes.first_recv_splits[shard],
          .column_part = id.part,
          .column_parts = grid.parts()};
}

void Shards::allocate_rows(ops::ShardView& view, const TableGrid& grid) {
  Arena& arena = context_.arena;
  const Bytes weights = view.rows * view.row_bytes;
  const std::int64_t state = view.rows * view.state_floats;
  if (is_offloaded(grid.split.compute_kernel)) {
    view.home = {arena.on_host<std::byte>(&TierBytes::weights, weights),
                 arena.on_host<float>(&TierBytes::optimizer_state, state)};
  } else {
    view.home = {arena.on_device<std::byte>(&TierBytes::weights, weights),
                 arena.on_device<float>(&TierBytes::optimizer_state, state)};
  }
  if (grid.cached) {
    const std::int64_t lines = cache_slots(view.rows, grid.load_factor);
    view.set_count = lines / kCacheWays;
    view.cache = {arena.on_device<std::byte>(&TierBytes::cache_lines, lines * view.row_bytes),
                  arena.on_device<float>(&TierBytes::cache_lines, lines * view.state_floats)};
    view.tags = context_.zeroed<std::uint32_t>(&TierBytes::cache_metadata, 2 * lines);
    view.misses = view.tags + lines;
    view.line_uses = context_.zeroed<ops::LineUse>(&TierBytes::cache_metadata, lines);
    view.sets = context_.zeroed<ops::CacheSet>(&TierBytes::cache_metadata, view.set_count);
  }
}

void Shards::allocate_sums(ops::ShardView& view, const TableGrid& grid) {
  const std::int64_t ids = view.id_capacity;
  if (grid.optimizer != OptimizerType::kNone || grid.sent_bags() > grid.sent_sequence_bags()) {
    view.group_sums = context_.arena.on_device<float>(&TierBytes::workspace,
                                                      (ids / kGradientGroup + 2) * view.columns);
  }
  if (grid.shares_squares()) {
    view.squares = context_.zeroed<float>(&TierBytes::exchange, view.column_parts * ids);
  }
}

void Shards::add_hashed(int shard) {
  const ops::ShardView& view = views_[shard];
  const RankPlan& plan = context_.plan;
  ++hashed_.count;
  hashed_.id_capacity += view.id_capacity;
  if (!table_of(shard).replicated || plan.world_size == 1) return;
  const ops::RecvSplit& split = context_.routes.recv_splits[view.first_recv_split];
  ops::KeyReplicas& replicas = hashed_.replicas;
  key_replicas_.push_back({shard, split.first_bag, split.bags, replicas.share});
  // An even number of words, since NCCL copies fast only what is aligned to 16 bytes.
  replicas = {nullptr, replicas.count + 1, plan.rank,
              (replicas.share + view.id_capacity + 2) / 2 * 2};
  hashed_.id_capacity += std::int64_t{view.id_capacity} * (plan.world_size - 1);
  hashed_.max_replica_ids = std::max<std::int64_t>({hashed_.max_replica_ids, view.id_capacity, 1});
}

void Shards::allocate_replica_gradients() {
  std::vector<int> shards;
  std::vector<std::int64_t> starts{0};
  for (int shard = 0; shard < count(); ++shard) {
    const TableGrid& grid = table_of(shard);
    if (!grid.replicated || grid.optimizer == OptimizerType::kNone) continue;
    shards.push_back(shard);
    starts.push_back(starts.back() + whole_vec4s(views_[shard].rows * (views_[shard].columns + 1)));
    replicas_.max_rows = std::max(replicas_.max_rows, views_[shard].rows);
  }
  const int ranks = context_.plan.world_size;
  replicas_.count = static_cast<int>(shards.size());
  replicas_.shards = context_.upload(shards);
  replicas_.slice = whole_vec4s((starts.back() + ranks - 1) / ranks);
  replicas_.gradients =
      context_.arena.on_device<float>(&TierBytes::exchange, ranks * replicas_.slice);
  replicas_.slices = context_.arena.on_device<float>(&TierBytes::exchange, ranks * replicas_.slice);
  for (std::size_t i = 0; i < shards.size(); ++i) {
    views_[shards[i]].dense = replicas_.gradients + starts[i];
  }
}

void Shards::initialise(int shard) {
  const ops::FirstValues first = first_values_of(*table_of(shard).table, context_.options);
  const ops::Grid rows{.items = views_[shard].rows, .lanes = views_[shard].columns};
  context_.launch(ops::Initialise{rows, device_views_ + shard, first}, context_.input_stream);
}

void Shards::set_frozen(int table, bool frozen) {
  for (ops::ShardView& view : views_) {
    if (view.table == table) view.trains = view.config.type != OptimizerType::kNone && !frozen;
  }
  upload_views();
}

void Shards::reseed() {
  for (int shard = 0; shard < count(); ++shard) {
    views_[shard].table_key = table_key(table_of(shard).name, context_.options.seed);
  }
  upload_views();
}

void Shards::set_marks(const std::vector<std::uint32_t*>& marks) {
  if (has_marks() || marks.empty()) return;
  for (int shard = 0; shard < count(); ++shard) views_[shard].changed = marks[shard];
  upload_views();
}

void Shards::upload_views() {
  context_.copy_array(device_views_, views_.data(), count(), context_.input_stream);
  context_.exchanger.finish(context_.input_stream);
}

}  // namespace rowstow::runtime
