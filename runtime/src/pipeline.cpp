#include "pipeline.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "intake.hpp"

namespace rowstow::runtime {
namespace {

using std::int64_t;

void check_matrix(const void* data, const char* name) {
  if (data == nullptr || reinterpret_cast<std::uintptr_t>(data) % 16 != 0) {
    throw InputError(fmt::format("the {} must be device memory aligned to 16 bytes", name));
  }
}

void check_step(const StepOptions& options, bool weighted) {
  const auto require = [](const char* name, double value, bool may_be_zero) {
    if (std::isfinite(value) && (value > 0 || (may_be_zero && value == 0))) return;
    throw InputError(fmt::format("{} is {}, and must be finite and {} 0", name, value,
                                 may_be_zero ? "at least" : "above"));
  };
  require("learning_rate", options.learning_rate.value_or(0), true);
  require("learning_rate_factor", options.learning_rate_factor, true);
  require("loss_scale", options.loss_scale, false);
  require("max_gradient", options.max_gradient.value_or(1), false);
  if (options.weight_gradients != nullptr && !weighted) {
    throw InputError("weight_gradients is set, but no table is weighted");
  }
}

}  // namespace

Pipeline::Pipeline(Context& context, const Shards& shards, const Ledgers& ledgers)
    : context_(context),
      shards_(shards),
      ledgers_(ledgers),
      router_(context, shards, ledgers),
      fetcher_(context, shards),
      passes_(context, shards, router_),
      pruner_(context, shards, ledgers),
      last_call_(make_event(context.device, "last call")) {
  slots_.reserve(context.model.pipeline.slots);
  for (int i = 0; i < context.model.pipeline.slots; ++i) {
    slots_.emplace_back(context, shards, ledgers);
  }
  context.exchanger.finish(context.input_stream);
}

Pipeline::~Pipeline() {
  try {
    context_.device.activate();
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
  if (in_flight() == context_.model.pipeline.window) {
    throw InputError(fmt::format("prefetch: {} batches are in flight already", in_flight()),
                     "finish one first, or raise training.lookahead");
  }
  check_batch(context_.model, batch);
  context_.start_timing(context_.input_stream);
  // With several ranks, the last batch's sizes have had a step's time to reach the host.
  receive_before(submitted_, /*current_step=*/false);
  if (refusal_) {
    ++submitted_;
    return;
  }

  Slot& next = slot(submitted_);
  if (submitted_ - collected_ == std::ssize(slots_)) {
    await(next.finished, /*current_step=*/false);
    collect(slot(collected_++));
  }
  next.training = batch.training;
  next.looked_up = next.updated = false;
  pruner_.before_reuse(next);
  take_batch(context_, batch, next, stream);
  router_.route(next);
  ++submitted_;
  if (context_.model.world_size == 1) receive_before(submitted_, false);
  fetch_due();
}

void Pipeline::receive_before(int64_t end, bool current_step) {
  index_due();
  while (received_ < end) {
    if (context_.model.world_size > 1) {
      inspect_before(received_ + 1, current_step ? Wait::kCurrentStep : Wait::kEarlierStep);
    }
    if (refusal_ && refusal_->batch <= received_) return;
    router_.receive(slot(received_++));
    index_due();
  }
}

void Pipeline::index_due() {
  // The step count that the batch will meet, unless an earlier one is skipped.
  int64_t step = step_;
  for (int64_t batch = finished_; batch < indexed_; ++batch) step += slot(batch).training;
  for (; indexed_ < received_ && !pruner_.reassigns_within(step_, step); ++indexed_) {
    router_.index(slot(indexed_));
    if (indexed_ > finished_ + context_.model.pipeline.depth) {
      fetcher_.foresee(slot(indexed_), indexed_);
    }
    step += slot(indexed_).training;
  }
}

void Pipeline::fetch_due() {
  const int depth = context_.model.pipeline.depth;
  for (; fetched_ < indexed_ && fetched_ <= finished_ + depth; ++fetched_) {
    fetcher_.fetch(slot(fetched_), fetched_,
                   fetched_ > depth ? &slot(fetched_ - depth - 1) : nullptr);
  }
}

void Pipeline::start(const char* call, Stream stream) {
  if (in_flight() == 0) {
    throw InputError(fmt::format("{}: no batch is in flight", call), "call prefetch first");
  }
  const int64_t batch = finished_;
  context_.start_timing(stream);
  // A lone rank's device refuses a bad batch by itself, so the host may learn of it a step late.
  inspect_before(batch, Wait::kEarlierStep);
  if (context_.model.world_size == 1) inspect_before(batch + 1, Wait::kNo);
  receive_before(batch + 1, /*current_step=*/true);
  refuse_before(batch + 1);
  fetch_due();
  follow_last_call(stream);
  pruner_.before_lookup(stream);
  fetcher_.hand_over(slot(batch), stream);
  slot(batch).step_before = step_;
  ++started_;
}

void Pipeline::forward(void* output, Stream stream) {
  refuse_before(started_);
  check_matrix(output, "output");
  if (awaits_gradient()) {
    throw InputError("forward: the last batch is still waiting for its gradient",
                     "call backward or skip, or hand over batches with `training` false");
  }
  start("forward", stream);
  Slot& current = slot(finished_);
  passes_.forward(current, output, stream);
  current.looked_up = true;
  end_call(stream, !current.training);
}

void Pipeline::backward(const void* gradient, const StepOptions& options, Stream stream) {
  refuse_before(started_);
  check_matrix(gradient, "gradient");
  check_step(options, context_.model.weighted);
  if (started_ == finished_) {
    throw InputError("backward: no batch is waiting for its gradient",
                     "call forward first, on a batch with `training` true");
  }
  context_.start_timing(stream);
  follow_last_call(stream);
  Slot& current = slot(finished_);
  passes_.backward(current, gradient, options, step_ + 1, stream);
  current.updated = true;
  ++step_;
  end_call(stream, true);
  pruner_.after_update(current, step_);
}

void Pipeline::skip(Stream stream) {
  refuse_before(started_);
  // Later batches may count on the lines that it reserved, so these are filled all the same.
  if (started_ == finished_) start("skip", stream);
  follow_last_call(stream);
  end_call(stream, true);
}

void Pipeline::follow_last_call(Stream stream) {
  // Even if the handle is the last call's: cudaStreamPerThread is another stream in each thread.
  context_.device.wait(stream, last_call_);
}

void Pipeline::end_call(Stream stream, bool finishes) {
  if (finishes) context_.device.record(slot(finished_++).finished, stream);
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
  pruner_.finish();
}

void Pipeline::inspect_before(int64_t end, Wait wait) {
  for (; inspected_ < end && !refusal_; ++inspected_) {
    const Slot& batch = slot(inspected_);
    if (wait == Wait::kNo && !context_.device.is_complete(batch.routed)) return;
    await(batch.routed, wait == Wait::kCurrentStep);
    for (int rank = 0; rank < context_.model.world_size && !refusal_; ++rank) {
      const ops::Fault& fault = batch.host_faults[rank];
      if (fault.kind != ops::FaultKind::kNone) refusal_ = {inspected_, rank, fault, false};
    }
    if (refusal_ && inspected_ < started_) step_ = batch.step_before;
  }
}

void Pipeline::refuse_before(int64_t end) {
  if (!refusal_ || (refusal_->batch >= end && !refusal_->thrown)) return;
  refusal_->thrown = true;
  throw describe_fault(context_.model, refusal_->fault, refusal_->rank, refusal_->batch, step_);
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
    fetcher_.hand_over(slot(batch), context_.input_stream);
  }
  context_.exchanger.finish(context_.input_stream);
  // The step count must be the weights'.
  inspect_before(started_, Wait::kNo);
  if (refusal_ && !refusal_->thrown) refuse_before(started_);
}

void Pipeline::recover() {
  wait_for_streams();
  inspect_before(started_, Wait::kNo);
  if (refusal_) refusal_->thrown = true;
  settle();
  collect_finished();
  router_.forgive();
  refusal_.reset();
  inspected_ = received_ = indexed_ = fetched_ = started_ = finished_ = collected_ = submitted_;
}

void Pipeline::resume_at(int64_t step) {
  step_ = step;
  if (ledgers_.any()) indexed_ = fetched_ = finished_;
}

void Pipeline::collect_finished() {
  while (collected_ < finished_ && context_.device.is_complete(slot(collected_).finished)) {
    collect(slot(collected_++));
  }
}

void Pipeline::note_peaks(const Slot& done) {
  const Model& model = context_.model;
  const auto raise = [](int64_t& most, int64_t ids) { most = std::max(most, ids); };
  int64_t ids_of_table = 0;
  for (int s = 0; s < shards_.count(); ++s) {
    const int64_t ids = done.host_tallies[s].lookups;
    raise(context_.most_ids_received[s], ids);
    if (model.world_size > 1 || shards_[s].column_part != 0) continue;
    // A lone rank's host has no counts of what it sent, but its shards, in order, got it all.
    ids_of_table = ids + (model.local_shards()[s].block > 0 ? ids_of_table : 0);
    raise(context_.most_ids_given[shards_[s].table], ids_of_table);
  }
  for (std::size_t t = 0; model.world_size > 1 && t < model.tables.size(); ++t) {
    const TableGrid& grid = model.tables[t];
    int64_t ids = 0;
    for (int block = 0; block < grid.blocks(); ++block) {
      ids += done.host_counts[grid.piece_of(block, 0)];
    }
    raise(context_.most_ids_given[t], ids);
  }
}

void Pipeline::collect(const Slot& done) {
  Counters& counters = context_.counters;
  ++counters.batches;
  counters.skipped_ids += done.host_faults[context_.model.rank].skipped_ids;
  for (std::size_t t = 0; t < context_.bags_seen.size(); ++t) {
    const TableGrid& grid = context_.model.tables[t];
    context_.bags_seen[t] +=
        done.staged.bags[grid.end_feature] - done.staged.bags[grid.first_feature];
  }
  note_peaks(done);
  for (int s = 0; s < shards_.count(); ++s) {
    const ops::Tally& tally = done.host_tallies[s];
    const ops::ShardView& shard = shards_[s];
    const TableGrid& grid = shards_.table_of(s);
    TableCounters& table = counters.tables[grid.spec_index];
    if (shard.column_part == 0) {
      table.lookups += tally.lookups;
      table.unique_lookups += tally.runs;
      table.misses += tally.misses;
      table.evictions += tally.evictions;
      table.overflows += tally.overflows;
      table.shared_lookups += tally.shared_lookups;
      table.reassigned_rows += tally.reassigned;
    }
    // A row that stays in host memory is read once per id, and read and written by the update.
    const bool uncached = grid.split.compute_kernel == ComputeKernel::kFusedUvm;
    const Bytes reads = !done.looked_up ? 0 : uncached ? tally.lookups : tally.overflow_lookups;
    const Bytes updates = !done.updated || !shard.trains ? 0
                          : uncached                     ? tally.runs
                                                         : tally.overflows;
    const Bytes line = grid.layout->line_bytes(shard.columns);
    table.bytes_from_host +=
        reads * shard.row_bytes + (tally.misses - tally.overflows + updates) * line;
    table.bytes_to_host += (tally.write_backs + updates) * line;
  }
}

}  // namespace rowstow::runtime
