#include "passes.hpp"

#include <algorithm>
#include <limits>

namespace rowstow::runtime {

using std::int64_t;

Passes::Passes(Context& context, const Shards& shards, Router& router)
    : context_(context),
      shards_(shards),
      router_(router),
      matrices_{context.arena.on_device<ops::Rows>(&TierBytes::workspace,
                                                   std::ssize(context.wiring.features)),
                context.arena.on_device<ops::Rows>(&TierBytes::workspace,
                                                   std::ssize(context.wiring.segments)),
                context.zeroed<std::byte>(&TierBytes::exchange, context.wiring.wire_bytes), true},
      merges_(context.upload(context.wiring.merges)),
      merge_inputs_(context.upload(context.wiring.merge_inputs)),
      merged_sequences_(context.upload(context.wiring.merged_sequences)),
      rates_(context.arena.on_device<ops::Rates>(&TierBytes::workspace, shards.count())),
      overflows_(context.zeroed<std::int32_t>(&TierBytes::exchange, context.model.world_size)) {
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
  for (const TableGrid& grid : model.tables) {
    if (!grid.sends_sequences()) continue;
    longest_sequence_ = std::max(longest_sequence_, grid.layout->id_capacity());
  }
  // Owners need to tell no gradient from zeros only where zeros would move a row.
  const auto moves_by_itself = [&](const TableGrid& grid) {
    const Optimizer& optimizer = optimizer_of(model.spec, *grid.table);
    return !grid.direct && (optimizer.type == OptimizerType::kAdam || optimizer.weight_decay != 0);
  };
  if (model.any_table(moves_by_itself)) {
    present_ = context.zeroed<std::uint8_t>(&TierBytes::exchange,
                                            model.world_size * std::ssize(model.batch.features));
  }
  if (!model.weighted) return;
  received_weight_gradients_ = sent_weight_gradients_ =
      context.arena.on_device<float>(&TierBytes::exchange, context.wiring.sent_id_capacity);
  if (model.world_size == 1) return;
  received_weight_gradients_ =
      context.arena.on_device<float>(&TierBytes::exchange, shards.summary().id_capacity);
}

ops::Grid Passes::received_ids(const Slot& slot) const {
  return {slot.most_ids, 1, shards_.summary().lanes, slot.received_ids};
}

void Passes::place_segments(const Slot& slot, Direction direction, bool by_presence,
                            Stream stream) {
  context_.launch(ops::PlaceSegments{{std::ssize(context_.wiring.segments)},
                                     slot.inputs,
                                     shards_.on_device(),
                                     router_.segments(),
                                     matrices_,
                                     direction == Direction::kBackward,
                                     by_presence ? present_ : nullptr,
                                     slot.inputs.feature_count,
                                     router_.no_rows()},
                  stream);
}

void Passes::forward(const Slot& slot, const CallerRows& outputs, Stream stream) {
  const Wiring& wiring = context_.wiring;
  outputs.place(context_, slot, router_.no_rows(), matrices_.features, nullptr, stream);
  place_segments(slot, Direction::kForward, /*by_presence=*/false, stream);
  if (shards_.summary().any_sequence) {
    context_.launch(
        ops::Gather{received_ids(slot), slot.lookups, matrices_, wiring.pooled_segments}, stream);
  }
  for (ops::Slice slice{0, microbatches_}; slice.index < slice.count; ++slice.index) {
    const ops::Grid bags{slice.most(wiring.most_samples), wiring.pooled_segments,
                         shards_.summary().lanes};
    context_.launch(ops::Pool{bags, slot.lookups, router_.segments(), matrices_, slice}, stream);
    context_.end_stage(Stage::kLookup, stream);
    if (exchanges_rows_) exchange_rows(slot, slice, Direction::kForward, stream);
  }
  if (exchanges_rows_) context_.exchanger.leave(stream);
  merge_bags(0, wiring.caller_merges, slot, {}, Direction::kForward, stream);
  merge_sequences(slot, Direction::kForward, stream);
  context_.end_stage(Stage::kExchange, stream);
}

void Passes::distribute(const Slot& slot, const CallerRows& gradients, Stream stream) {
  const int features = slot.inputs.feature_count;
  any_absent_ = gradients.by_feature;
  const bool by_presence = any_absent_ && present_ != nullptr;
  matrices_.aligned = gradients.aligned(context_.model);
  gradients.place(context_, slot, router_.no_rows(), matrices_.features,
                  by_presence ? present_ + context_.model.rank * features : nullptr, stream);
  merge_sequences(slot, Direction::kBackward, stream);
  if (by_presence) list_all_gather(present_, features);
  for (ops::Slice slice{0, microbatches_}; slice.index < slice.count; ++slice.index) {
    merge_bags(0, context_.wiring.caller_merges, slot, slice, Direction::kBackward, stream);
    if (exchanges_rows_) exchange_rows(slot, slice, Direction::kBackward, stream);
  }
  if (exchanges_rows_) context_.exchanger.leave(stream);
  place_segments(slot, Direction::kBackward, by_presence, stream);
  context_.end_stage(Stage::kExchange, stream);
}

void Passes::decide_skip(const Slot& slot, float* found, ops::Skips* skips, Stream stream) {
  const Model& model = context_.model;
  std::int32_t* own = overflows_ + model.rank;
  const ops::Grid runs{slot.most_ids, 1, shards_.summary().lanes, &slot.lookups.totals->runs};
  context_.launch(ops::FindOverflow{runs, slot.lookups, matrices_, own}, stream);
  if (found != nullptr) context_.launch(ops::AdoptOverflow{{1}, found, own}, stream);
  context_.end_stage(Stage::kUpdate, stream);
  list_all_gather(overflows_, sizeof *own);
  context_.exchanger.exchange(stream);
  context_.end_stage(Stage::kExchange, stream);
  context_.launch(
      ops::DecideSkip{
          {1}, overflows_, model.rank, model.world_size, slot.inputs.fault, skips, found},
      stream);
}

void Passes::prepare_rates(const StepOptions& options, int64_t step, const ops::Skips* skips,
                           Stream stream) {
  const int ranks = context_.options.average_gradients ? context_.model.world_size : 1;
  // Negative for the table's own, so that unchanged rates take one launch however they differ.
  const auto rate_of = [&](int s) {
    if (options.table_learning_rates.empty()) return options.learning_rate.value_or(-1);
    const double rate = options.table_learning_rates[shards_.table_of(s).spec_index];
    return rate == shards_[s].rule.learning_rate ? -1 : rate;
  };
  for (int first = 0, end = 0; first < shards_.count(); first = end) {
    while (end < shards_.count() && rate_of(end) == rate_of(first)) ++end;
    context_.launch(ops::PrepareRates{{end - first},
                                      shards_.on_device() + first,
                                      rates_ + first,
                                      rate_of(first),
                                      options.learning_rate_factor,
                                      step,
                                      options.loss_scale * ranks,
                                      options.device_loss_scale,
                                      skips,
                                      scales_loss(options)},
                    stream);
  }
}

void Passes::update(const Slot& slot, const StepOptions& options, int64_t step, ops::Skips* skips,
                    Stream stream) {
  const ops::Lookups& lookups = slot.lookups;
  const Shards::Replicas& replicas = shards_.replicas();
  const int lanes = shards_.summary().lanes;
  const int64_t windows = (slot.most_ids + kGradientGroup - 1) / kGradientGroup;
  context_.launch(ops::SumGroups{{windows, 1, lanes}, lookups, matrices_}, stream);
  if (scales_loss(options)) decide_skip(slot, options.found_overflow, skips, stream);
  prepare_rates(options, step, skips, stream);
  ops::Update update{
      {slot.most_ids, 1, lanes, &lookups.totals->runs},
      ops::Phase::kShare,
      lookups,
      matrices_,
      rates_,
      replicas.shards,
      static_cast<float>(options.max_gradient.value_or(std::numeric_limits<double>::infinity())),
      step,
      shards_.summary().any_rowwise,
      any_absent_};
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

void Passes::merge_bags(int first, int end, const Slot& slot, ops::Slice slice, Direction direction,
                        Stream stream) {
  if (first == end) return;
  const ops::Grid bags{slice.most(context_.wiring.most_samples), end - first, merge_lanes_};
  context_.launch(ops::MergeBags{bags, slot.inputs, merges_ + first, merge_inputs_, matrices_,
                                 slice, direction == Direction::kBackward},
                  stream);
}

void Passes::merge_sequences(const Slot& slot, Direction direction, Stream stream) {
  const ops::Grid ids{std::min(longest_sequence_, slot.inputs.id_count),
                      static_cast<int>(context_.wiring.merged_sequences.size()), merge_lanes_};
  context_.launch(ops::MergeSequences{ids, slot.inputs, merged_sequences_, matrices_,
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
  merge_bags(wiring.caller_merges, static_cast<int>(wiring.merges.size()), slot, slice, direction,
             entered);
  hop(direction == Direction::kForward ? 1 : 0);
  context_.end_stage(Stage::kExchange, entered);
}

void Passes::list(int peer, bool outgoing, Bytes offset, Bytes bytes) {
  if (outgoing) {
    context_.exchanger.send(peer, matrices_.wire + offset, bytes);
  } else {
    context_.exchanger.receive(peer, matrices_.wire + offset, bytes);
  }
}

void Passes::list_all_gather(void* array, Bytes share) {
  auto* const shares = static_cast<std::byte*>(array);
  const int rank = context_.model.rank;
  for (int peer = 0; peer < context_.model.world_size; ++peer) {
    if (peer == rank) continue;
    context_.exchanger.send(peer, shares + rank * share, share);
    context_.exchanger.receive(peer, shares + peer * share, share);
  }
}

void Passes::list_matrices(int hop, ops::Slice slice, Direction direction) {
  const bool forward = direction == Direction::kForward;
  for (const WireMatrix& matrix : context_.wiring.matrices) {
    if (matrix.hop != hop) continue;
    const int size = size_of(forward ? matrix.forward_type : matrix.backward_type);
    const int64_t begin = slice.begin(matrix.samples);
    list(matrix.peer, matrix.outgoing == forward,
         (matrix.place.offset + begin * matrix.place.stride) * size,
         (slice.end(matrix.samples) - begin) * matrix.place.stride * size);
  }
}

void Passes::list_sequences(const Slot& slot, Direction direction) {
  const Model& model = context_.model;
  const std::vector<ops::Parcel>& parcels = context_.wiring.parcels;
  const bool backward = direction == Direction::kBackward;
  const auto arrives = [&](const ops::Parcel& parcel) { return parcel.piece >= model.piece_count; };
  Bytes start = context_.wiring.first_parcel_byte;
  for (auto next = parcels.begin(); next != parcels.end();) {
    const ops::Parcel& first = *next;
    Bytes bytes = 0;
    for (; next != parcels.end() && next->peer == first.peer && arrives(*next) == arrives(first);
         ++next) {
      bytes += next->bytes(slot.host_sequence_counts[next->piece], backward);
    }
    if (first.peer != model.rank) list(first.peer, arrives(first) != backward, start, bytes);
    start += bytes;
  }
}

void Passes::weigh_gradients(const Slot& slot, float* result, Stream stream) {
  const Model& model = context_.model;
  if (slot.inputs.id_count > 0)
    context_.device.zero_async(result, slot.inputs.id_count * 4, stream);
  context_.launch(
      ops::WeighGradients{received_ids(slot), slot.lookups, matrices_, received_weight_gradients_},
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
    list_all_gather(replicas.gradients, slice * 4);
    exchanger.flush(entered);
  }
  exchanger.leave(stream);
  context_.end_stage(Stage::kExchange, stream);
}

}  // namespace rowstow::runtime
