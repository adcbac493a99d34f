#include "slot.hpp"

namespace rowstow::runtime {

Slot::Slot(Context& context, const Shards& shards, const Ledgers& ledgers)
    : copied(make_event(context.device, "batch copied")),
      routed(make_event(context.device, "batch routed")),
      indexed(make_event(context.device, "batch indexed")),
      fetched(make_event(context.device, "batch fetched")),
      finished(make_event(context.device, "batch finished")) {
  using std::int64_t;
  using std::uint32_t;
  constexpr Item kItem = &TierBytes::pipeline;
  Arena& arena = context.arena;
  const Model& model = context.model;
  const Wiring& wiring = context.wiring;
  const int64_t weights = model.weighted ? model.id_capacity : 0;
  const int64_t given_scores = model.scored ? model.id_capacity : 0;
  const int64_t features = std::ssize(wiring.features);
  const int64_t pieces = model.piece_count + std::ssize(wiring.arrivals);

  staged = {arena.on_host<int64_t>(kItem, model.id_capacity),
            arena.on_host<int64_t>(kItem, model.bags + 1), arena.on_host<float>(kItem, weights),
            arena.on_host<float>(kItem, given_scores),
            arena.on_host<uint32_t>(kItem, features + 1)};
  given = {arena.on_device<int64_t>(kItem, model.id_capacity),
           arena.on_device<int64_t>(kItem, model.bags + 1), arena.on_device<float>(kItem, weights),
           arena.on_device<float>(kItem, given_scores),
           arena.on_device<uint32_t>(kItem, features + 1)};
  faults = context.zeroed<ops::Fault>(kItem, model.world_size);
  host_faults = arena.on_host<ops::Fault>(kItem, model.world_size);
  host_counts = arena.on_host<uint32_t>(kItem, 2 * pieces);
  host_sequence_counts = host_counts + pieces;
  host_tallies = arena.on_host<ops::Tally>(kItem, shards.count());
  host_skips = arena.on_host<ops::Skips>(kItem, 1);
  output_rows.resize(features);

  inputs.given_bags = given.bags;
  inputs.offsets = arena.on_device<uint32_t>(kItem, model.bags + 1);
  inputs.trail = arena.on_device<ops::Trail>(kItem, wiring.trail_size);
  inputs.piece_starts = arena.on_device<uint32_t>(kItem, model.piece_count);
  inputs.piece_counts = arena.on_device<uint32_t>(kItem, 2 * pieces);
  inputs.sequence_counts = inputs.piece_counts + pieces;
  inputs.parcel_starts[0] = arena.on_device<int64_t>(kItem, 2 * pieces);
  inputs.parcel_starts[1] = inputs.parcel_starts[0] + pieces;
  inputs.fault = faults + model.rank;

  const int64_t ids = shards.summary().id_capacity;
  const int64_t cached_ids = shards.summary().cached_id_capacity;
  lookups = {.shards = shards.on_device(),
             .offsets = arena.on_device<uint32_t>(kItem, wiring.received_bags.back() + 1),
             .uses = arena.on_device<ops::Use>(kItem, ids),
             .addresses = arena.on_device<const std::byte*>(kItem, ids),
             .order = arena.on_device<uint32_t>(kItem, ids),
             .runs = arena.on_device<ops::Run>(kItem, ids + 1),
             .lines = arena.on_device<int64_t>(kItem, cached_ids),
             .run_of = arena.on_device<uint32_t>(kItem, cached_ids),
             .tallies = context.zeroed<ops::Tally>(kItem, shards.count()),
             .totals = context.zeroed<ops::Totals>(kItem, 1)};
  received_ids = lookups.offsets + wiring.received_bags.back();
  late_runs = arena.on_device<uint32_t>(kItem, cached_ids);
  scores = arena.on_device<float>(kItem, model.scored ? ids : 0);
  if (!ledgers.any()) return;
  positions = arena.on_device<int64_t>(kItem, ids);
  added_up = make_event(context.device, "batch added up");
}

}  // namespace rowstow::runtime
