#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace rowstow::profiler {

/// The cache sizes at which hits are counted: every size up to 256 rows, then 128 sizes in each
/// doubling.
struct SizeGrid {
  static constexpr int kBits = 7;

  /// The last point that is not above `rows`.
  static std::size_t index_of(std::int64_t rows) {
    const int width = static_cast<int>(std::bit_width(static_cast<std::uint64_t>(rows)));
    const int shift = std::max(0, width - kBits - 1);
    return static_cast<std::size_t>((std::int64_t{shift} << kBits) + (rows >> shift));
  }
  static std::int64_t size_at(std::size_t index) {
    const auto point = static_cast<std::int64_t>(index);
    const std::int64_t shift = std::max<std::int64_t>(0, (point >> kBits) - 1);
    return (point - (shift << kBits)) << shift;
  }
};

/// Hits as a function of the cache's size, exact at the grid's points.
class HitHistogram {
 public:
  /// `count` lookups of rows that lie behind `newer` rows, among `peers` rows of the same age. A
  /// cache of c rows holds each with probability (c - newer) / peers, between 0 and 1.
  void add(std::int64_t count, std::int64_t newer, std::int64_t peers) {
    const double slope = static_cast<double>(count) / static_cast<double>(peers);
    bend(newer, slope);
    bend(newer + peers, -slope);
  }

  /// The hits at each of the first `points` sizes of the grid.
  std::vector<double> hits(std::size_t points) const {
    std::vector<double> result(points);
    double slope = 0;
    for (std::size_t i = 0; i + 1 < points; ++i) {
      const Interval interval = i < intervals_.size() ? intervals_[i] : Interval{};
      slope += interval.slope_change;
      const auto width = static_cast<double>(SizeGrid::size_at(i + 1) - SizeGrid::size_at(i));
      result[i + 1] = result[i] + slope * width - interval.late_start;
    }
    return result;
  }

 private:
  struct Interval {
    double slope_change = 0;
    /// What the changes would add between the interval's start and where they really begin.
    double late_start = 0;
  };

  void bend(std::int64_t size, double slope_change) {
    const std::size_t index = SizeGrid::index_of(size);
    if (index >= intervals_.size()) intervals_.resize(index + 1);
    intervals_[index].slope_change += slope_change;
    intervals_[index].late_start +=
        slope_change * static_cast<double>(size - SizeGrid::size_at(index));
  }

  std::vector<Interval> intervals_;
};

}  // namespace rowstow::profiler
