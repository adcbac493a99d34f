#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "hit_histogram.hpp"
#include "prefix_sums.hpp"
#include "row_table.hpp"

namespace rowstow::profiler {

/// Counts reuse distances between batches, tracking a bounded number of rows.
///
/// Rows are grouped by the batch that last used them, so a row's place in the LRU order is the sum
/// of the later groups. When too many rows are tracked, groups are thinned, the older the more: one
/// at level L keeps the rows whose hash ends in L zero bits, and each of them counts 2^L times.
/// Thinning by age, not uniformly, keeps the hot rows exact; a uniform sample stands or falls by
/// whether it happens to hold them.
class ReuseCounter {
 public:
  /// Sums over the batches that have ended. A lookup is a distinct row of a batch.
  struct Totals {
    std::int64_t lookups = 0;
    /// Lookups of rows that were seen before.
    std::int64_t reuses = 0;
    std::int64_t distinct = 0;
  };

  explicit ReuseCounter(std::size_t max_rows) : max_rows_(max_rows), level_rows_(max_rows) {}

  void add(std::span<const std::int64_t> rows);
  void end_batch();

  Totals totals() const { return {lookups_, reuses_, older_.total()}; }
  /// For each size of the grid that has been reached, the totals when a cache of it became full.
  const std::vector<Totals>& totals_when_full() const { return totals_when_full_; }
  const HitHistogram& histogram() const { return histogram_; }
  bool exact() const { return exact_; }

 private:
  /// Counts are weighted by 2^level.
  struct Group {
    /// As the current batch began; for that batch's own group, so far.
    std::int64_t rows = 0;
    /// How many of them the current batch has used.
    std::int64_t reused = 0;
    /// Never below a later group's.
    int level = 0;
  };

  void visit(std::uint64_t hash);
  int level_at(std::int64_t depth, const Group& group) const;
  void raise_levels();
  void sweep();

  std::size_t max_rows_;
  /// Rows this deep in the LRU order stay at level 0; each further level doubles the depth.
  std::size_t level_rows_;
  std::size_t sweep_at_groups_ = 0;
  bool exact_ = true;

  /// Maps a row to its group.
  RowTable table_;
  /// Oldest first; the last is the current batch's.
  std::vector<Group> groups_ = std::vector<Group>(1);
  /// The `rows` of all groups but the last.
  PrefixSums older_;
  std::vector<std::uint32_t> reused_groups_;

  HitHistogram histogram_;
  std::int64_t lookups_ = 0;
  std::int64_t reuses_ = 0;
  std::vector<Totals> totals_when_full_ = std::vector<Totals>(1);
};

}  // namespace rowstow::profiler
