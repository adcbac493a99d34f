#include "tail_fit.hpp"

#include <algorithm>
#include <cmath>

#include "rowstow/spec/zipf.hpp"

namespace rowstow::profiler {
namespace {

/// Where `is_below` stops holding.
template <class Predicate>
double bisected(double low, double high, int turns, Predicate is_below) {
  while (turns-- > 0) (is_below((low + high) / 2) ? low : high) = (low + high) / 2;
  return low;
}

/// An LRU cache under independent draws, which holds the rows of the latest batches.
class LawCurve {
 public:
  static constexpr double kMaxDoublings = 120;

  LawCurve(const TraceSize& trace, double exponent)
      : rows_(trace.table_rows),
        groups_(Zipf(rows_, exponent).groups(std::max(1.0, trace.ids / trace.batches))) {}

  /// Of the cache that holds 2^doublings batches.
  MissPoint point(double doublings) const {
    const double batches = std::exp2(doublings);
    double cached = 0, lookups = 0, misses = 0;
    for (const auto& [rows, rate] : groups_) {
      const double seen = -std::expm1(-rate * batches);
      const double in_batch = -rows * std::expm1(-rate);
      cached += rows * seen;
      lookups += in_batch;
      misses += in_batch * (1 - seen);
    }
    return {cached / rows_, misses / lookups};
  }

  double doublings_at(double load_factor) const {
    return bisected(0, kMaxDoublings, 20,
                    [&](double middle) { return point(middle).load_factor < load_factor; });
  }

  double miss_share(double load_factor) const {
    const MissPoint found = point(doublings_at(load_factor));
    // Below one batch, the cache holds a share of it.
    return std::lerp(1, found.miss_share, std::min(1.0, load_factor / found.load_factor));
  }

 private:
  double rows_;
  std::vector<PopularityGroup> groups_;
};

double tail_exponent(const std::vector<MissPoint>& curve, const TraceSize& trace) {
  const MissPoint last = curve.back();
  const double from = std::max(last.load_factor / 2, trace.rows_per_batch / trace.table_rows);
  const auto first = std::ranges::lower_bound(curve, from, {}, &MissPoint::load_factor);
  // A few batches show no slope, but only how many rows their ids hit.
  if (first == curve.end() || 1.25 * first->load_factor > last.load_factor) {
    return Zipf::fit_distinct(trace.table_rows, trace.ids, trace.distinct_rows).exponent();
  }
  return bisected(0, 4, 12, [&](double exponent) {
    const LawCurve law(trace, exponent);
    return law.miss_share(last.load_factor) * first->miss_share >
           law.miss_share(first->load_factor) * last.miss_share;
  });
}

}  // namespace

void append_fitted_tail(std::vector<MissPoint>& curve, const TraceSize& trace) {
  constexpr double kNoMisses = 1e-6;
  const MissPoint last = curve.back();
  if (last.load_factor >= 1) curve.pop_back();
  if (last.load_factor < 1 && last.miss_share > kNoMisses) {
    const LawCurve law(trace, tail_exponent(curve, trace));
    const double scale = last.miss_share / std::max(law.miss_share(last.load_factor), 1e-12);
    const double start = law.doublings_at(last.load_factor);
    for (int step = 0; step < 4 * LawCurve::kMaxDoublings; ++step) {
      const MissPoint point = law.point(start + step / 4.0);
      if (point.load_factor > 0.999 || curve.back().miss_share < kNoMisses) break;
      if (point.load_factor <= 1.001 * curve.back().load_factor) continue;
      curve.push_back(
          {point.load_factor, std::min(scale * point.miss_share, curve.back().miss_share)});
    }
  }
  curve.push_back({1, 0});
}

}  // namespace rowstow::profiler
