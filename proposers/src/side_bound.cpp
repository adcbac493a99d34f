// A side takes at least its mean over the ranks. It also takes at least what all tables put on
// every rank, plus the largest excess of one shard over that. Branching on the two largest excesses
// rules out the options that are cheap in total only because one shard is huge. Times of 9, 1, 1
// and 1 ms have a mean of 3, but a floor of 1 and an excess of 8.

#include "side_bound.hpp"

#include <queue>

#include "dual.hpp"

namespace rowstow::internal {
namespace {

constexpr std::int64_t kMaxWork = 30'000'000;
constexpr std::size_t kMaxBoxes = 300;
/// As a share of the bound.
constexpr double kResolution = 0.003;

struct Option {
  /// In each side's weight, which moves it from its mean to its peak.
  Affine plane;
  SideTimes excess_ms;
};

/// The plans whose largest excess on each side lies in a range.
struct Box {
  SideTimes low;
  SideTimes high;
  double bound = 0;

  double width(std::size_t side) const { return high[side] - low[side]; }
  /// Of equal bounds a small box goes first, to end a plateau soon, and then a high one.
  double key() const { return bound + 1e-4 * (width(0) + width(1)) - 1e-6 * (low[0] + low[1]); }
  bool operator<(const Box& other) const { return key() > other.key(); }
};

class SideBound {
 public:
  SideBound(const SearchSpace& space, const Prices& prices, double max_ms)
      : prices_(prices), ranks_(space.rank_count()), tables_(space.table_count()) {
    offset_ = plane_of(space.fixed(), space.fixed_floor_ms());
    offset_[3] -=
        prices.of(space.capacity()) + prices.overlap * space.model().rating().cover_ms * ranks_;
    for (int table = 0; table < space.table_count(); ++table) {
      for (const Candidate& candidate : space.candidates(table)) {
        const std::size_t first = tables_[table].size();
        for_each_corner(candidate, space.cache_sizes(table), max_ms, [&](const Footprint& corner) {
          add(tables_[table], first, {plane_of(corner, candidate.floor_ms), candidate.excess_ms});
        });
      }
    }
  }

  double bound_in(const Box& box) {
    const double weight = 1 - prices_.overlap;
    Dual dual(offset_ + ranks_ * Affine(box.low[0], box.low[1], 0, 0), {weight, weight, 0, 1});
    for (const std::vector<Option>& options : tables_) {
      for (const auto& [plane, excess] : options) {
        if (excess[0] <= box.high[0] && excess[1] <= box.high[1]) dual.add(plane);
      }
      dual.end_table();
    }
    const double total = dual.solve().value;
    work_ += dual.work();
    return std::max(total / ranks_, box.low[0] + box.low[1]);
  }

  std::int64_t work() const { return work_; }

 private:
  Affine plane_of(const Footprint& footprint, const SideTimes& floor_ms) const {
    return {ranks_ * floor_ms[0] - (footprint.exposed_ms - footprint.exchange_ms),
            ranks_ * floor_ms[1] - footprint.exchange_ms, 0, prices_.of(footprint)};
  }

  /// Of one candidate's cache sizes that take the same time on both sides, keeps the cheapest.
  static void add(std::vector<Option>& options, std::size_t first, const Option& option) {
    if (options.size() > first && options.back().plane.head<2>() == option.plane.head<2>()) {
      options.back().plane[3] = std::min(options.back().plane[3], option.plane[3]);
    } else {
      options.push_back(option);
    }
  }

  Prices prices_;
  double ranks_;
  Affine offset_;
  std::vector<std::vector<Option>> tables_;
  std::int64_t work_ = 0;
};

}  // namespace

Relaxation bound_by_sides(const SearchSpace& space, Relaxation whole) {
  // Plans outside the first box cost more than this.
  const double max_ms = 4 * whole.lower_bound_ms;
  SideBound sides(space, whole.prices, max_ms);
  std::priority_queue<Box> boxes;
  boxes.push({{}, {max_ms, max_ms}});
  while (sides.work() < kMaxWork && boxes.size() < kMaxBoxes) {
    const Box box = boxes.top();
    const std::size_t side = box.width(0) >= box.width(1) ? 0 : 1;
    if (box.bound >= max_ms || box.width(side) < kResolution * whole.lower_bound_ms) break;
    boxes.pop();
    for (SideTimes Box::*end : {&Box::low, &Box::high}) {
      Box half = box;
      (half.*end)[side] = box.low[side] + box.width(side) / 2;
      half.bound = std::max(box.bound, sides.bound_in(half));
      boxes.push(half);
    }
  }
  whole.excess_ms = boxes.top().high;
  double least = max_ms;
  for (; !boxes.empty(); boxes.pop()) least = std::min(least, boxes.top().bound);
  whole.lower_bound_ms = std::max(whole.lower_bound_ms, least);
  return whole;
}

}  // namespace rowstow::internal
