#include "window_counter.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

namespace rowstow::profiler {
namespace {

constexpr int kSmallestLevel = 6;
constexpr std::uint32_t kLongestWindow = std::uint32_t{1} << 31;
/// Keeps a batch's count within about 1%.
constexpr std::size_t kFollowedIds = 10'000;
/// After this many ids, one batch in eight is enough.
constexpr std::int64_t kIdsOfEveryBatch = std::int64_t{1} << 20;

}  // namespace

void WindowCounter::add(std::span<const std::int64_t> ids) {
  if (skipped_) return;
  // Each batch samples other ids, so that the errors average out.
  const std::uint64_t salt = hash_of(batches_);
  for (const std::int64_t id : ids) {
    if (position_ == kLongestWindow) return;
    const std::uint64_t hash = hash_of(static_cast<std::int64_t>(salt ^ id));
    if (std::countr_zero(hash) >= sampling_bits_) visit(hash);
    if (++position_ % (1U << kSmallestLevel) == 0) close_windows();
  }
}

void WindowCounter::visit(std::uint64_t hash) {
  RowTable::Slot& slot = last_positions_.find(hash);
  const std::int64_t weight = std::int64_t{1} << sampling_bits_;
  if (slot.value != RowTable::kEmpty) {
    new_ids_[std::bit_width(slot.value ^ position_) - 1] += weight;
    slot.value = position_;
    return;
  }
  new_ids_.back() += weight;
  last_positions_.insert(slot, hash, position_);
  if (last_positions_.size() < kFollowedIds) return;
  ++sampling_bits_;
  last_positions_.rewrite([&](std::uint64_t kept, std::uint32_t position) {
    return std::countr_zero(kept) >= sampling_bits_ ? position : RowTable::kEmpty;
  });
}

void WindowCounter::close_windows() {
  std::int64_t sum = 0;
  for (int level = kLevels - 1; level >= kSmallestLevel; --level) {
    sum += new_ids_[level];
    if (level <= std::countr_zero(position_)) in_closed_windows_[level] = sum;
  }
}

void WindowCounter::end_batch() {
  for (int level = kSmallestLevel; level < kLevels; ++level) {
    windows_[level] += position_ >> level;
    distinct_[level] += in_closed_windows_[level];
  }
  counted_ids_ += position_;
  ++batches_;
  skipped_ = counted_ids_ > kIdsOfEveryBatch && hash_of(batches_) % 8 != 0;
  position_ = 0;
  sampling_bits_ = 0;
  last_positions_ = {};
  new_ids_ = in_closed_windows_ = {};
}

std::vector<DistinctPoint> WindowCounter::points(DistinctPoint whole_batch) const {
  const auto rounded = [](double value) { return std::round(value * 100) / 100; };
  whole_batch = {rounded(whole_batch.lookups), rounded(whole_batch.distinct)};
  if (whole_batch.distinct == 0) return {};
  std::vector<DistinctPoint> points;
  for (int level = kSmallestLevel; level < kLevels && windows_[level] > 0; ++level) {
    const double lookups = std::ldexp(1, level);
    // Only the longer batches have such a window, and they are not typical.
    if (lookups > 0.6 * whole_batch.lookups) break;
    const double mean =
        static_cast<double>(distinct_[level]) / static_cast<double>(windows_[level]);
    const double distinct = std::max(rounded(mean), points.empty() ? 1 : points.back().distinct);
    points.push_back({lookups, std::min({distinct, lookups, whole_batch.distinct})});
  }
  points.push_back(whole_batch);
  return points;
}

}  // namespace rowstow::profiler
