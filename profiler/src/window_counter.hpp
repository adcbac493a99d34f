#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "row_table.hpp"
#include "rowstow/spec/table.hpp"

namespace rowstow::profiler {

/// Counts the distinct ids among 64, 128, 256... neighbouring lookups of a batch, in one pass. An
/// id at position 13 that was last at 6 is new in its window of 8 and not in that of 16, because 13
/// and 6 differ in the bit for 8 and in none above.
///
/// Memory is bounded: a batch of many distinct ids is sampled by their hashes.
class WindowCounter {
 public:
  void add(std::span<const std::int64_t> ids);
  void end_batch();

  /// Over the batches that have ended. The last point is that of a whole batch.
  std::vector<DistinctPoint> points(DistinctPoint whole_batch) const;

 private:
  static constexpr int kLevels = 32;
  using ByLevel = std::array<std::int64_t, kLevels>;

  void visit(std::uint64_t hash);
  void close_windows();

  /// Over the batches that have ended, by log2 of the window's size.
  ByLevel windows_{};
  ByLevel distinct_{};
  std::int64_t batches_ = 0;
  std::int64_t counted_ids_ = 0;

  // Of the current batch.
  bool skipped_ = false;
  std::uint32_t position_ = 0;
  /// Only ids whose hash ends in this many zero bits are followed.
  int sampling_bits_ = 0;
  RowTable last_positions_;
  /// By the log2 of the largest window in which they are new.
  ByLevel new_ids_{};
  ByLevel in_closed_windows_{};
};

}  // namespace rowstow::profiler
