#include "storage/cache_prefetcher.hpp"

#include <algorithm>

namespace rowstow::runtime {

CachePrefetcher::CachePrefetcher(Context& context, const Shards& shards)
    : context_(context),
      shards_(shards),
      any_cache_(shards.summary().cached_shards > 0),
      leads_(context.arena.on_device<bool>(&TierBytes::workspace,
                                           shards.summary().cached_id_capacity)),
      moves_(context.arena.on_device<ops::Move>(&TierBytes::workspace,
                                                shards.summary().cached_id_capacity)) {}

ops::Grid CachePrefetcher::grid(const Slot& slot, const std::uint32_t* count, int lanes) const {
  return {std::min(slot.max_ids, shards_.summary().cached_id_capacity), 1, lanes, count};
}

void CachePrefetcher::mark_lookahead(const Slot& slot, std::int64_t batch) {
  if (!any_cache_) return;
  Stream stream = context_.fetch_stream;
  context_.device.wait(stream, slot.indexed);
  context_.launch(ops::MarkLookahead{{},
                                     grid(slot, &slot.lookups.totals->cached_runs),
                                     slot.lookups,
                                     static_cast<std::uint32_t>(batch)},
                  stream);
  context_.end_stage(Stage::kFetch, stream);
}

void CachePrefetcher::fetch(const Slot& slot, std::int64_t batch, const Slot* unpinned) {
  if (!any_cache_) return;
  Stream stream = context_.fetch_stream;
  Device& device = context_.device;
  device.wait(stream, slot.indexed);
  if (unpinned != nullptr) device.wait(stream, unpinned->finished);

  const PipelineShape& shape = context_.plan.pipeline;
  const ops::Lookups& lookups = slot.lookups;
  const ops::Grid runs = grid(slot, &lookups.totals->cached_runs);
  const auto stamp = static_cast<std::uint32_t>(batch);
  const auto period = static_cast<std::uint32_t>(batch / std::max(shape.depth, 1));
  context_.launch(ops::Probe{{}, runs, lookups, leads_, stamp, slot.training}, stream);
  context_.launch(ops::Reserve{runs, lookups, leads_, moves_, slot.late_runs, stamp, period,
                               static_cast<std::uint32_t>(shape.depth),
                               static_cast<std::uint32_t>(shape.lookahead), slot.training},
                  stream);
  const int lanes = shards_.summary().lanes;
  context_.launch(ops::MoveLines{{}, grid(slot, &lookups.totals->moves, lanes), lookups, moves_},
                  stream);
  context_.launch(
      ops::PointAtLines{grid(slot, &lookups.totals->cached_ids), lookups, /*filters=*/true},
      stream);
  device.record(slot.fetched, stream);
  context_.end_stage(Stage::kFetch, stream);
}

void CachePrefetcher::find(const Slot& slot) {
  if (!any_cache_) return;
  Stream stream = context_.fetch_stream;
  const ops::Lookups& lookups = slot.lookups;
  context_.device.wait(stream, slot.indexed);
  context_.launch(
      ops::FindLines{{}, grid(slot, &lookups.totals->cached_runs), lookups, slot.training}, stream);
  context_.launch(
      ops::PointAtLines{grid(slot, &lookups.totals->cached_ids), lookups, /*filters=*/false},
      stream);
  context_.device.record(slot.fetched, stream);
  context_.end_stage(Stage::kFetch, stream);
}

void CachePrefetcher::hand_over(const Slot& slot, Stream stream) {
  context_.device.wait(stream, any_cache_ ? slot.fetched : slot.indexed);
  fill_late(slot, /*back=*/false, stream);
}

void CachePrefetcher::take_back(const Slot& slot, Stream stream) {
  fill_late(slot, /*back=*/true, stream);
}

void CachePrefetcher::fill_late(const Slot& slot, bool back, Stream stream) {
  if (!any_cache_) return;
  const ops::Grid fills = grid(slot, &slot.lookups.totals->late_fills, shards_.summary().lanes);
  context_.launch(ops::FillLate{{}, fills, slot.lookups, slot.late_runs, back}, stream);
  context_.end_stage(Stage::kFetch, stream);
}

}  // namespace rowstow::runtime
