#include "step/pipeline.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "stats/step_stats.hpp"
#include "step/batch_staging.hpp"

namespace rowstow::runtime {
namespace {

using std::int64_t;

void check_step(const StepOptions& options, const RankPlan& plan) {
  const auto require = [](const char* name, double value, bool may_be_zero) {
    if (std::isfinite(value) && (value > 0 || (may_be_zero && value == 0))) return;
    throw InputError(fmt::format("{} is {}, and must be finite and {} 0", name, value,
                                 may_be_zero ? "at least" : "above"));
  };
  require("learning_rate", options.learning_rate.value_or(0), true);
  require("learning_rate_factor", options.learning_rate_factor, true);
  require("loss_scale", options.loss_scale, false);
  require("max_gradient", options.max_gradient.value_or(1), false);
  for (const double rate : options.table_learning_rates) require("a table's rate", rate, true);
  if (const std::size_t rates = options.table_learning_rates.size();
      rates > 0 && (rates != plan.tables.size() || options.learning_rate)) {
    throw InputError(
        fmt::format("table_learning_rates must have one entry for each of the {} tables, and "
                    "excludes learning_rate",
                    plan.tables.size()));
  }
  if (options.weight_gradients != nullptr && !plan.weighted) {
    throw InputError("weight_gradients is set, but no table is weighted");
  }
}

}  // namespace

Pipeline::Pipeline(Context& context, const Shards& shards, const RemapTables& remaps,
                   KeyTables& keys)
    : context_(context),
      shards_(shards),
      remaps_(remaps),
      id_map_(make_id_map(context, shards, remaps, keys)),
      skips_(context.zeroed<ops::Skips>(&TierBytes::workspace, 1)),
      last_call_(make_event(context.device, "last call")) {
  slots_.reserve(context.plan.pipeline.slots);
  for (int i = 0; i < context.plan.pipeline.slots; ++i) {
    slots_.emplace_back(context, shards, remaps);
  }
  context.exchanger.finish(context.input_stream);
}

Pipeline::~Pipeline() {
  const DeviceScope scope(context_.device);
  try {
    wait_for_streams();
  } catch (const Error&) {
    // The collectives have been aborted, so the caller's stream ends, unless the device is lost.
    try {
      context_.device.synchronize(last_call_);
    } catch (const Error&) {
    }
  }
}

void Pipeline::prefetch(const Batch& batch, Stream stream) {
  refuse_before(started_);
  if (queued() == context_.plan.pipeline.window) {
    throw InputError(fmt::format("prefetch: {} batches are in flight already", in_flight()),
                     "finish one first, or raise training.lookahead");
  }
  check_batch(context_, batch);
  context_.start_timing(context_.input_stream);
  // With several ranks, the last batch's sizes have had a step's time to reach the host.
  index_due();
  if (context_.plan.world_size > 1) inspect_before(submitted_, Wait::kEarlierStep);
  if (refusal_) {
    ++submitted_;
    return;
  }

  Slot& next = slot(submitted_);
  if (submitted_ - collected_ == std::ssize(slots_)) {
    await(next.finished, /*current_step=*/false);
    count_batch(context_, shards_, slot(collected_++));
  }
  id_map_->before_reuse(next);
  take_batch(context_, batch, next, stream);
  if (received_ < submitted_) {
    stages_.input_dist.receive(slot(received_++), &next);
  } else {
    stages_.input_dist.route(next);
  }
  ++submitted_;
  receive_before(context_.plan.world_size == 1 ? submitted_ : received_, /*current_step=*/false);
  fetch_due();
}

void Pipeline::prepend(const Batch& batch, Stream stream) {
  inspect_before(started_, Wait::kEarlierStep);
  refuse_before(started_);
  if (awaits_gradient()) {
    throw InputError("prepend: the last batch is not finished", "call backward or skip first");
  }
  if (batch.features.empty() && !batch.withheld) {
    throw InputError("prepend takes only a batch that is given by feature");
  }
  check_batch(context_, batch);
  collect_side(/*wait=*/true);
  route_aside(batch, stream);

  SideLane::Buffers& side = *side_.buffers();
  if (upsets_queue(side.slot)) {
    settle();
    indexed_ = fetched_ = finished_;
  }
  side.stages.input_dist.receive(side.slot);
  side.stages.deduplication.index(side.slot);
  if (queued() > 0) {
    side.stages.prefetcher.find(side.slot);
  } else {
    // No later batch has been fetched, so it may take the next turn at the caches.
    context_.device.wait(context_.fetch_stream, last_call_);
    side.stages.prefetcher.fetch(side.slot, finished_ + extra_turns_++, nullptr);
  }
  if (id_map_->runs_ahead()) {
    // Now, so that only the queue's batches ever need to be unmapped.
    follow_last_call(stream);
    side.stages.prefetcher.hand_over(side.slot, stream);
    id_map_->admit(side.slot, side.shards, stream);
    context_.device.record(last_call_, stream);
  }
  prepended_ = Prepended::kWaiting;
  ++context_.counters.prepended_batches;
}

bool Pipeline::upsets_queue(const Slot& ahead) {
  if (indexed_ == finished_) return false;
  if (ahead.training && id_map_->changes_within(step_, step_ + 1 + queued())) return true;
  bool admits = ahead.admits || unmapped_;
  for (int64_t batch = finished_; batch < indexed_; ++batch) admits |= slot(batch).admits;
  return admits && id_map_->runs_ahead();
}

void Pipeline::route_aside(const Batch& batch, Stream stream) {
  const RankPlan& plan = context_.plan;
  for (bool holds = side_.holds(batch);; holds = false) {
    if (!holds) {
      wait_for_streams();
      side_.rebuild();
    }
    SideLane::Buffers& side = *side_.buffers();
    side.context.start_timing(context_.input_stream);
    id_map_->before_reuse(side.slot);
    take_batch(side.context, batch, side.slot, stream);
    side.stages.input_dist.route(side.slot);
    await(side.slot.routed, /*current_step=*/true);

    bool sound = true;
    for (int rank = 0; rank < plan.world_size; ++rank) {
      const ops::Fault fault = side.slot.host_faults[rank];
      if (fault.kind == ops::FaultKind::kNone) continue;
      sound = false;
      side.stages.input_dist.clear_errors();
      if (fault.kind != ops::FaultKind::kShardFull) {
        throw describe_fault(plan, fault, rank, finished_, step_);
      }
      side_.expect_worst(fault.subject);
    }
    if (sound) return;
  }
}

void Pipeline::receive_before(int64_t end, bool current_step) {
  index_due();
  while (received_ < end) {
    if (context_.plan.world_size > 1) {
      inspect_before(received_ + 1, current_step ? Wait::kCurrentStep : Wait::kEarlierStep);
    }
    if (refusal_ && refusal_->batch <= received_) return;
    stages_.input_dist.receive(slot(received_++));
    index_due();
  }
}

void Pipeline::index_due() {
  if (unmapped_ && !awaits_gradient()) settle();
  if (unmapped_) return;
  // The step count that the batch will meet, unless an earlier one is skipped.
  int64_t step = step_ + (prepended_ != Prepended::kNo && current().training);
  for (int64_t batch = finished_; batch < indexed_; ++batch) step += slot(batch).training;
  for (; indexed_ < received_ && !id_map_->changes_within(step_, step); ++indexed_) {
    stages_.deduplication.index(slot(indexed_));
    slot(indexed_).mapped = true;
    if (indexed_ > finished_ + context_.plan.pipeline.depth) {
      stages_.prefetcher.mark_lookahead(slot(indexed_), indexed_ + extra_turns_);
    }
    step += slot(indexed_).training;
  }
}

void Pipeline::unmap_queue() {
  if (!id_map_->runs_ahead()) return;
  // A lone rank may have started a refused batch, which changed no key but took a number.
  const int64_t first = refusal_ ? std::min(refusal_->batch, started_) : started_;
  for (int64_t batch = indexed_ - 1; batch >= first; --batch) {
    if (std::exchange(slot(batch).mapped, false)) id_map_->unmap(slot(batch), shards_);
  }
  context_.exchanger.finish(context_.input_stream);
  // Until then the queue's late fills must be kept, and the waiting batch's lines stay pinned.
  unmapped_ = awaits_gradient() && indexed_ > started_;
  if (!awaits_gradient()) indexed_ = fetched_ = finished_;
}

void Pipeline::fetch_due() {
  if (prepended_ != Prepended::kNo || unmapped_) return;
  const int depth = context_.plan.pipeline.depth;
  for (; fetched_ < indexed_ && fetched_ <= finished_ + depth; ++fetched_) {
    stages_.prefetcher.fetch(slot(fetched_), fetched_ + extra_turns_,
                             fetched_ > depth ? &slot(fetched_ - depth - 1) : nullptr);
  }
}

void Pipeline::start(const char* call, Stream stream) {
  if (in_flight() == 0) {
    throw InputError(fmt::format("{}: no batch is in flight", call), "call prefetch first");
  }
  const int64_t batch = finished_;
  context_.start_timing(stream);
  if (prepended_ == Prepended::kNo) {
    // A lone rank's device refuses a bad batch by itself, so the host may learn of it a step late.
    inspect_before(batch, Wait::kEarlierStep);
    if (context_.plan.world_size == 1) {
      const bool at_once = context_.options.wait_for_checks ||
                           slot(batch).inputs.known_fault != ops::FaultKind::kNone;
      inspect_before(batch + 1, at_once ? Wait::kCurrentStep : Wait::kNo);
    }
    receive_before(batch + 1, /*current_step=*/true);
    refuse_before(batch + 1);
    fetch_due();
  }
  follow_last_call(stream);
  id_map_->before_lookup(stream);
  stages().prefetcher.hand_over(current(), stream);
  current().step_before = step_;
  if (prepended_ == Prepended::kNo) {
    id_map_->admit(current(), shards_, stream);
    ++started_;
    return;
  }
  // It may have found lines whose fill is late.
  for (int64_t later = batch; later < fetched_; ++later)
    stages_.prefetcher.hand_over(slot(later), stream);
  prepended_ = Prepended::kStarted;
}

void Pipeline::check_rows(const CallerRows& rows, const char* name) {
  rows.check(context_.plan, name);
  if (in_flight() == 0 || (refusal_ && prepended_ == Prepended::kNo)) return;
  if (rows.by_feature && !current().inputs.by_feature) {
    throw InputError(fmt::format("{}s by feature need a batch that was given by feature", name));
  }
  if (!rows.by_feature && prepended_ != Prepended::kNo) {
    throw InputError(fmt::format("a prepended batch takes its {}s by feature", name));
  }
}

void Pipeline::forward(const CallerRows& outputs, Stream stream) {
  refuse_before(started_);
  const bool repeats = outputs.by_feature && outputs.features.empty();
  if (!repeats) check_rows(outputs, "output");
  if (has_started()) {
    throw InputError("forward: the last batch is still waiting for its gradient",
                     "call backward or skip, or hand over batches with `training` false");
  }
  start("forward", stream);
  Slot& batch = current();
  if (!repeats) look_up(stages(), batch, outputs, stream);
  batch.looked_up = !repeats;
  batch.repeated = repeats;
  end_call(stream, !batch.training);
}

void Pipeline::distribute(const char* call, const CallerRows& gradients, bool weighs,
                          Stream stream) {
  refuse_before(started_);
  check_rows(gradients, "gradient");
  if (!has_started()) {
    throw InputError(fmt::format("{}: no batch is waiting for its gradient", call),
                     "call forward first, on a batch with `training` true");
  }
  context_.start_timing(stream);
  follow_last_call(stream);
  if (weighs && !current().looked_up && stages().output_dist.weighs_on_source()) {
    look_up(stages(), current(), {.by_feature = true}, stream);
    current().looked_up = true;
  }
  stages().output_dist.distribute_gradients(current(), gradients, stream);
}

void Pipeline::weigh_gradients(const CallerRows& gradients, float* result, Stream stream) {
  check_step({.weight_gradients = result}, context_.plan);
  if (result == nullptr) throw InputError("weight_gradients: the result is null");
  distribute("weight_gradients", gradients, /*weighs=*/true, stream);
  stages().output_dist.weigh_gradients(current(), result, stream);
  end_call(stream, false);
}

void Pipeline::backward(const CallerRows& gradients, const StepOptions& options, Stream stream) {
  check_step(options, context_.plan);
  distribute("backward", gradients, options.weight_gradients != nullptr, stream);
  Slot& batch = current();
  if (options.weight_gradients != nullptr) {
    stages().output_dist.weigh_gradients(batch, options.weight_gradients, stream);
  }
  stages().updater.update(batch, options, step_ + 1, skips_, stream);
  batch.updated = true;
  batch.scaled = scales_loss(options);
  ++step_;
  end_call(stream, true);
  id_map_->after_update(batch, step_);
  if (!side_.is_wasteful()) return;
  wait_for_streams();
  drop_side_lane();
}

void Pipeline::skip(Stream stream) {
  refuse_before(started_);
  if (id_map_->runs_ahead() && !awaits_gradient() && queued() > 0 && current().admits) {
    // It admits nothing, or results would depend on how many batches were in flight to be dropped.
    if (current().mapped) settle();
    current().admits = false;
  }
  // Later batches may count on the lines that it reserved, so these are filled all the same.
  if (!has_started()) start("skip", stream);
  follow_last_call(stream);
  end_call(stream, true);
}

void Pipeline::follow_last_call(Stream stream) {
  // Even if the handle is the last call's: cudaStreamPerThread is another stream in each thread.
  context_.device.wait(stream, last_call_);
}

void Pipeline::finish_current(Stream stream) {
  const Slot& batch = current();
  const bool prepended = std::exchange(prepended_, Prepended::kNo) != Prepended::kNo;
  for (int64_t later = finished_; prepended && batch.updated && later < fetched_; ++later) {
    stages_.prefetcher.take_back(slot(later), stream);
  }
  context_.copy_array(const_cast<ops::ShardCounters*>(batch.host_shard_counters),
                      batch.lookups.counters, shards_.count(), stream);
  if (batch.host_key_counts != nullptr) {
    context_.copy_array(const_cast<ops::KeyCounts*>(batch.host_key_counts), batch.key_log.counts,
                        shards_.count(), stream);
  }
  if (batch.scaled)
    context_.copy_array(const_cast<ops::Skips*>(batch.host_skips), skips_, 1, stream);
  context_.device.record(batch.finished, stream);
  if (prepended) {
    context_.device.wait(context_.fetch_stream, batch.finished);
    side_uncounted_ = true;
  } else {
    ++finished_;
  }
}

void Pipeline::end_call(Stream stream, bool finishes) {
  if (finishes) finish_current(stream);
  // Last, so that a host that has waited for the call finds its batch finished.
  context_.device.record(last_call_, stream);
}

void Pipeline::await(Event event, bool current_step) {
  if (current_step) {
    ++context_.counters.host_waits;
  } else if (!context_.device.is_complete(event)) {
    ++context_.counters.back_pressure_waits;
  }
  context_.exchanger.await(event);
}

void Pipeline::wait_for_streams() {
  await(last_call_, /*current_step=*/true);
  context_.exchanger.finish(context_.input_stream);
  context_.exchanger.finish(context_.fetch_stream);
  context_.exchanger.finish();
  id_map_->finish();
}

void Pipeline::inspect_before(int64_t end, Wait wait) {
  for (; inspected_ < end && !refusal_; ++inspected_) {
    const Slot& batch = slot(inspected_);
    if (wait == Wait::kNo && !context_.device.is_complete(batch.routed)) return;
    await(batch.routed, wait == Wait::kCurrentStep);
    for (int rank = 0; rank < context_.plan.world_size && !refusal_; ++rank) {
      const ops::Fault& fault = batch.host_faults[rank];
      if (fault.kind != ops::FaultKind::kNone) refusal_ = {inspected_, rank, fault, false};
    }
    if (refusal_ && inspected_ < started_) step_ = batch.step_before;
  }
}

void Pipeline::refuse_before(int64_t end) {
  if (!refusal_ || (refusal_->batch >= end && !refusal_->thrown)) return;
  refusal_->thrown = true;
  throw describe_fault(context_.plan, refusal_->fault, refusal_->rank, refusal_->batch, step_);
}

void Pipeline::synchronize() {
  wait_for_streams();
  collect_finished();
  inspect_before(submitted_, Wait::kNo);
  refuse_before(submitted_);
}

void Pipeline::poll() {
  context_.exchanger.check();
  const int64_t due = std::min(submitted_, finished_ + 1);
  inspect_before(due, Wait::kNo);
  refuse_before(due);
}

void Pipeline::settle() {
  wait_for_streams();
  for (int64_t batch = started_; batch < fetched_; ++batch) {
    stages_.prefetcher.hand_over(slot(batch), context_.input_stream);
  }
  context_.exchanger.finish(context_.input_stream);
  // The step count must be the weights'.
  inspect_before(started_, Wait::kNo);
  unmap_queue();
  if (refusal_ && !refusal_->thrown) refuse_before(started_);
}

void Pipeline::recover() {
  wait_for_streams();
  inspect_before(started_, Wait::kNo);
  if (refusal_) refusal_->thrown = true;
  settle();
  collect_finished();
  stages_.input_dist.clear_errors();
  refusal_.reset();
  prepended_ = Prepended::kNo;
  unmapped_ = false;
  inspected_ = received_ = indexed_ = fetched_ = started_ = finished_ = collected_ = submitted_;
}

int64_t Pipeline::skipped_steps() {
  collect_finished();
  return earlier_skips_ + context_.counters.skipped_steps;
}

void Pipeline::resume_at(int64_t step, int64_t skipped) {
  step_ = step;
  earlier_skips_ += skipped - skipped_steps();
  const ops::Skips skips{skipped, 0};
  context_.copy_array(skips_, &skips, 1, context_.input_stream);
  context_.exchanger.finish(context_.input_stream);
  if (remaps_.any()) indexed_ = fetched_ = finished_;
}

void Pipeline::drop_side_lane() {
  collect_side(/*wait=*/true);
  side_.drop();
}

void Pipeline::collect_side(bool wait) {
  if (!side_uncounted_) return;
  const Slot& done = side_.buffers()->slot;
  if (wait) await(done.finished, /*current_step=*/false);
  if (!wait && !context_.device.is_complete(done.finished)) return;
  count_batch(context_, shards_, done);
  side_uncounted_ = false;
}

void Pipeline::collect_finished() {
  collect_side(/*wait=*/false);
  while (collected_ < finished_ && context_.device.is_complete(slot(collected_).finished)) {
    count_batch(context_, shards_, slot(collected_++));
  }
}

}  // namespace rowstow::runtime
