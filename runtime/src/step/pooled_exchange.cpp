#include "step/pooled_exchange.hpp"

#include <algorithm>

namespace rowstow::runtime {

PooledExchange::PooledExchange(Context& context, const Shards& shards, InputDist& input_dist)
    : context_(context),
      shards_(shards),
      input_dist_(input_dist),
      merges_(context.upload(context.routes.merges)),
      merge_inputs_(context.upload(context.routes.merge_inputs)),
      merged_sequences_(context.upload(context.routes.merged_sequences)) {
  const RankPlan& plan = context.plan;
  for (const ops::SendSplit& split : context.routes.send_splits) {
    lanes_ = std::max(lanes_, (split.columns + 3) / 4);
  }
  for (const TableGrid& grid : plan.tables) {
    relays_ = relays_ || grid.layout->reduces_in_host(grid.split);
    if (!grid.sends_sequences()) continue;
    longest_sequence_ = std::max(longest_sequence_, grid.layout->id_capacity());
  }
  weighted_ = std::ranges::any_of(context.routes.tables, &ops::TableView::weighted);
  if (!weighted_) return;
  received_weight_gradients_ = sent_weight_gradients_ = context.arena.on_device<float>(
      &TierBytes::exchange, context.routes.sent_id_capacity + kMessageAlignment * plan.world_size);
  if (plan.world_size == 1) return;
  received_weight_gradients_ =
      context.arena.on_device<float>(&TierBytes::exchange, shards.summary().id_capacity);
}

void PooledExchange::merge(int first, int end, const Pass& pass, ops::Slice slice, Stream stream) {
  const ops::Grid bags{slice.longest(context_.routes.max_samples), end - first, lanes_};
  context_.launch(ops::MergeBags{bags, pass.slot.inputs, merges_ + first, merge_inputs_,
                                 pass.matrices, slice, pass.backward()},
                  stream);
}

void PooledExchange::merge_bags(const Pass& pass, ops::Slice slice, Stream stream) {
  merge(0, context_.routes.caller_merges, pass, slice, stream);
}

void PooledExchange::relay(const Pass& pass, ops::Slice slice, Stream stream) {
  const ExchangePlan& routes = context_.routes;
  merge(routes.caller_merges, static_cast<int>(routes.merges.size()), pass, slice, stream);
}

void PooledExchange::merge_sequences(const Pass& pass, Stream stream) {
  const ops::Inputs& in = pass.slot.inputs;
  const ops::Grid ids{std::min(longest_sequence_, in.id_count),
                      static_cast<int>(context_.routes.merged_sequences.size()), lanes_};
  context_.launch(ops::MergeSequences{ids, in, merged_sequences_, pass.matrices, pass.backward()},
                  stream);
}

void PooledExchange::list_sums(const Pass& pass, Hop hop, ops::Slice slice) {
  for (const WireMatrix& matrix : context_.routes.matrices) {
    if (matrix.hop != hop) continue;
    const int size = size_of(pass.backward() ? matrix.backward_type : matrix.forward_type);
    const Bytes row = matrix.place.stride * size;
    const std::int64_t begin = slice.begin(matrix.samples);
    context_.exchanger.list(matrix.peer, matrix.outgoing != pass.backward(),
                            pass.matrices.wire + matrix.place.offset * size + begin * row,
                            (slice.end(matrix.samples) - begin) * row);
  }
}

void PooledExchange::weigh_gradients(const Pass& pass, float* result, Stream stream) {
  const Slot& slot = pass.slot;
  const ops::Inputs& in = slot.inputs;
  if (!weighted_) return;
  const ops::Grid ids{slot.max_ids, 1, shards_.summary().lanes, slot.received_ids};
  context_.launch(ops::WeighGradients{ids, slot.lookups, pass.matrices, received_weight_gradients_},
                  stream);
  if (context_.plan.world_size > 1) {
    context_.end_stage(Stage::kUpdate, stream);
    input_dist_.return_to_sources(slot, received_weight_gradients_, sent_weight_gradients_, stream);
    context_.end_stage(Stage::kExchange, stream);
  }
  const ops::Grid bags{context_.routes.max_samples, in.feature_count,
                       in.id_count / context_.plan.bags};
  context_.launch(ops::MergeWeightGradients{bags, in, sent_weight_gradients_, result}, stream);
}

}  // namespace rowstow::runtime
