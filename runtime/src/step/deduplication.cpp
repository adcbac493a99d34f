#include "step/deduplication.hpp"

#include <algorithm>

namespace rowstow::runtime {

using std::int64_t;

Deduplication::Deduplication(Context& context, const Shards& shards, IdMap& id_map)
    : context_(context),
      shards_(shards),
      id_map_(id_map),
      segments_(context.upload(context.routes.segments)) {
  Arena& arena = context.arena;
  if (context.plan.world_size > 1) received_bags_ = context.upload(context.routes.received_bags);
  const int64_t ids = shards.summary().id_capacity;
  sort_.shards_in_order = context.plan.world_size == 1 ? shards.count() : 0;
  sort_.no_key = shards.summary().keys;
  sort_.cached_keys = shards.summary().cached_keys;
  for (int i = 0; i < 2; ++i) {
    sort_.keys[i] = arena.on_device<std::uint64_t>(&TierBytes::workspace, ids);
    sort_.positions[i] = arena.on_device<std::uint32_t>(&TierBytes::workspace, ids);
  }
  const int64_t bags = std::max<int64_t>(context.routes.sent_bags.back() + context.routes.chunks,
                                         context.routes.received_bags.back());
  const RowRoutes& rows = context.routes.rows;
  const Bytes workspace = sort_workspace_bytes(
      std::max({ids, bags + 1, rows.ids[0], rows.ids[1], rows.bags[0] + 1 + rows.chunks}));
  sort_.workspace = {arena.on_device<std::byte>(&TierBytes::workspace, workspace), workspace};
  const int64_t widest =
      std::ranges::max(context.plan.batch.features, {}, &FeatureLayout::columns).columns;
  keys_ = {sort_.keys[0], sort_.no_key,
           context.zeroed<std::byte>(&TierBytes::workspace, widest * 4)};
  const int64_t keys = shards.hashed().id_capacity;
  scratch_ = {arena.on_device<ops::KeyMiss>(&TierBytes::workspace, keys),
              arena.on_device<std::uint32_t>(&TierBytes::workspace, 2 * keys)};
}

void Deduplication::describe(Slot& slot, const int64_t* rows, const float* weights) {
  const ExchangePlan& routes = context_.routes;
  slot.segments = segments_;
  const ops::Grid bags{routes.max_samples, routes.first_request_segment,
                       slot.max_ids / std::max(routes.received_bags.back(), 1U)};
  ops::DescribeIds op{bags,  slot.lookups,   segments_,      rows, weights,     slot.inputs.fault,
                      keys_, slot.positions, received_bags_, 0,    slot.max_ids};
  context_.launch(op, context_.input_stream);
  op.first_segment = routes.first_request_segment;
  op.grid = {1, static_cast<int>(routes.segments.size()) - op.first_segment, slot.max_ids};
  context_.launch(op, context_.input_stream);
  context_.end_stage(Stage::kRoute, context_.input_stream);
  id_map_.receive(slot, shards_);
}

void Deduplication::index(const Slot& slot) {
  Stream stream = context_.input_stream;
  id_map_.map(slot, {shards_, keys_, scratch_});
  sort_.lookups = slot.lookups;
  sort_.count = slot.received_ids;
  sort_.max_count = slot.max_ids;
  context_.launch(sort_, stream);
  context_.launch(ops::CountRuns{{shards_.count()}, slot.lookups, shards_.summary().cached_shards},
                  stream);
  id_map_.count(slot);
  if (received_bags_ != nullptr) {
    const ops::Grid runs{slot.max_ids, 1, 1, &slot.lookups.totals->runs};
    const Topology& topology = context_.plan.spec.topology;
    context_.launch(ops::CountSources{runs, slot.lookups, received_bags_, topology.world_size,
                                      topology.domain_size()},
                    stream);
  }
  context_.device.record(slot.indexed, stream);
  context_.end_stage(Stage::kRoute, stream);
}

}  // namespace rowstow::runtime
