#include "pruner.hpp"

#include <algorithm>
#include <utility>

namespace rowstow::runtime {

Pruner::Pruner(Context& context, const Shards& shards, const Ledgers& ledgers)
    : context_(context), shards_(shards), ledgers_(ledgers) {
  if (!ledgers.any()) return;
  stream_ = make_stream(context.device, StreamPriority::kBackground);
  reassigned_ = make_event(context.device, "rows reassigned");
  renewed_ = make_event(context.device, "rows renewed");
  std::vector<int> exported;
  for (const int s : ledgers.pruned()) {
    most_buckets_ = std::max(most_buckets_, ledgers[s].bucket_count);
    most_rows_ = std::max(most_rows_, shards[s].rows);
    most_lines_ = std::max(most_lines_, shards[s].set_count * kCacheWays);
    if (!shards.table_of(s).scored) continue;
    keeps_scores_ = true;
    if (shards[s].column_part == 0) exported.push_back(s);
  }
  if (!exported.empty()) ring_.emplace(context, shards, ledgers, std::move(exported));
}

Pruner::~Pruner() {
  try {
    if (ledgers_.any()) context_.device.finish(stream_);
    if (ring_) context_.device.finish(ring_->stream());
  } catch (const Error&) {
    // The device has failed, and runs nothing more.
  }
}

bool Pruner::reassigns_within(std::int64_t from, std::int64_t to) const {
  return std::ranges::any_of(ledgers_.pruned(), [&](int s) {
    return shards_[s].trains && from / ledgers_[s].interval != to / ledgers_[s].interval;
  });
}

void Pruner::before_reuse(const Slot& slot) {
  if (ledgers_.any()) context_.device.wait(context_.input_stream, slot.added_up);
}

void Pruner::after_update(const Slot& slot, std::int64_t step) {
  // Every n-th step would see only one phase of data whose order has a period.
  const auto step_hash = static_cast<std::int64_t>(ops::mix(step) >> 1);
  const bool sampled = std::ranges::any_of(
      ledgers_.pruned(), [&](int s) { return step_hash % ledgers_[s].sample_interval == 0; });
  const bool reassigns = reassigns_within(step - 1, step);
  if (!sampled && !keeps_scores_ && !reassigns) return;

  context_.device.wait(stream_, slot.indexed);
  if (sampled || keeps_scores_) {
    const ops::Grid ids{slot.most_ids, 1, 1, slot.received_ids};
    context_.launch(ops::AddUp{ids, slot.lookups, ledgers_.on_device(), slot.positions, slot.scores,
                               sampled, step_hash},
                    stream_);
  }
  if (reassigns) reassign(slot, step);
  context_.device.record(slot.added_up, stream_);
  if (ring_) ring_->offer(step, stream_);
  context_.end_stage(Stage::kRoute, stream_);
}

void Pruner::reassign(const Slot& slot, std::int64_t step) {
  Device& device = context_.device;
  const ops::Upkeep upkeep{shards_.on_device(), ledgers_.on_device(), ledgers_.pruned_on_device(),
                           step};
  // The last renewal reads the flags that this overwrites.
  device.wait(stream_, renewed_);
  context_.launch(ops::Reassign{{most_buckets_, static_cast<int>(ledgers_.pruned().size())},
                                upkeep,
                                slot.inputs.fault,
                                ledgers_.reassigned()},
                  stream_);
  device.record(reassigned_, stream_);
  device.wait(context_.input_stream, reassigned_);
  renew(slot, upkeep);
}

void Pruner::renew(const Slot& slot, const ops::Upkeep& upkeep) {
  // Most rows are only looked at, so a whole warp for each would be idle.
  constexpr int kLanes = 4;
  const auto groups = static_cast<int>(ledgers_.pruned().size());
  Stream stream = context_.fetch_stream;
  context_.device.wait(stream, reassigned_);
  context_.device.wait(stream, slot.finished);
  context_.launch(ops::DropLines{{most_lines_, groups}, upkeep}, stream);
  context_.launch(ops::RenewRows{{most_rows_, groups, kLanes}, upkeep}, stream);
  context_.device.record(renewed_, stream);
  // With a cache, each batch waits for the fetch stream anyway.
  awaits_renewal_ = shards_.summary().cached_shards == 0;
}

void Pruner::before_lookup(Stream stream) {
  if (std::exchange(awaits_renewal_, false)) context_.device.wait(stream, renewed_);
}

void Pruner::take_scores(const std::function<void(const ScoreBlock&)>& visit) {
  if (ring_) ring_->take(visit);
}

void Pruner::finish() {
  if (ledgers_.any()) context_.exchanger.finish(stream_);
  if (ring_) context_.exchanger.finish(ring_->stream());
}

}  // namespace rowstow::runtime
