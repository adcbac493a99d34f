#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace rowstow {

/// Scores are added up as integers, so that no order of adding changes a sum. One score is at most
/// `kLargestScore`, and is rounded to a multiple of `kScoreUnit`.
inline constexpr float kLargestScore = 0x1p20F, kScoreUnit = 0x1p-24F;

/// One physical row of a pruned table.
struct RowScore {
  /// The id that owns it, or -1 if it is shared or unused.
  std::int64_t id;
  /// The id's decayed sums: of its scores, and of its occurrences in sampled steps.
  float score, utility;

  bool operator==(const RowScore&) const = default;
};

/// Neighbouring rows of one table, as they were after one step.
struct ScoreBlock {
  /// Index into `spec.tables`.
  std::size_t table = 0;
  std::int64_t step = 0;
  std::int64_t first_row = 0;
  std::span<const RowScore> rows;
};

}  // namespace rowstow
