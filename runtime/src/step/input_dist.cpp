#include "step/input_dist.hpp"

#include <algorithm>

namespace rowstow::runtime {

using std::int64_t;
using std::uint32_t;

InputDist::InputDist(Context& context, const Shards& shards, Deduplication& deduplication)
    : context_(context),
      shards_(shards),
      deduplication_(deduplication),
      recv_splits_(context.upload(context.routes.recv_splits)),
      payloads_(context.upload(context.routes.payloads)),
      planned_room_(context.zeroed<std::byte>(&TierBytes::exchange, context.routes.payload_bytes)),
      errors_(context.zeroed<ops::ErrorFlags>(&TierBytes::workspace, 1)) {
  const RankPlan& plan = context.plan;
  const ExchangePlan& routes = context.routes;
  Arena& arena = context.arena;
  views_ = {context.upload(routes.tables), context.upload(routes.features),
            context.upload(routes.send_splits), context.upload(routes.block_starts),
            static_cast<int>(routes.features.size())};
  if (!routes.rows.views.empty()) requests_.emplace(context, deduplication);
  for (const TableGrid& grid : plan.tables) {
    max_parts_ = std::max<int64_t>(max_parts_, grid.parts());
  }

  const int64_t gaps = plan.world_size > 1 ? kMessageAlignment * plan.world_size : 0;
  const auto allocate = [&](int64_t counters, int64_t ids) {
    return Ids{context.zeroed<uint32_t>(&TierBytes::exchange, counters),
               arena.on_device<int64_t>(&TierBytes::exchange, ids + gaps),
               arena.on_device<float>(&TierBytes::exchange, plan.weighted ? ids + gaps : 0)};
  };
  counters_ = routes.sent_bags.back() + 1 + routes.chunks;
  received_ = sent_ = allocate(counters_, routes.sent_id_capacity);
  if (plan.world_size == 1) return;
  received_ = allocate(routes.received_bags.back() + 1, shards.summary().id_capacity);
  sent_offsets_ = arena.on_device<uint32_t>(&TierBytes::exchange, counters_);
  sent_scores_ = arena.on_device<float>(&TierBytes::exchange,
                                        plan.scored ? routes.sent_id_capacity + gaps : 0);
}

void InputDist::route(Slot& slot) {
  const RankPlan& plan = context_.plan;
  const ExchangePlan& routes = context_.routes;
  Stream stream = context_.input_stream;
  ops::Inputs& in = slot.inputs;
  in.tables = views_.tables;
  in.features = views_.features;
  in.send_splits = views_.send_splits;
  in.block_starts = views_.block_starts;
  in.feature_count = views_.feature_count;
  const bool alone = plan.world_size == 1;
  uint32_t* sent_offsets = alone ? slot.lookups.offsets : sent_offsets_;
  const int64_t ids = std::min(in.id_count, plan.id_capacity);
  slot.max_ids = std::min(ids * max_parts_, routes.sent_id_capacity);

  ops::Grid bags{routes.max_samples, in.feature_count};
  context_.launch(ops::CheckOffsets{bags, in, errors_}, stream);
  if (routes.rows.views.size() == plan.tables.size()) bags.items = 0;
  context_.launch(
      ops::CountIds{bags, in, errors_, sent_.lengths, ids, routes.chunks > 0 ? counters_ : 0},
      stream);
  if (requests_) requests_->collect(slot, errors_, sent_.lengths);
  context_.launch(ops::Scan{sent_.lengths, sent_offsets, counters_, deduplication_.workspace()},
                  stream);
  if (!alone) exchange_lengths(slot);
  bags.lanes = ids / plan.bags;
  context_.launch(ops::RouteIds{bags, in, errors_, context_.options.bad_ids == BadIds::kSkip,
                                sent_.lengths, sent_offsets, sent_.rows, sent_.weights,
                                alone ? slot.scores : sent_scores_, ids},
                  stream);
  context_.launch(ops::Seal{{plan.send_split_count}, in, sent_offsets, errors_, slot.lookups},
                  stream);
  if (const auto payloads = static_cast<int>(routes.payloads.size()); payloads > 0) {
    context_.launch(ops::PlacePayloads{{2, 1, 32}, in, payloads_, payloads}, stream);
  }
  if (requests_) requests_->write(slot, {sent_.rows, sent_.weights, sent_scores_});
  if (!alone) agree(slot);
  context_.copy_array(const_cast<ops::Fault*>(slot.host_faults), slot.faults, plan.world_size,
                      stream);
  context_.device.record(slot.routed, stream);
  context_.end_stage(Stage::kRoute, stream);
}

void InputDist::exchange_lengths(Slot& slot) {
  const ExchangePlan& routes = context_.routes;
  Stream stream = context_.input_stream;
  context_.end_stage(Stage::kRoute, stream);
  for (int peer = 0; peer < context_.plan.world_size; ++peer) {
    const uint32_t* sent = &routes.sent_bags[peer];
    const uint32_t* received = &routes.received_bags[peer];
    context_.exchanger.send(peer, sent_.lengths + sent[0], Bytes{4} * (sent[1] - sent[0]));
    context_.exchanger.receive(peer, received_.lengths + received[0],
                               Bytes{4} * (received[1] - received[0]));
  }
  context_.exchanger.exchange(stream);
  context_.end_stage(Stage::kExchange, stream);
  context_.launch(ops::Scan{received_.lengths, slot.lookups.offsets,
                            routes.received_bags.back() + 1, deduplication_.workspace()},
                  stream);
  const int send_splits = context_.plan.send_split_count;
  context_.launch(ops::MeasureRecvSplits{{shards_.count()},
                                         slot.lookups,
                                         recv_splits_,
                                         slot.inputs.split_counts + send_splits,
                                         slot.inputs.sequence_counts + send_splits,
                                         errors_},
                  stream);
}

void InputDist::agree(Slot& slot) {
  Stream stream = context_.input_stream;
  context_.end_stage(Stage::kRoute, stream);
  context_.exchanger.list_all_gather(slot.faults, sizeof(ops::Fault));
  context_.exchanger.exchange(stream);
  context_.end_stage(Stage::kExchange, stream);
  context_.copy_array(const_cast<uint32_t*>(slot.host_counts), slot.inputs.split_counts,
                      2 * std::int64_t{context_.routes.split_count()}, stream);
}

template <class Visit>
void InputDist::for_sent_ids(const Slot& slot, Visit visit) const {
  const RankPlan& plan = context_.plan;
  int64_t first = 0;
  for (int owner = 0; owner < plan.world_size; ++owner) {
    int64_t count = 0;
    for (const ShardId id : plan.shards[owner]) {
      count += slot.host_counts[plan.tables[id.table].send_split_of(id.block, id.part)];
    }
    if (count > 0) visit(owner, ops::message_start(static_cast<uint32_t>(first), owner), count);
    first += count;
  }
}

template <class Visit>
void InputDist::for_received_ids(const Slot& slot, Visit visit) const {
  const RankPlan& plan = context_.plan;
  int64_t first = 0;
  for (int source = 0; source < plan.world_size; ++source) {
    int64_t count = 0;
    for (int shard = 0; shard < shards_.count(); ++shard) {
      const int recv_split = context_.routes.recv_split_of(shard, source);
      if (recv_split >= 0) count += slot.host_counts[plan.send_split_count + recv_split];
    }
    if (count > 0) visit(source, first, count);
    first += count;
  }
}

void InputDist::make_room(Slot& slot) {
  slot.inputs.payloads = planned_room_;
  if (!requests_) return;
  const ExchangePlan& routes = context_.routes;
  Bytes needed[2]{};
  for (const ops::Payload& payload : routes.payloads) {
    for (const bool backward : {false, true})
      needed[backward] += payload.bytes(slot.host_sequence_counts[payload.split], backward);
  }
  const Bytes bytes = std::max(needed[0], needed[1]);
  if (bytes <= routes.payload_bytes) return;

  // The plan may have left no HBM. The slot's last batch is finished, so nothing uses its spill.
  ++context_.counters.spilled_batches;
  if (bytes > slot.spill.size()) {
    Allocator* allocator = context_.options.allocator;
    slot.spill = {};
    slot.spill = Buffer(allocator != nullptr ? *allocator : context_.device, bytes + bytes / 4,
                        MemoryKind::kPinned);
  }
  slot.inputs.payloads = static_cast<std::byte*>(slot.spill.data());
}

void InputDist::list_ids(Slot& slot) {
  make_room(slot);
  if (context_.plan.world_size == 1) return;
  Exchanger& exchanger = context_.exchanger;
  const bool weighted = context_.plan.weighted;
  const bool scored = context_.plan.scored;
  slot.max_ids = 0;
  for_sent_ids(slot, [&](int owner, int64_t first, int64_t count) {
    exchanger.send(owner, sent_.rows + first, count * 8);
    if (weighted) exchanger.send(owner, sent_.weights + first, count * 4);
    if (scored) exchanger.send(owner, sent_scores_ + first, count * 4);
  });
  for_received_ids(slot, [&](int source, int64_t first, int64_t count) {
    const uint32_t start = ops::message_start(static_cast<uint32_t>(first), source);
    exchanger.receive(source, received_.rows + start, count * 8);
    if (weighted) exchanger.receive(source, received_.weights + start, count * 4);
    if (scored) exchanger.receive(source, slot.scores + first, count * 4);
    slot.max_ids += count;
  });
  if (requests_) requests_->receive(slot);
}

void InputDist::receive(Slot& slot, Slot* next) {
  list_ids(slot);
  if (next != nullptr) {
    route(*next);
  } else if (context_.plan.world_size > 1) {
    context_.exchanger.exchange(context_.input_stream);
    context_.end_stage(Stage::kExchange, context_.input_stream);
  }
  deduplication_.describe(slot, received_.rows, received_.weights);
}

void InputDist::clear_errors() {
  context_.device.zero_async(errors_, sizeof *errors_, context_.input_stream);
}

void InputDist::return_to_sources(const Slot& slot, const float* received, float* sent,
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
