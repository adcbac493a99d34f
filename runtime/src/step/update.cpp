#include "step/update.hpp"

#include <algorithm>
#include <limits>

namespace rowstow::runtime {

using std::int64_t;

Updater::Updater(Context& context, const Shards& shards, const OutputDist& output_dist)
    : context_(context),
      shards_(shards),
      output_dist_(output_dist),
      rates_(context.arena.on_device<ops::Rates>(&TierBytes::workspace, shards.count())),
      overflows_(context.zeroed<std::uint32_t>(&TierBytes::exchange, context.plan.world_size)),
      shares_(shards.replicas().count > 0 || context.plan.any_table(&TableGrid::shares_squares)) {}

void Updater::decide_skip(const Slot& slot, float* found, ops::Skips* skips, Stream stream) {
  const RankPlan& plan = context_.plan;
  std::uint32_t* own = overflows_ + plan.rank;
  const ops::Grid runs{slot.max_ids, 1, shards_.summary().lanes, &slot.lookups.totals->runs};
  context_.launch(ops::FindOverflow{runs, slot.lookups, output_dist_.matrices(), own}, stream);
  if (found != nullptr) context_.launch(ops::AdoptOverflow{{1}, found, own}, stream);
  context_.end_stage(Stage::kUpdate, stream);
  context_.exchanger.list_all_gather(overflows_, sizeof *own);
  context_.exchanger.exchange(stream);
  context_.end_stage(Stage::kExchange, stream);
  context_.launch(
      ops::DecideSkip{{1}, overflows_, plan.rank, plan.world_size, slot.inputs.fault, skips, found},
      stream);
}

void Updater::prepare_rates(const StepOptions& options, int64_t step, const ops::Skips* skips,
                            Stream stream) {
  const int ranks = context_.options.average_gradients ? context_.plan.world_size : 1;
  // Negative for the table's own, so that unchanged rates take one launch however they differ.
  const auto rate_of = [&](int s) {
    if (options.table_learning_rates.empty()) return options.learning_rate.value_or(-1);
    const double rate = options.table_learning_rates[shards_.table_of(s).spec_index];
    return rate == shards_[s].config.learning_rate ? -1 : rate;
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

void Updater::update(const Slot& slot, const StepOptions& options, int64_t step, ops::Skips* skips,
                     Stream stream) {
  const ops::Lookups& lookups = slot.lookups;
  const Shards::Replicas& replicas = shards_.replicas();
  const int lanes = shards_.summary().lanes;
  context_.launch_levels(ops::SumGroups{{}, lookups, output_dist_.matrices()}, slot.max_ids, lanes,
                         stream);
  if (scales_loss(options)) decide_skip(slot, options.found_overflow, skips, stream);
  prepare_rates(options, step, skips, stream);
  ops::Update update{
      {slot.max_ids, 1, lanes, &lookups.totals->runs},
      ops::Phase::kShare,
      lookups,
      output_dist_.matrices(),
      rates_,
      replicas.shards,
      static_cast<float>(options.max_gradient.value_or(std::numeric_limits<double>::infinity())),
      step,
      shards_.summary().optimizers,
      output_dist_.any_absent()};
  if (shares_) {
    if (replicas.count > 0) {
      context_.device.zero_async(replicas.gradients, context_.plan.world_size * replicas.slice * 4,
                                 stream);
    }
    context_.launch(update, stream);
    context_.end_stage(Stage::kUpdate, stream);
    share_between_shards(slot, stream);
  }
  const auto apply = [&] {
    context_.launch(update, stream);
    if (!shards_.has_marks()) return;
    context_.launch(
        ops::MarkUpdated{{update.grid.items, update.grid.groups, 1, update.grid.count}, update},
        stream);
  };
  update.phase = ops::Phase::kApply;
  apply();
  update.phase = ops::Phase::kReplicas;
  update.grid = {replicas.max_rows, replicas.count, lanes};
  apply();
  context_.end_stage(Stage::kUpdate, stream);
}

void Updater::share_between_shards(const Slot& slot, Stream stream) {
  const RankPlan& plan = context_.plan;
  Exchanger& exchanger = context_.exchanger;
  Stream entered = exchanger.enter(stream);
  for (const SquaresLink& link : context_.routes.squares) {
    // Only the device knows the distinct rows, so a message has room for every id.
    const ops::ShardView& shard = shards_[link.shard];
    int64_t ids = plan.world_size == 1 ? std::min<int64_t>(slot.max_ids, shard.id_capacity) : 0;
    for (int source = 0; plan.world_size > 1 && source < shard.sources; ++source) {
      ids += slot.host_counts[plan.send_split_count + shard.first_recv_split + source];
    }
    float* squares = shard.squares + int64_t{link.part} * shard.id_capacity;
    exchanger.list(link.peer, link.outgoing, squares, ids * 4);
  }

  // An all-reduce: each rank adds up one slice of the replicas' gradients, and hands it round.
  const Shards::Replicas& replicas = shards_.replicas();
  const int64_t slice = replicas.slice;
  for (int peer = 0; replicas.count > 0 && peer < plan.world_size; ++peer) {
    exchanger.send(peer, replicas.gradients + peer * slice, slice * 4);
    exchanger.receive(peer, replicas.slices + peer * slice, slice * 4);
  }
  exchanger.flush(entered);
  if (replicas.count > 0) {
    float* own = replicas.gradients + plan.rank * slice;
    context_.launch(ops::SumSlices{{slice}, replicas.slices, plan.world_size, own}, entered);
    context_.exchanger.list_all_gather(replicas.gradients, slice * 4);
    exchanger.flush(entered);
  }
  exchanger.leave(stream);
  context_.end_stage(Stage::kExchange, stream);
}

}  // namespace rowstow::runtime
