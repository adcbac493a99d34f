#include "id_map/score_export.hpp"

#include <algorithm>
#include <utility>

namespace rowstow::runtime {

ScoreExport::ScoreExport(Context& context, const Shards& shards, const RemapTables& remaps,
                         std::vector<int> exported)
    : context_(context),
      shards_(shards),
      remaps_(remaps),
      exported_(std::move(exported)),
      stream_(make_stream(context.device, StreamPriority::kBackground)),
      listed_(make_event(context.device, "scores listed")) {
  for (Entry& entry : entries_) {
    entry = {context.arena.on_device<RowScore>(&TierBytes::pruning, kScoreRingIds),
             context.arena.on_host<RowScore>(&TierBytes::pruning, kScoreRingIds),
             make_event(context.device, "scores copied")};
  }
}

void ScoreExport::offer(std::int64_t step, Stream remap_stream) {
  if (offered_ - taken_ == entries_.size()) return;
  Entry& entry = entries_[offered_++ % entries_.size()];
  const int s = exported_[next_shard_];
  const ops::RemapTable& remap = remaps_[s];
  const TableGrid& grid = shards_.table_of(s);
  const std::int64_t bucket_rows = grid.table->pruning->bucket_rows;
  const std::int64_t end = std::min(next_bucket_ + kScoreRingIds / bucket_rows, remap.bucket_count);
  const std::int64_t first_row = next_bucket_ * bucket_rows;
  const std::int64_t rows = std::min(end * bucket_rows, shards_[s].rows) - first_row;
  const std::int64_t first = remap.start_of(next_bucket_);
  const std::int64_t positions = remap.start_of(end) - first;
  next_bucket_ = end % remap.bucket_count;
  if (next_bucket_ == 0) next_shard_ = (next_shard_ + 1) % exported_.size();

  entry.block = {grid.spec_index, step, shards_[s].first_row + first_row,
                 std::span(entry.on_host, rows)};
  context_.launch(ops::ListScores{{std::max(positions, rows)},
                                  remaps_.on_device() + s,
                                  first,
                                  positions,
                                  first_row,
                                  rows,
                                  entry.on_device},
                  remap_stream);
  context_.device.record(listed_, remap_stream);
  context_.device.wait(stream_, listed_);
  context_.copy_array(entry.on_host, entry.on_device, rows, stream_);
  context_.device.record(entry.copied, stream_);
}

void ScoreExport::take(const std::function<void(const ScoreBlock&)>& visit) {
  for (; taken_ < offered_; ++taken_) {
    const Entry& entry = entries_[taken_ % entries_.size()];
    if (!context_.device.is_complete(entry.copied)) return;
    visit(entry.block);
  }
}

}  // namespace rowstow::runtime
