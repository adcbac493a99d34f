#include "step/output_dist.hpp"

#include <algorithm>

namespace rowstow::runtime {

OutputDist::OutputDist(Context& context, const Shards& shards, InputDist& input_dist,
                       const Deduplication& deduplication)
    : context_(context),
      shards_(shards),
      deduplication_(deduplication),
      pooled_(context, shards, input_dist) {
  const RankPlan& plan = context.plan;
  const ExchangePlan& routes = context.routes;
  matrices_ = {
      context.arena.on_device<ops::Rows>(&TierBytes::workspace, std::ssize(routes.features)),
      context.arena.on_device<ops::Rows>(&TierBytes::workspace, std::ssize(routes.segments)),
      context.zeroed<std::byte>(&TierBytes::exchange, routes.wire_bytes), true};
  if (const auto& requests = input_dist.requests()) rows_.emplace(context, *requests);
  exchanges_ = plan.world_size > 1 && plan.any_table(std::not_fn(&TableGrid::direct));
  microbatches_ = static_cast<int>(
      std::min<std::int64_t>(exchanges_ ? context.options.microbatches : 1, routes.max_samples));
  // Owners need to tell no gradient from zeros only where zeros would move a row.
  const auto moves_by_itself = [&](const TableGrid& grid) {
    const Optimizer& optimizer = optimizer_of(plan.spec, *grid.table);
    return grid.sends_outputs() &&
           (optimizer.type == OptimizerType::kAdam || optimizer.weight_decay != 0);
  };
  if (plan.any_table(moves_by_itself)) {
    present_ = context.zeroed<std::uint8_t>(&TierBytes::exchange,
                                            plan.world_size * std::ssize(plan.batch.features));
  }
}

void OutputDist::place_segments(const Pass& pass, bool by_presence, Stream stream) {
  const ops::Grid segments{std::ssize(context_.routes.segments)};
  const ops::Inputs& in = pass.slot.inputs;
  context_.launch(ops::PlaceSegments{segments, in, shards_.on_device(), deduplication_.segments(),
                                     matrices_, pass.backward(), by_presence ? present_ : nullptr,
                                     in.feature_count, deduplication_.no_rows()},
                  stream);
}

void OutputDist::place_outputs(const Slot& slot, const CallerRows& outputs, Stream stream) {
  outputs.place(context_, slot, deduplication_.no_rows(), matrices_.features, nullptr, stream);
  place_segments({slot, matrices_, Direction::kForward}, /*by_presence=*/false, stream);
}

void OutputDist::send_outputs(const Slot& slot, ops::Slice slice, Stream stream) {
  if (exchanges_) exchange({slot, matrices_, Direction::kForward}, slice, stream);
}

void OutputDist::assemble_outputs(const Slot& slot, Stream stream) {
  const Pass pass{slot, matrices_, Direction::kForward};
  if (exchanges_) context_.exchanger.leave(stream);
  pooled_.merge_bags(pass, {}, stream);
  pooled_.merge_sequences(pass, stream);
  context_.end_stage(Stage::kExchange, stream);
  if (rows_) rows_->pool(pass, stream);
}

void OutputDist::distribute_gradients(const Slot& slot, const CallerRows& gradients,
                                      Stream stream) {
  const Pass pass{slot, matrices_, Direction::kBackward};
  const int features = slot.inputs.feature_count;
  any_absent_ = gradients.by_feature;
  const bool by_presence = any_absent_ && present_ != nullptr;
  matrices_.aligned = gradients.aligned(context_.plan);
  gradients.place(context_, slot, deduplication_.no_rows(), matrices_.features,
                  by_presence ? present_ + context_.plan.rank * features : nullptr, stream);
  if (rows_) rows_->sum_gradients(pass, any_absent_, stream);
  pooled_.merge_sequences(pass, stream);
  if (by_presence) context_.exchanger.list_all_gather(present_, features);
  for (ops::Slice slice{0, microbatches_}; slice.index < slice.count; ++slice.index) {
    pooled_.merge_bags(pass, slice, stream);
    if (exchanges_) exchange(pass, slice, stream);
  }
  if (exchanges_) context_.exchanger.leave(stream);
  place_segments(pass, by_presence, stream);
  if (shards_.summary().any_scaled) {
    context_.launch(
        ops::ReadScales{{slot.max_ids, 1, 1, slot.received_ids}, slot.lookups, matrices_}, stream);
  }
  context_.end_stage(Stage::kExchange, stream);
}

void OutputDist::weigh_gradients(const Slot& slot, float* result, Stream stream) {
  const Pass pass{slot, matrices_, Direction::kBackward};
  if (slot.inputs.id_count > 0)
    context_.device.zero_async(result, slot.inputs.id_count * 4, stream);
  pooled_.weigh_gradients(pass, result, stream);
  if (weighs_on_source()) rows_->weigh_gradients(pass, result, stream);
}

void OutputDist::exchange(const Pass& pass, ops::Slice slice, Stream stream) {
  Stream entered = context_.exchanger.enter(stream);
  const bool relays_rows = rows_ && rows_->relays() && slice.index == 0;
  const auto send = [&](Hop hop) {
    if (slice.index == 0) list_payloads(pass, hop);
    pooled_.list_sums(pass, hop, slice);
    context_.exchanger.flush(entered);
  };
  if (pass.backward()) {
    if (relays_rows) {
      send(Hop::kSourcesHost);
      rows_->relay(pass, any_absent_, entered);
    }
    send(Hop::kAllRanks);
    pooled_.relay(pass, slice, entered);
    if (pooled_.relays()) send(Hop::kOwnersHost);
  } else {
    if (pooled_.relays()) send(Hop::kOwnersHost);
    pooled_.relay(pass, slice, entered);
    send(Hop::kAllRanks);
    if (relays_rows) {
      rows_->relay(pass, any_absent_, entered);
      send(Hop::kSourcesHost);
    }
  }
  context_.end_stage(Stage::kExchange, entered);
}

void OutputDist::list_payloads(const Pass& pass, Hop hop) {
  std::byte* start = pass.slot.inputs.payloads;
  for_messages(context_.routes.links, [&](Link link, std::size_t first, std::size_t end) {
    Bytes bytes = 0;
    for (const ops::Payload& payload :
         std::span(context_.routes.payloads).subspan(first, end - first)) {
      bytes += payload.bytes(pass.slot.host_sequence_counts[payload.split], pass.backward());
    }
    if (link.hop == hop && link.peer != context_.plan.rank) {
      context_.exchanger.list(link.peer, link.serves != pass.backward(), start, bytes);
    }
    start += bytes;
  });
}

}  // namespace rowstow::runtime
