#include "step/rows_exchange.hpp"

#include <algorithm>

namespace rowstow::runtime {

RowsExchange::RowsExchange(Context& context, const RowRequests& requests)
    : context_(context), requests_(requests) {
  const RowRoutes& routes = context.routes.rows;
  for (const int tier : {0, 1}) {
    segments_[tier] = context.arena.on_device<ops::Rows>(&TierBytes::workspace,
                                                         requests.tier(tier).segment_count);
  }
  bool weighted = false;
  for (const ops::RowsView& view : routes.views) {
    const Table& table = *context.plan.tables[view.table].table;
    lanes_ = std::max(lanes_, static_cast<int>(table.embedding_dim + 3) / 4);
    any_scaled_ = any_scaled_ || view.format.scaled;
    weighted = weighted || table.weighted;
  }
  if (!weighted) return;
  weight_gradients_ = context.arena.on_device<float>(&TierBytes::exchange, routes.ids[0]);
  measures_ =
      context.arena.on_device<std::uint32_t>(&TierBytes::workspace, 3 * std::ssize(routes.views));
}

ops::Grid RowsExchange::ids_of(const Slot& slot, int tier, int lanes) const {
  return {slot.max_tier_ids[tier], 1, lanes,
          slot.requests.tier(tier == 1).lookups.offsets + context_.routes.rows.bags[tier]};
}

ops::Grid RowsExchange::runs_of(const Slot& slot, int tier) const {
  return {slot.max_tier_ids[tier], 1, lanes_, &slot.requests.tier(tier == 1).lookups.totals->runs};
}

ops::Matrices RowsExchange::matrices_of(const Pass& pass, int tier) const {
  ops::Matrices matrices = pass.matrices;
  matrices.segments = segments_[tier];
  return matrices;
}

ops::Matrices RowsExchange::place(const Pass& pass, int tier, Stream stream) {
  const RowRequests::TierViews& views = requests_.tier(tier);
  const ops::Matrices matrices = matrices_of(pass, tier);
  context_.launch(ops::PlaceSegments{{views.segment_count},
                                     pass.slot.inputs,
                                     views.shards,
                                     views.segments,
                                     matrices,
                                     pass.backward()},
                  stream);
  return matrices;
}

void RowsExchange::pool(const Pass& pass, Stream stream) {
  const Slot& slot = pass.slot;
  const RowRequests::TierViews& views = requests_.tier(0);
  const ops::Lookups& lookups = slot.requests.first.lookups;
  context_.launch(ops::CollectRows{runs_of(slot, 0), slot.inputs, slot.requests, false}, stream);
  context_.end_stage(Stage::kExchange, stream);
  const ops::Matrices outputs = place(pass, 0, stream);
  if (views.pooled_segments < views.segment_count) {
    context_.launch(ops::Gather{ids_of(slot, 0, lanes_), lookups, outputs, views.pooled_segments},
                    stream);
  }
  if (views.pooled_segments > 0) {
    const ops::Bags bags{lookups, views.segments, views.pooled_segments, nullptr,
                         context_.scales_ids()};
    const ops::Grid ids = ids_of(slot, 0, lanes_);
    context_.launch_levels(ops::SumBagGroups{{}, bags, ids.count}, ids.items, lanes_, stream);
    context_.launch(
        ops::Pool{{context_.routes.max_samples, views.pooled_segments, lanes_}, bags, outputs},
        stream);
  }
  context_.end_stage(Stage::kLookup, stream);
}

void RowsExchange::send_gradients(const Pass& pass, int tier, bool any_absent, Stream stream) {
  const Slot& slot = pass.slot;
  const ops::Lookups& lookups = slot.requests.tier(tier == 1).lookups;
  const ops::Matrices gradients = place(pass, tier, stream);
  if (tier == 1 && any_scaled_)
    context_.launch(ops::ReadScales{ids_of(slot, 1, 1), lookups, gradients}, stream);
  if (tier == 0 || slot.requests.members > kGradientGroup) {
    context_.launch_levels(ops::SumGroups{{}, lookups, gradients}, slot.max_tier_ids[tier], lanes_,
                           stream);
  }
  context_.launch(ops::SendGradients{runs_of(slot, tier), slot.inputs, slot.requests, tier == 1,
                                     gradients, any_absent},
                  stream);
}

void RowsExchange::sum_gradients(const Pass& pass, bool any_absent, Stream stream) {
  send_gradients(pass, 0, any_absent, stream);
  context_.end_stage(Stage::kUpdate, stream);
}

void RowsExchange::relay(const Pass& pass, bool any_absent, Stream stream) {
  if (pass.backward()) return send_gradients(pass, 1, any_absent, stream);
  const Slot& slot = pass.slot;
  context_.launch(
      ops::CollectRows{runs_of(slot, 1), slot.inputs, slot.requests, true, place(pass, 1, stream)},
      stream);
}

void RowsExchange::weigh_gradients(const Pass& pass, float* result, Stream stream) {
  const ops::Lookups& lookups = pass.slot.requests.first.lookups;
  const int tables = requests_.tier(0).shard_count;
  ops::Inputs own = requests_.own_inputs(pass.slot);
  own.split_starts = measures_;
  own.split_counts = measures_ + tables;
  own.sequence_counts = own.split_counts + tables;
  context_.launch(ops::MeasureSendSplits{{tables}, own, lookups.offsets}, stream);
  context_.launch(ops::WeighGradients{ids_of(pass.slot, 0, lanes_), lookups, matrices_of(pass, 0),
                                      weight_gradients_},
                  stream);
  const ops::Grid bags{context_.routes.max_samples, own.feature_count,
                       own.id_count / context_.plan.bags};
  context_.launch(ops::MergeWeightGradients{bags, own, weight_gradients_, result}, stream);
}

}  // namespace rowstow::runtime
