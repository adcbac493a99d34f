#include <algorithm>
#include <optional>
#include <utility>

#include "id_map/id_map.hpp"
#include "id_map/score_export.hpp"

namespace rowstow::runtime {
namespace {

/// Keeps the remap tables, on a stream of its own. The host decides what is due from its step
/// count, and reads nothing back.
///
/// A batch is added up only once it has trained, and is mapped to rows only once no earlier batch
/// can cause a reassignment. So the remap tables always belong to the same step as the weights, and
/// no batch in flight ever holds a row that changes hands.
///
///     remap stream    add up(b), reassign, list scores
///     fetch stream    after update(b): drop lines, renew rows
///     input stream    after reassign: map(b + 1)
class Pruner final : public IdMap {
 public:
  Pruner(Context& context, const Shards& shards, const RemapTables& remaps);
  ~Pruner() override;

  bool changes_within(std::int64_t from, std::int64_t to) const override;
  void before_reuse(const Slot& slot) override;
  void map(const Slot& slot, const MapBuffers& buffers) override;
  void count(const Slot& slot) override;
  void before_lookup(Stream stream) override;
  void after_update(const Slot& slot, std::int64_t step) override;
  void take_scores(const std::function<void(const ScoreBlock&)>& visit) override;
  void finish() override;

 private:
  void reassign(const Slot& slot, std::int64_t step);
  void renew(const Slot& slot, const ops::Upkeep& upkeep);

  Context& context_;
  const Shards& shards_;
  const RemapTables& remaps_;
  OwnedStream stream_;
  OwnedEvent reassigned_, renewed_;
  bool awaits_renewal_ = false;
  bool keeps_scores_ = false;
  /// Of any pruned shard.
  std::int64_t max_buckets_ = 0, max_rows_ = 0, max_lines_ = 0;
  std::optional<ScoreExport> export_;
};

Pruner::Pruner(Context& context, const Shards& shards, const RemapTables& remaps)
    : context_(context), shards_(shards), remaps_(remaps) {
  stream_ = make_stream(context.device, StreamPriority::kBackground);
  reassigned_ = make_event(context.device, "rows reassigned");
  renewed_ = make_event(context.device, "rows renewed");
  std::vector<int> exported;
  for (const int s : remaps.pruned()) {
    max_buckets_ = std::max(max_buckets_, remaps[s].bucket_count);
    max_rows_ = std::max(max_rows_, shards[s].rows);
    max_lines_ = std::max(max_lines_, shards[s].set_count * kCacheWays);
    if (!shards.table_of(s).scored) continue;
    keeps_scores_ = true;
    if (shards[s].column_part == 0) exported.push_back(s);
  }
  if (!exported.empty()) export_.emplace(context, shards, remaps, std::move(exported));
}

Pruner::~Pruner() {
  try {
    context_.device.finish(stream_);
    if (export_) context_.device.finish(export_->stream());
  } catch (const Error&) {
    // The device has failed, and runs nothing more.
  }
}

bool Pruner::changes_within(std::int64_t from, std::int64_t to) const {
  return std::ranges::any_of(remaps_.pruned(), [&](int s) {
    return shards_[s].trains && from / remaps_[s].interval != to / remaps_[s].interval;
  });
}

void Pruner::before_reuse(const Slot& slot) {
  context_.device.wait(context_.input_stream, slot.added_up);
}

void Pruner::map(const Slot& slot, const MapBuffers& buffers) {
  const ops::Grid ids{slot.max_ids, 1, 1, slot.received_ids};
  context_.launch(ops::MapIds{ids, slot.lookups, remaps_.on_device(), slot.positions, buffers.keys},
                  context_.input_stream);
}

void Pruner::count(const Slot& slot) {
  const ops::Grid runs{slot.max_ids, 1, 1, &slot.lookups.totals->runs};
  context_.launch(
      ops::CountShared{runs, slot.lookups, remaps_.on_device(), slot.requests, slot.segments},
      context_.input_stream);
  context_.launch(ops::CountReassigned{{shards_.count()}, slot.lookups, remaps_.reassigned()},
                  context_.input_stream);
}

void Pruner::after_update(const Slot& slot, std::int64_t step) {
  // Every n-th step would see only one phase of data whose order has a period.
  const auto step_hash = static_cast<std::int64_t>(ops::mix(step) >> 1);
  const bool sampled = std::ranges::any_of(
      remaps_.pruned(), [&](int s) { return step_hash % remaps_[s].sample_interval == 0; });
  const bool reassigns = changes_within(step - 1, step);
  if (!sampled && !keeps_scores_ && !reassigns) return;

  context_.device.wait(stream_, slot.indexed);
  if (sampled || keeps_scores_) {
    const ops::Grid ids{slot.max_ids, 1, 1, slot.received_ids};
    context_.launch(ops::AddUp{ids, slot.lookups, remaps_.on_device(), slot.positions, slot.scores,
                               sampled, step_hash, slot.requests, slot.segments},
                    stream_);
  }
  if (reassigns) reassign(slot, step);
  context_.device.record(slot.added_up, stream_);
  if (export_) export_->offer(step, stream_);
  context_.end_stage(Stage::kRoute, stream_);
}

void Pruner::reassign(const Slot& slot, std::int64_t step) {
  Device& device = context_.device;
  const ops::Upkeep upkeep{shards_.on_device(), remaps_.on_device(), remaps_.pruned_on_device(),
                           step};
  // The last renewal reads the flags that this overwrites.
  device.wait(stream_, renewed_);
  context_.launch(ops::Reassign{{max_buckets_, static_cast<int>(remaps_.pruned().size())},
                                upkeep,
                                slot.inputs.fault,
                                remaps_.reassigned()},
                  stream_);
  device.record(reassigned_, stream_);
  device.wait(context_.input_stream, reassigned_);
  renew(slot, upkeep);
}

void Pruner::renew(const Slot& slot, const ops::Upkeep& upkeep) {
  // Most rows are only looked at, so a whole warp for each would be idle.
  constexpr int kLanes = 4;
  const auto groups = static_cast<int>(remaps_.pruned().size());
  Stream stream = context_.fetch_stream;
  context_.device.wait(stream, reassigned_);
  context_.device.wait(stream, slot.finished);
  context_.launch(ops::DropLines{{max_lines_, groups}, upkeep}, stream);
  context_.launch(ops::RenewRows{{max_rows_, groups, kLanes}, upkeep}, stream);
  context_.device.record(renewed_, stream);
  // With a cache, each batch waits for the fetch stream anyway.
  awaits_renewal_ = shards_.summary().cached_shards == 0;
}

void Pruner::before_lookup(Stream stream) {
  if (std::exchange(awaits_renewal_, false)) context_.device.wait(stream, renewed_);
}

void Pruner::take_scores(const std::function<void(const ScoreBlock&)>& visit) {
  if (export_) export_->take(visit);
}

void Pruner::finish() {
  context_.exchanger.finish(stream_);
  if (export_) context_.exchanger.finish(export_->stream());
}

}  // namespace

std::unique_ptr<IdMap> make_pruner(Context& context, const Shards& shards,
                                   const RemapTables& remaps) {
  if (remaps.any()) return std::make_unique<Pruner>(context, shards, remaps);
  return std::make_unique<IdMap>();
}

}  // namespace rowstow::runtime
