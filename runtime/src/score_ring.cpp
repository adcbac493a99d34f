#include "score_ring.hpp"

#include <algorithm>
#include <utility>

namespace rowstow::runtime {

ScoreRing::ScoreRing(Context& context, const Shards& shards, const Ledgers& ledgers,
                     std::vector<int> exported)
    : context_(context),
      shards_(shards),
      ledgers_(ledgers),
      exported_(std::move(exported)),
      stream_(make_stream(context.device, StreamPriority::kBackground)),
      listed_(make_event(context.device, "scores listed")) {
  for (Entry& entry : entries_) {
    entry = {context.arena.on_device<RowScore>(&TierBytes::pruning, kScoreRingIds),
             context.arena.on_host<RowScore>(&TierBytes::pruning, kScoreRingIds),
             make_event(context.device, "scores copied")};
  }
}

void ScoreRing::offer(std::int64_t step, Stream ledger_stream) {
  if (offered_ - taken_ == entries_.size()) return;
  Entry& entry = entries_[offered_++ % entries_.size()];
  const int s = exported_[next_shard_];
  const ops::Ledger& ledger = ledgers_[s];
  const TableGrid& grid = shards_.table_of(s);
  const std::int64_t bucket_rows = grid.table->pruning->bucket_rows;
  const std::int64_t end =
      std::min(next_bucket_ + kScoreRingIds / bucket_rows, ledger.bucket_count);
  const std::int64_t first_row = next_bucket_ * bucket_rows;
  const std::int64_t rows = std::min(end * bucket_rows, shards_[s].rows) - first_row;
  const std::int64_t first = ledger.start_of(next_bucket_);
  const std::int64_t positions = ledger.start_of(end) - first;
  next_bucket_ = end % ledger.bucket_count;
  if (next_bucket_ == 0) next_shard_ = (next_shard_ + 1) % exported_.size();

  entry.block = {grid.spec_index, step, shards_[s].first_row + first_row,
                 std::span(entry.on_host, rows)};
  context_.launch(ops::ListScores{{std::max(positions, rows)},
                                  ledgers_.on_device() + s,
                                  first,
                                  positions,
                                  first_row,
                                  rows,
                                  entry.on_device},
                  ledger_stream);
  context_.device.record(listed_, ledger_stream);
  context_.device.wait(stream_, listed_);
  context_.copy_array(entry.on_host, entry.on_device, rows, stream_);
  context_.device.record(entry.copied, stream_);
}

void ScoreRing::take(const std::function<void(const ScoreBlock&)>& visit) {
  for (; taken_ < offered_; ++taken_) {
    const Entry& entry = entries_[taken_ % entries_.size()];
    if (!context_.device.is_complete(entry.copied)) return;
    visit(entry.block);
  }
}

}  // namespace rowstow::runtime
