#include "id_map/key_tables.hpp"

#include "rowstow/runtime/internal/key_window.hpp"

namespace rowstow::runtime {
namespace {

ops::KeyShard make_keys(Context& context, const ops::ShardView& shard) {
  constexpr Item kItem = &TierBytes::keys;
  const Table& table = *context.plan.tables[shard.table].table;
  const Hashing& hashing = *table.hashing;
  const int copies = hashing.has_candidates() ? 2 : 1;
  ops::KeyTable owners = key_table_of(table, shard.first_row, shard.rows);
  owners.entries = context.zeroed<ops::KeyEntry>(kItem, copies * shard.rows);
  owners.tags = context.zeroed<std::uint64_t>(kItem, copies * tag_words(shard.rows));
  ops::KeyTable candidates{};
  if (hashing.has_candidates()) {
    candidates = owners;
    candidates.entries += shard.rows;
    candidates.tags += tag_words(shard.rows);
  }
  return {.owners = owners,
          .candidates = candidates,
          .lists = context.zeroed<std::uint32_t>(kItem, (shard.rows - 1) / hashing.bucket_rows + 1),
          .padding = table.padding_idx.value_or(0),
          .admit_after = static_cast<std::uint32_t>(hashing.admit_after),
          .half_life = static_cast<std::uint32_t>(hashing.half_life),
          .first_values = first_values_of(table, context.options),
          .padded = table.padding_idx.has_value(),
          .by_frequency = hashing.evict_by == KeyEviction::kFrequency};
}

}  // namespace

KeyTables::KeyTables(Context& context, const Shards& shards) {
  if (shards.hashed().count == 0) return;
  for (int s = 0; s < shards.count(); ++s) {
    views_.push_back(shards[s].hashed ? make_keys(context, shards[s]) : ops::KeyShard{});
  }
  device_views_ = context.upload(views_);
}

}  // namespace rowstow::runtime
