#include "router.hpp"

#include <algorithm>

namespace rowstow::runtime {
namespace {

using std::int64_t;
using std::uint32_t;

/// Lanes for a bag of the mean length.
int64_t lanes_for(int64_t ids, int64_t bags) { return bags > 0 ? ids / bags : 1; }

}  // namespace

Router::Router(Context& context, const Shards& shards, const Ledgers& ledgers)
    : context_(context),
      shards_(shards),
      ledgers_(ledgers),
      arrivals_(context.upload(context.wiring.arrivals)),
      segments_(context.upload(context.wiring.segments)),
      parcels_(context.upload(context.wiring.parcels)),
      findings_(context.zeroed<ops::Findings>(&TierBytes::workspace, 1)) {
  const Model& model = context.model;
  const Wiring& wiring = context.wiring;
  Arena& arena = context.arena;
  views_ = {context.upload(wiring.tables), context.upload(wiring.features),
            context.upload(wiring.pieces), context.upload(wiring.block_starts),
            static_cast<int>(wiring.features.size())};
  int64_t widest = 0;
  for (const TableGrid& grid : model.tables) {
    widest = std::max(widest, grid.table->embedding_dim);
    most_parts_ = std::max<int64_t>(most_parts_, grid.parts());
  }

  const auto allocate = [&](int64_t bags, int64_t ids) {
    return Ids{context.zeroed<uint32_t>(&TierBytes::exchange, bags + 1),
               arena.on_device<int64_t>(&TierBytes::exchange, ids),
               arena.on_device<float>(&TierBytes::exchange, model.weighted ? ids : 0)};
  };
  const int64_t ids = shards.summary().id_capacity;
  const int64_t sent_bags = wiring.sent_bags.back();
  const int64_t received_bags = wiring.received_bags.back();
  received_ = sent_ = allocate(sent_bags, wiring.sent_id_capacity);
  if (model.world_size > 1) {
    received_ = allocate(received_bags, ids);
    sent_offsets_ = arena.on_device<uint32_t>(&TierBytes::exchange, sent_bags + 1);
    sent_scores_ =
        arena.on_device<float>(&TierBytes::exchange, model.scored ? wiring.sent_id_capacity : 0);
  }

  sort_.shards_in_order = model.world_size == 1 ? shards.count() : 0;
  sort_.no_key = shards.summary().keys;
  sort_.cached_keys = shards.summary().cached_keys;
  for (int i = 0; i < 2; ++i) {
    sort_.keys[i] = arena.on_device<std::uint64_t>(&TierBytes::workspace, ids);
    sort_.positions[i] = arena.on_device<uint32_t>(&TierBytes::workspace, ids);
  }
  const Bytes workspace = sort_workspace_bytes(std::max({ids, sent_bags + 1, received_bags + 1}));
  sort_.workspace = {arena.on_device<std::byte>(&TierBytes::workspace, workspace), workspace};
  keys_ = {sort_.keys[0], sort_.no_key,
           context.zeroed<std::byte>(&TierBytes::workspace, widest * 4)};
}

void Router::route(Slot& slot) {
  const Model& model = context_.model;
  const Wiring& wiring = context_.wiring;
  Stream stream = context_.input_stream;
  ops::Inputs& in = slot.inputs;
  in.tables = views_.tables;
  in.features = views_.features;
  in.pieces = views_.pieces;
  in.block_starts = views_.block_starts;
  in.feature_count = views_.feature_count;
  const bool alone = model.world_size == 1;
  uint32_t* sent_offsets = alone ? slot.lookups.offsets : sent_offsets_;
  const int64_t ids = std::min(in.id_count, model.id_capacity);
  slot.most_ids = std::min(ids * most_parts_, wiring.sent_id_capacity);

  ops::Grid bags{wiring.most_samples, in.feature_count};
  context_.launch(ops::CheckOffsets{bags, in, findings_}, stream);
  context_.launch(ops::CountIds{bags, in, findings_, sent_.lengths}, stream);
  context_.launch(
      ops::Scan{sent_.lengths, sent_offsets, wiring.sent_bags.back() + 1, sort_.workspace}, stream);
  if (!alone) exchange_lengths(slot);
  bags.lanes = lanes_for(ids, model.bags);
  context_.launch(
      ops::RouteIds{bags, in, findings_, context_.options.bad_ids == BadIds::kSkip, sent_.lengths,
                    sent_offsets, sent_.rows, sent_.weights, alone ? slot.scores : sent_scores_},
      stream);
  context_.launch(ops::MeasurePieces{{std::ssize(model.tables)}, in, sent_offsets}, stream);
  if (!wiring.parcels.empty()) {
    context_.launch(
        ops::PlaceParcels{
            {2}, in, parcels_, static_cast<int>(wiring.parcels.size()), wiring.first_parcel_byte},
        stream);
  }
  context_.launch(ops::Judge{{1}, in, findings_, slot.lookups}, stream);
  if (!alone) agree(slot);
  context_.copy_array(const_cast<ops::Fault*>(slot.host_faults), slot.faults, model.world_size,
                      stream);
  context_.device.record(slot.routed, stream);
  context_.end_stage(Stage::kRoute, stream);
}

void Router::exchange_lengths(Slot& slot) {
  const Wiring& wiring = context_.wiring;
  Stream stream = context_.input_stream;
  context_.end_stage(Stage::kRoute, stream);
  for (int peer = 0; peer < context_.model.world_size; ++peer) {
    const uint32_t* sent = &wiring.sent_bags[peer];
    const uint32_t* received = &wiring.received_bags[peer];
    context_.exchanger.send(peer, sent_.lengths + sent[0], Bytes{4} * (sent[1] - sent[0]));
    context_.exchanger.receive(peer, received_.lengths + received[0],
                               Bytes{4} * (received[1] - received[0]));
  }
  context_.exchanger.exchange(stream);
  context_.end_stage(Stage::kExchange, stream);
  context_.launch(ops::Scan{received_.lengths, slot.lookups.offsets,
                            wiring.received_bags.back() + 1, sort_.workspace},
                  stream);
  const int pieces = context_.model.piece_count;
  context_.launch(ops::MeasureArrivals{{shards_.count()},
                                       slot.lookups,
                                       arrivals_,
                                       slot.inputs.piece_counts + pieces,
                                       slot.inputs.sequence_counts + pieces,
                                       findings_},
                  stream);
}

void Router::agree(Slot& slot) {
  const Model& model = context_.model;
  Stream stream = context_.input_stream;
  context_.end_stage(Stage::kRoute, stream);
  for (int peer = 0; peer < model.world_size; ++peer) {
    if (peer == model.rank) continue;
    context_.exchanger.send(peer, slot.inputs.fault, sizeof(ops::Fault));
    context_.exchanger.receive(peer, slot.faults + peer, sizeof(ops::Fault));
  }
  context_.exchanger.exchange(stream);
  context_.end_stage(Stage::kExchange, stream);
  context_.copy_array(const_cast<uint32_t*>(slot.host_counts), slot.inputs.piece_counts,
                      2 * (model.piece_count + std::ssize(context_.wiring.arrivals)), stream);
}

template <class Visit>
void Router::for_sent_ids(const Slot& slot, Visit visit) const {
  const Model& model = context_.model;
  int64_t first = 0;
  for (int owner = 0; owner < model.world_size; ++owner) {
    int64_t count = 0;
    for (const ShardId id : model.shards[owner]) {
      count += slot.host_counts[model.tables[id.table].piece_of(id.block, id.part)];
    }
    if (count > 0) visit(owner, first, count);
    first += count;
  }
}

template <class Visit>
void Router::for_received_ids(const Slot& slot, Visit visit) const {
  const Model& model = context_.model;
  int64_t first = 0;
  for (int source = 0; source < model.world_size; ++source) {
    int64_t count = 0;
    for (int shard = 0; shard < shards_.count(); ++shard) {
      const int arrival = context_.wiring.arrival_of(shard, source);
      if (arrival >= 0) count += slot.host_counts[model.piece_count + arrival];
    }
    if (count > 0) visit(source, first, count);
    first += count;
  }
}

void Router::receive(Slot& slot) {
  const Wiring& wiring = context_.wiring;
  Exchanger& exchanger = context_.exchanger;
  Stream stream = context_.input_stream;
  if (context_.model.world_size > 1) {
    const bool weighted = context_.model.weighted;
    const bool scored = context_.model.scored;
    slot.most_ids = 0;
    for_sent_ids(slot, [&](int owner, int64_t first, int64_t count) {
      exchanger.send(owner, sent_.rows + first, count * 8);
      if (weighted) exchanger.send(owner, sent_.weights + first, count * 4);
      if (scored) exchanger.send(owner, sent_scores_ + first, count * 4);
    });
    for_received_ids(slot, [&](int source, int64_t first, int64_t count) {
      exchanger.receive(source, received_.rows + first, count * 8);
      if (weighted) exchanger.receive(source, received_.weights + first, count * 4);
      if (scored) exchanger.receive(source, slot.scores + first, count * 4);
      slot.most_ids += count;
    });
    exchanger.exchange(stream);
    context_.end_stage(Stage::kExchange, stream);
  }

  const uint32_t bags = wiring.received_bags.back();
  const ops::Grid segments{wiring.most_samples, static_cast<int>(wiring.segments.size()),
                           lanes_for(slot.most_ids, bags)};
  context_.launch(ops::DescribeIds{segments, slot.lookups, segments_, received_.rows,
                                   received_.weights, slot.inputs.fault, keys_, slot.positions},
                  stream);
  context_.end_stage(Stage::kRoute, stream);
}

void Router::index(Slot& slot) {
  Stream stream = context_.input_stream;
  const ops::Lookups& lookups = slot.lookups;
  sort_.lookups = lookups;
  sort_.count = slot.received_ids;
  sort_.most = slot.most_ids;
  if (ledgers_.any()) {
    context_.launch(
        ops::MapIds{
            {sort_.most, 1, 1, sort_.count}, lookups, ledgers_.on_device(), slot.positions, keys_},
        stream);
  }
  context_.launch(sort_, stream);
  context_.launch(
      ops::TallyRuns{
          {shards_.count()}, lookups, shards_.summary().cached_shards, ledgers_.reassigned()},
      stream);
  if (ledgers_.any()) {
    context_.launch(
        ops::CountShared{{sort_.most, 1, 1, &lookups.totals->runs}, lookups, ledgers_.on_device()},
        stream);
  }
  context_.device.record(slot.indexed, stream);
  context_.end_stage(Stage::kRoute, stream);
}

void Router::forgive() {
  context_.device.zero_async(findings_, sizeof *findings_, context_.input_stream);
}

void Router::return_to_sources(const Slot& slot, const float* received, float* sent,
                               Stream stream) {
  for_received_ids(slot, [&](int source, int64_t first, int64_t count) {
    context_.exchanger.send(source, received + first, count * 4);
  });
  for_sent_ids(slot, [&](int owner, int64_t first, int64_t count) {
    context_.exchanger.receive(owner, sent + first, count * 4);
  });
  context_.exchanger.exchange(stream);
}

}  // namespace rowstow::runtime
