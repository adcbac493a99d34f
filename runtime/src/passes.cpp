#include "passes.hpp"

#include <algorithm>
#include <limits>

namespace rowstow::runtime {

using std::int64_t;

Passes::Passes(Context& context, const Shards& shards, Router& router)
    : context_(context),
      shards_(shards),
      router_(router),
      wire_(context.zeroed<std::byte>(&TierBytes::exchange, context.wiring.wire_bytes)),
      merges_(context.upload(context.wiring.merges)),
      merge_inputs_(context.upload(context.wiring.merge_inputs)),
      sequence_tables_(context.upload(context.wiring.sequence_tables)),
      rates_(context.arena.on_device<ops::Rates>(&TierBytes::workspace, shards.count())) {
  const Model& model = context.model;
  exchanges_rows_ =
      model.world_size > 1 && model.any_table([](const TableGrid& grid) { return !grid.direct; });
  relays_ = model.any_table(
      [](const TableGrid& grid) { return grid.layout->reduces_in_host(grid.split); });
  shares_ = shards.replicas().count > 0 ||
            model.any_table([](const TableGrid& grid) { return grid.shares_squares(); });
  microbatches_ = static_cast<int>(std::min<int64_t>(
      exchanges_rows_ ? context.options.microbatches : 1, context.wiring.most_samples));
  for (const ops::PieceView& piece : context.wiring.pieces) {
    merge_lanes_ = std::max(merge_lanes_, (piece.columns + 3) / 4);
  }
  for (const int table : context.wiring.sequence_tables) {
    longest_sequence_ = std::max(longest_sequence_, model.tables[table].layout->id_capacity());
  }
  if (!model.weighted) return;
  received_weight_gradients_ = sent_weight_gradients_ =
      context.arena.on_device<float>(&TierBytes::exchange, context.wiring.sent_id_capacity);
  if (model.world_size == 1) return;
  received_weight_gradients_ =
      context.arena.on_device<float>(&TierBytes::exchange, shards.summary().id_capacity);
}

ops::Grid Passes::received_ids(const Slot& slot) const {
  return {slot.most_ids, 1, shards_.summary().lanes,
          slot.lookups.offsets + context_.wiring.received_bags.back()};
}

void Passes::forward(const Slot& slot, void* output, Stream stream) {
  const Wiring& wiring = context_.wiring;
  const ops::Matrices outputs{output, wire_};
  if (shards_.summary().any_sequence) {
    context_.launch(ops::Gather{received_ids(slot), slot.lookups, outputs}, stream);
  }
  for (ops::Slice slice{0, microbatches_}; slice.index < slice.count; ++slice.index) {
    const ops::Grid bags{slice.most(wiring.most_samples), wiring.pooled_segments,
                         shards_.summary().lanes};
    context_.launch(ops::Pool{bags, slot.lookups, router_.segments(), outputs, slice}, stream);
    context_.end_stage(Stage::kLookup, stream);
    if (exchanges_rows_) exchange_rows(slot, slice, Direction::kForward, stream);
  }
  if (exchanges_rows_) context_.exchanger.leave(stream);
  merge_bags(0, wiring.caller_merges, slot, outputs, {}, Direction::kForward, stream);
  merge_sequences(slot, outputs, Direction::kForward, stream);
  context_.end_stage(Stage::kExchange, stream);
}

void Passes::backward(const Slot& slot, const void* gradient, const StepOptions& options,
                      int64_t step, Stream stream) {
  // Nothing writes the caller's matrix in this direction.
  const ops::Matrices gradients{const_cast<void*>(gradient), wire_};
  merge_sequences(slot, gradients, Direction::kBackward, stream);
  for (ops::Slice slice{0, microbatches_}; slice.index < slice.count; ++slice.index) {
    merge_bags(0, context_.wiring.caller_merges, slot, gradients, slice, Direction::kBackward,
               stream);
    if (exchanges_rows_) exchange_rows(slot, slice, Direction::kBackward, stream);
  }
  if (exchanges_rows_) context_.exchanger.leave(stream);
  context_.end_stage(Stage::kExchange, stream);
  if (options.weight_gradients != nullptr) {
    weigh_gradients(slot, gradients, options.weight_gradients, stream);
  }

  const ops::Lookups& lookups = slot.lookups;
  const Shards::Replicas& replicas = shards_.replicas();
  const int lanes = shards_.summary().lanes;
  const int ranks = context_.options.average_gradients ? context_.model.world_size : 1;
  const ops::Scaling scaling{
      static_cast<float>(1 / (options.loss_scale * ranks)),
      static_cast<float>(options.max_gradient.value_or(std::numeric_limits<double>::infinity()))};
  context_.launch(ops::PrepareRates{{shards_.count()},
                                    shards_.on_device(),
                                    rates_,
                                    options.learning_rate.value_or(-1),
                                    options.learning_rate_factor,
                                    step},
                  stream);
  const int64_t windows = (slot.most_ids + kGradientGroup - 1) / kGradientGroup;
  context_.launch(ops::SumGroups{{windows, 1, lanes}, lookups, gradients}, stream);
  ops::Update update{{slot.most_ids, 1, lanes, &lookups.totals->runs},
                     ops::Phase::kShare,
                     lookups,
                     gradients,
                     rates_,
                     replicas.shards,
                     scaling,
                     step,
                     shards_.summary().any_rowwise};
  if (shares_) {
    if (replicas.count > 0) {
      context_.device.zero_async(replicas.gradients, context_.model.world_size * replicas.slice * 4,
                                 stream);
    }
    context_.launch(update, stream);
    context_.end_stage(Stage::kUpdate, stream);
    share_between_shards(slot, stream);
  }
  update.phase = ops::Phase::kApply;
  context_.launch(update, stream);
  update.phase = ops::Phase::kReplicas;
  update.grid = {replicas.most_rows, replicas.count, lanes};
  context_.launch(update, stream);
  context_.end_stage(Stage::kUpdate, stream);
}

void Passes::merge_bags(int first, int end, const Slot& slot, ops::Matrices matrices,
                        ops::Slice slice, Direction direction, Stream stream) {
  if (first == end) return;
  const ops::Grid bags{slice.most(context_.wiring.most_samples), end - first, merge_lanes_};
  context_.launch(ops::MergeBags{bags, merges_ + first, merge_inputs_, slot.inputs.offsets,
                                 matrices, slice, direction == Direction::kBackward},
                  stream);
}

void Passes::merge_sequences(const Slot& slot, ops::Matrices matrices, Direction direction,
                             Stream stream) {
  const ops::Grid ids{std::min(longest_sequence_, slot.inputs.id_count),
                      static_cast<int>(context_.wiring.sequence_tables.size()), merge_lanes_};
  context_.launch(ops::MergeSequences{ids, slot.inputs, sequence_tables_, matrices,
                                      direction == Direction::kBackward},
                  stream);
}

void Passes::exchange_rows(const Slot& slot, ops::Slice slice, Direction direction, Stream stream) {
  const Wiring& wiring = context_.wiring;
  Stream entered = context_.exchanger.enter(stream);
  const auto hop = [&](int index) {
    if (index == 0 && !relays_) return;
    if (index == 1 && slice.index == 0) list_sequences(slot, direction);
    list_matrices(index, slice, direction);
    context_.exchanger.flush(entered);
  };
  hop(direction == Direction::kForward ? 0 : 1);
  merge_bags(wiring.caller_merges, static_cast<int>(wiring.merges.size()), slot, {nullptr, wire_},
             slice, direction, entered);
  hop(direction == Direction::kForward ? 1 : 0);
  context_.end_stage(Stage::kExchange, entered);
}

void Passes::list_rows(int peer, bool outgoing, int64_t offset, int64_t elements, DataType type) {
  std::byte* data = wire_ + offset * size_of(type);
  if (outgoing) {
    context_.exchanger.send(peer, data, elements * size_of(type));
  } else {
    context_.exchanger.receive(peer, data, elements * size_of(type));
  }
}

void Passes::list_matrices(int hop, ops::Slice slice, Direction direction) {
  const bool forward = direction == Direction::kForward;
  for (const WireMatrix& matrix : context_.wiring.matrices) {
    if (matrix.hop != hop) continue;
    const int64_t begin = slice.begin(matrix.samples);
    list_rows(matrix.peer, matrix.outgoing == forward,
              matrix.place.offset + begin * matrix.place.stride,
              (slice.end(matrix.samples) - begin) * matrix.place.stride,
              forward ? matrix.forward_type : matrix.backward_type);
  }
}

void Passes::list_sequences(const Slot& slot, Direction direction) {
  const Model& model = context_.model;
  const Wiring& wiring = context_.wiring;
  const bool forward = direction == Direction::kForward;
  // Both ends list a pair's messages in the order of the owner's shards.
  for (int owner = 0; owner < model.world_size && !wiring.sequence_tables.empty(); ++owner) {
    for (int shard = 0; shard < std::ssize(model.shards[owner]); ++shard) {
      const ShardId id = model.shards[owner][shard];
      const TableGrid& grid = model.tables[id.table];
      if (!grid.sequence || grid.direct) continue;
      const DataType type = forward ? grid.forward_type : grid.backward_type;
      const int64_t columns = grid.columns_of(id.part);
      if (owner != model.rank) {
        const int piece = grid.piece_of(id.block, id.part);
        int64_t offset = wiring.pieces[piece].wire_offset;
        for (int block = 0; block < id.block; ++block) {
          offset += slot.host_counts[grid.piece_of(block, id.part)] * columns;
        }
        list_rows(owner, !forward, offset, slot.host_counts[piece] * columns, type);
        continue;
      }
      int64_t offset = wiring.sequence_offsets[shard];
      for (int source = 0; source < model.world_size; ++source) {
        const int64_t elements =
            slot.host_counts[model.piece_count + wiring.arrival_of(shard, source)] * columns;
        if (source != model.rank) list_rows(source, forward, offset, elements, type);
        offset += elements;
      }
    }
  }
}

void Passes::weigh_gradients(const Slot& slot, ops::Matrices gradients, float* result,
                             Stream stream) {
  const Model& model = context_.model;
  if (slot.inputs.id_count > 0)
    context_.device.zero_async(result, slot.inputs.id_count * 4, stream);
  context_.launch(
      ops::WeighGradients{received_ids(slot), slot.lookups, gradients, received_weight_gradients_},
      stream);
  if (model.world_size > 1) {
    context_.end_stage(Stage::kUpdate, stream);
    router_.return_to_sources(slot, received_weight_gradients_, sent_weight_gradients_, stream);
    context_.end_stage(Stage::kExchange, stream);
  }
  const ops::Grid bags{context_.wiring.most_samples, slot.inputs.feature_count,
                       slot.inputs.id_count / model.bags};
  context_.launch(ops::MergeWeightGradients{bags, slot.inputs, sent_weight_gradients_, result},
                  stream);
}

void Passes::share_between_shards(const Slot& slot, Stream stream) {
  const Model& model = context_.model;
  Exchanger& exchanger = context_.exchanger;
  Stream entered = exchanger.enter(stream);
  for (const SquaresLink& link : context_.wiring.squares) {
    // Only the device knows the distinct rows, so a message has room for every id.
    const ops::ShardView& shard = shards_[link.shard];
    int64_t ids = model.world_size == 1 ? std::min<int64_t>(slot.most_ids, shard.id_capacity) : 0;
    for (int source = 0; model.world_size > 1 && source < shard.sources; ++source) {
      ids += slot.host_counts[model.piece_count + shard.first_arrival + source];
    }
    float* squares = shard.squares + int64_t{link.part} * shard.id_capacity;
    if (link.outgoing) {
      exchanger.send(link.peer, squares, ids * 4);
    } else {
      exchanger.receive(link.peer, squares, ids * 4);
    }
  }

  // An all-reduce: each rank adds up one slice of the replicas' gradients, and hands it round.
  const Shards::Replicas& replicas = shards_.replicas();
  const int64_t slice = replicas.slice;
  for (int peer = 0; replicas.count > 0 && peer < model.world_size; ++peer) {
    exchanger.send(peer, replicas.gradients + peer * slice, slice * 4);
    exchanger.receive(peer, replicas.slices + peer * slice, slice * 4);
  }
  exchanger.flush(entered);
  if (replicas.count > 0) {
    float* own = replicas.gradients + model.rank * slice;
    context_.launch(ops::SumSlices{{slice}, replicas.slices, model.world_size, own}, entered);
    for (int peer = 0; peer < model.world_size; ++peer) {
      if (peer == model.rank) continue;
      exchanger.send(peer, own, slice * 4);
      exchanger.receive(peer, replicas.gradients + peer * slice, slice * 4);
    }
    exchanger.flush(entered);
  }
  exchanger.leave(stream);
  context_.end_stage(Stage::kExchange, stream);
}

}  // namespace rowstow::runtime
