#include "batch_peaks.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <utility>

#include "rowstow/spec/capacity.hpp"

namespace rowstow::profiler {

BatchPeaks::BatchPeaks(const Spec& spec, const Table& table)
    : block_samples_(std::max<std::int64_t>(1, batch_per_rank(spec) / 64)),
      turn_(RowOrder::kScrambled,
            static_cast<std::int64_t>(
                std::bit_ceil(static_cast<std::uint64_t>(table.num_embeddings))),
            qualified_name(table)),
      hashed_(table.hashing.has_value()),
      rows_(table.num_embeddings),
      batch_samples_(global_batch(spec)) {
  blocks_.resize((batch_per_rank(spec) + 2 * block_samples_ - 2) / block_samples_);
  const std::int64_t ranks = spec.topology.world_size;
  if (ranks == 1 || spec.cost_model != CostModelKind::kNative || table.max_pooling_factor) return;
  bins_.resize(std::min({16 * ranks, rows_, std::int64_t{1024}}));
  // From half a rank's share, in steps of a quarter.
  for (std::size_t bins = std::max<std::size_t>(1, bins_.size() / ranks / 2); bins < bins_.size();
       bins += std::max<std::size_t>(1, bins / 4)) {
    spans_.push_back({bins});
  }
}

void BatchPeaks::add(std::span<const std::int64_t> ids, std::span<const std::int32_t> lengths) {
  for (const std::int32_t length : lengths) {
    blocks_[block_] += length;
    if (++samples_in_block_ == block_samples_) end_block();
  }
  while (!bins_.empty() && !lengths.empty()) {
    const std::int64_t samples = std::min(std::ssize(lengths), batch_samples_ - samples_in_batch_);
    const auto count = std::accumulate(lengths.begin(), lengths.begin() + samples, std::int64_t{0});
    count_in_bins(ids.first(count));
    ids = ids.subspan(count);
    lengths = lengths.subspan(samples);
    if ((samples_in_batch_ += samples) == batch_samples_) end_batch();
  }
}

/// A turn at a time for many ids, because whether one needs another turn cannot be predicted.
void BatchPeaks::count_in_bins(std::span<const std::int64_t> ids) {
  if (hashed_) {
    for (const std::int64_t key : ids)
      ++bins_[(hash_key(key, turn_.salt()) >> 32U) * bins_.size() >> 32U];
    return;
  }
  // Just under the true ratio, so that the last row falls in the last bin.
  const double bins_per_row =
      static_cast<double>(bins_.size()) / static_cast<double>(rows_) * (1 - 1e-14);
  const RowMap turn = turn_;
  const std::int64_t rows = rows_;
  std::array<std::int64_t, 512> inside, outside;
  for (std::size_t first = 0; first < ids.size(); first += inside.size()) {
    std::size_t placed = 0;
    auto pending = ids.subspan(first, std::min(inside.size(), ids.size() - first));
    while (!pending.empty()) {
      std::size_t left = 0;
      for (const std::int64_t id : pending) {
        const std::int64_t position = inside[placed] = outside[left] = turn.position_of(id);
        placed += position < rows;
        left += position >= rows;
      }
      pending = std::span(outside).first(left);
    }
    for (const std::int64_t position : std::span(inside).first(placed)) {
      ++bins_[static_cast<std::int64_t>(static_cast<double>(position) * bins_per_row)];
    }
  }
}

void BatchPeaks::finish() {
  end_block();
  end_batch();
}

void BatchPeaks::end_block() {
  in_blocks_ += blocks_[block_];
  of_rank_ = std::max(of_rank_, in_blocks_);
  block_ = (block_ + 1) % blocks_.size();
  in_blocks_ -= std::exchange(blocks_[block_], 0);
  samples_in_block_ = 0;
}

void BatchPeaks::end_batch() {
  std::partial_sum(bins_.begin(), bins_.end(), bins_.begin());
  for (Span& span : spans_) {
    span.most_ids = std::max(span.most_ids, bins_[span.bins - 1]);
    for (std::size_t last = span.bins; last < bins_.size(); ++last) {
      span.most_ids = std::max(span.most_ids, bins_[last] - bins_[last - span.bins]);
    }
  }
  std::ranges::fill(bins_, 0);
  samples_in_batch_ = 0;
}

bool BatchPeaks::fit(const TableLayout& sizes, std::int64_t physical_rows) const {
  const Split split{.sharding_type = ShardingType::kRowWise, .row_order = RowOrder::kScrambled};
  for (std::size_t i = 0; i < spans_.size(); ++i) {
    // A block between two spans has the room of the smaller, and may get the ids of the larger.
    const std::int64_t rows = physical_rows * static_cast<std::int64_t>(spans_[i].bins);
    const std::int64_t room =
        sizes.shard_id_capacity(split, std::max<std::int64_t>(1, rows / std::ssize(bins_)));
    if (spans_[std::min(i + 1, spans_.size() - 1)].most_ids > room) return false;
  }
  return of_rank_ <= sizes.id_capacity();
}

}  // namespace rowstow::profiler
