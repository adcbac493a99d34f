#include "id_map/remap_tables.hpp"

#include <cmath>

namespace rowstow::runtime {
namespace {

ops::RemapTable make_remap(Context& context, const ops::ShardView& shard) {
  constexpr Item kItem = &TierBytes::pruning;
  const Table& table = *context.plan.tables[shard.table].table;
  const Pruning& pruning = *table.pruning;
  const Buckets buckets(table.num_embeddings, pruning);
  const std::int64_t end_row = shard.first_row + shard.rows;
  const std::int64_t first = buckets.position_at_cut(shard.first_row);
  const std::int64_t positions = buckets.position_at_cut(end_row) - first;
  return {.map = context.arena.on_device<std::uint8_t>(kItem, positions),
          .utilities = context.zeroed<std::uint32_t>(kItem, positions),
          .scores = context.zeroed<std::uint64_t>(kItem, pruning.has_scores() ? positions : 0),
          .fresh = context.zeroed<bool>(kItem, shard.rows),
          .buckets = buckets,
          .order = context.routes.tables[shard.table].map,
          .first_bucket = buckets.of_row(shard.first_row),
          .bucket_count = buckets.of_row(end_row - 1) + 1 - buckets.of_row(shard.first_row),
          .first_position = first,
          .positions = positions,
          .interval = pruning.interval,
          .sample_interval = pruning.sample_interval,
          .first_values = first_values_of(table, context.options),
          // NOLINTNEXTLINE(bugprone-incorrect-roundings): it is never negative
          .decay = static_cast<std::uint32_t>(std::ldexp(pruning.decay, ops::kDecayBits) + 0.5),
          // A shard of the last buckets may have no ids, and so no array of scores.
          .by_scores = pruning.evict_by == EvictBy::kScores && positions > 0};
}

}  // namespace

RemapTables::RemapTables(Context& context, const Shards& shards) : views_(shards.count()) {
  for (int s = 0; s < shards.count(); ++s) {
    if (!shards.table_of(s).table->pruning) continue;
    views_[s] = make_remap(context, shards[s]);
    pruned_.push_back(s);
  }
  if (!any()) return;
  device_views_ = context.upload(views_);
  device_pruned_ = context.upload(pruned_);
  reassigned_ = context.zeroed<std::uint32_t>(&TierBytes::workspace, shards.count());
  for (const int s : pruned_) {
    context.launch(ops::StartRemap{{views_[s].positions}, device_views_ + s}, context.input_stream);
  }
}

}  // namespace rowstow::runtime
