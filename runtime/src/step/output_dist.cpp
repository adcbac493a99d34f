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
  exchanges_ = plan.world_size > 1 && plan.any_table(std::not_fn(&TableGrid::direct));
  microbatches_ = static_cast<int>(
      std::min<std::int64_t>(exchanges_ ? context.options.microbatches : 1, routes.max_samples));
  // Owners need to tell no gradient from zeros only where zeros would move a row.
  const auto moves_by_itself = [&](const TableGrid& grid) {
    const Optimizer& optimizer = optimizer_of(plan.spec, *grid.table);
    return !grid.direct && (optimizer.type == OptimizerType::kAdam || optimizer.weight_decay != 0);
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
  pooled_.merge_sequences(pass, stream);
  if (by_presence) context_.exchanger.list_all_gather(present_, features);
  for (ops::Slice slice{0, microbatches_}; slice.index < slice.count; ++slice.index) {
    pooled_.merge_bags(pass, slice, stream);
    if (exchanges_) exchange(pass, slice, stream);
  }
  if (exchanges_) context_.exchanger.leave(stream);
  place_segments(pass, by_presence, stream);
  context_.end_stage(Stage::kExchange, stream);
}

void OutputDist::exchange(const Pass& pass, ops::Slice slice, Stream stream) {
  Stream entered = context_.exchanger.enter(stream);
  const auto hop = [&](Hop which) {
    if (which == Hop::kOwnersHost && !pooled_.relays()) return;
    if (which == Hop::kAllRanks && slice.index == 0) list_payloads(pass);
    pooled_.list_sums(pass, which, slice);
    context_.exchanger.flush(entered);
  };
  hop(pass.backward() ? Hop::kAllRanks : Hop::kOwnersHost);
  pooled_.relay(pass, slice, entered);
  hop(pass.backward() ? Hop::kOwnersHost : Hop::kAllRanks);
  context_.end_stage(Stage::kExchange, entered);
}

void OutputDist::list_payloads(const Pass& pass) {
  const RankPlan& plan = context_.plan;
  const std::vector<ops::Payload>& payloads = context_.routes.payloads;
  const auto owned = [&](const ops::Payload& one) { return one.split >= plan.send_split_count; };
  std::byte* start = matrices_.wire + context_.routes.first_payload_byte;
  for (auto next = payloads.begin(); next != payloads.end();) {
    const ops::Payload& first = *next;
    Bytes bytes = 0;
    for (; next != payloads.end() && next->peer == first.peer && owned(*next) == owned(first);
         ++next) {
      bytes += next->bytes(pass.slot.host_sequence_counts[next->split], pass.backward());
    }
    if (first.peer != plan.rank) {
      context_.exchanger.list(first.peer, owned(first) != pass.backward(), start, bytes);
    }
    start += bytes;
  }
}

}  // namespace rowstow::runtime
