#include "step/slot.hpp"

namespace rowstow::runtime {
namespace {

using std::int64_t;
using std::uint32_t;

constexpr Item kItem = &TierBytes::pipeline;

ops::Requests allocate_requests(Context& context) {
  const RowRoutes& rows = context.routes.rows;
  Arena& arena = context.arena;
  const auto allocate = [&](int tier, int64_t tables) {
    const int64_t ids = rows.ids[tier];
    return ops::Tier{{.offsets = arena.on_device<uint32_t>(
                          kItem, rows.bags[tier] + 1 + (tier == 0 ? rows.chunks : 0)),
                      .uses = arena.on_device<ops::Use>(kItem, ids),
                      .addresses = arena.on_device<const std::byte*>(kItem, tier == 0 ? ids : 0),
                      .order = arena.on_device<uint32_t>(kItem, ids),
                      .runs = arena.on_device<ops::Run>(kItem, rows.runs[tier] + 1),
                      .run_of = arena.on_device<uint32_t>(kItem, ids),
                      .counters = context.zeroed<ops::ShardCounters>(kItem, tables),
                      .totals = context.zeroed<ops::Totals>(kItem, 1),
                      .window_runs = arena.on_device<uint32_t>(kItem, ids / kGradientGroup + 1),
                      .longest = context.zeroed<ops::Longest>(kItem, 1)},
                     arena.on_device<ops::Destination>(kItem, rows.runs[tier])};
  };
  return {.first = allocate(0, std::ssize(rows.views)),
          .second = rows.relayed > 0 ? allocate(1, rows.relayed) : ops::Tier{},
          .counts = arena.on_device<ops::IdCount>(kItem, rows.count_capacity),
          .count_starts = arena.on_device<uint32_t>(kItem, std::ssize(rows.counted))};
}

ops::KeyLog allocate_key_log(Context& context, const Shards& shards) {
  const int64_t shared = shards.hashed().replicas.share * context.plan.world_size;
  return {context.arena.on_device<ops::Touch>(kItem, shards.hashed().id_capacity),
          context.arena.on_device<ops::KeyChange>(kItem, shards.hashed().id_capacity),
          context.zeroed<ops::KeyCounts>(kItem, shards.count()),
          context.zeroed<ops::KeyTotals>(kItem, 1), context.zeroed<int64_t>(kItem, shared)};
}

}  // namespace

Slot::Slot(Context& context, const Shards& shards, const RemapTables& remaps)
    : copied(make_event(context.device, "batch copied")),
      routed(make_event(context.device, "batch routed")),
      indexed(make_event(context.device, "batch indexed")),
      fetched(make_event(context.device, "batch fetched")),
      finished(make_event(context.device, "batch finished")) {
  Arena& arena = context.arena;
  const RankPlan& plan = context.plan;
  const ExchangePlan& routes = context.routes;
  const int64_t weights = plan.weighted ? plan.id_capacity : 0;
  const int64_t given_scores = plan.scored ? plan.id_capacity : 0;
  const int64_t features = std::ssize(routes.features);
  const int64_t splits = routes.split_count();

  staged = {arena.on_host<int64_t>(kItem, plan.id_capacity),
            arena.on_host<int64_t>(kItem, plan.bags + 1), arena.on_host<float>(kItem, weights),
            arena.on_host<float>(kItem, given_scores),
            arena.on_host<uint32_t>(kItem, features + 1)};
  given = {arena.on_device<int64_t>(kItem, plan.id_capacity),
           arena.on_device<int64_t>(kItem, plan.bags + 1), arena.on_device<float>(kItem, weights),
           arena.on_device<float>(kItem, given_scores),
           arena.on_device<uint32_t>(kItem, features + 1)};
  faults = context.zeroed<ops::Fault>(kItem, plan.world_size);
  host_faults = arena.on_host<ops::Fault>(kItem, plan.world_size);
  host_counts = arena.on_host<uint32_t>(kItem, 2 * splits);
  host_sequence_counts = host_counts + splits;
  host_shard_counters = arena.on_host<ops::ShardCounters>(kItem, shards.count());
  host_skips = arena.on_host<ops::Skips>(kItem, 1);
  output_rows.resize(features);

  inputs.given_bags = given.bags;
  inputs.offsets = arena.on_device<uint32_t>(kItem, plan.bags + 1);
  inputs.destinations = arena.on_device<ops::Destination>(kItem, routes.destination_count);
  inputs.split_starts = arena.on_device<uint32_t>(kItem, plan.send_split_count);
  inputs.split_counts = arena.on_device<uint32_t>(kItem, 2 * splits);
  inputs.sequence_counts = inputs.split_counts + splits;
  inputs.payload_starts[0] = arena.on_device<int64_t>(kItem, 2 * splits);
  inputs.payload_starts[1] = inputs.payload_starts[0] + splits;
  inputs.fault = faults + plan.rank;

  const int64_t ids = shards.summary().id_capacity;
  const int64_t cached_ids = shards.summary().cached_id_capacity;
  lookups = {
      .shards = shards.on_device(),
      .offsets = arena.on_device<uint32_t>(
          kItem, routes.received_bags.back() + 1 + (plan.world_size == 1 ? routes.chunks : 0)),
      .uses = arena.on_device<ops::Use>(kItem, ids),
      .addresses = arena.on_device<const std::byte*>(kItem, ids),
      .order = arena.on_device<uint32_t>(kItem, ids),
      .runs = arena.on_device<ops::Run>(kItem, ids + 1),
      .lines = arena.on_device<int64_t>(kItem, cached_ids),
      .run_of = arena.on_device<uint32_t>(kItem, cached_ids),
      .counters = context.zeroed<ops::ShardCounters>(kItem, shards.count()),
      .totals = context.zeroed<ops::Totals>(kItem, 1),
      .window_runs = arena.on_device<uint32_t>(kItem, ids / kGradientGroup + 1),
      .longest = context.zeroed<ops::Longest>(kItem, 1)};
  received_ids = lookups.offsets + routes.received_bags.back();
  late_runs = arena.on_device<uint32_t>(kItem, cached_ids);
  scores = arena.on_device<float>(kItem, plan.scored ? ids : 0);
  if (!routes.rows.views.empty()) requests = allocate_requests(context);
  const bool hashed = shards.hashed().count > 0;
  if (remaps.any() || hashed)
    positions = arena.on_device<int64_t>(kItem, std::max<int64_t>(ids, 1));
  if (remaps.any()) added_up = make_event(context.device, "batch added up");
  if (!hashed) return;
  key_log = allocate_key_log(context, shards);
  host_key_counts = arena.on_host<ops::KeyCounts>(kItem, shards.count());
}

}  // namespace rowstow::runtime
