#include "key_growth.hpp"

#include <algorithm>
#include <cmath>

#include "rowstow/spec/capacity.hpp"

namespace rowstow::profiler {
namespace {

/// A table for so many keys is within the limit of its rows.
constexpr double kMaxKeys = 0x1p39;

/// Between points, keys grow by a power law. The first point is that of one lookup.
double keys_at(const std::vector<DistinctPoint>& points, double lookups) {
  const auto above = std::ranges::lower_bound(points, lookups, {}, &DistinctPoint::lookups);
  if (above == points.begin()) return lookups;
  const DistinctPoint below = above[-1];
  const double along = std::log(lookups / below.lookups) / std::log(above->lookups / below.lookups);
  return below.distinct * std::pow(above->distinct / below.distinct, along);
}

/// Each doubling of the trace adds keys, and the ratio of the last two additions is taken to hold.
/// It is 2 where keys keep arriving at one rate, between 1 and 2 under Zipf's law, and falls
/// towards 0 as they run out. So the estimate errs high for keys that run out.
double extrapolated(const std::vector<DistinctPoint>& points, double times) {
  const auto [lookups, keys] = points.back();
  const double at_half = keys_at(points, lookups / 2);
  const double last = keys - at_half;
  const double before = at_half - keys_at(points, lookups / 4);
  if (last <= 0) return keys;
  const double ratio = 2 * before > last ? last / before : 2;
  const double doublings = std::log2(times);
  const double sum = std::abs(ratio - 1) < 1e-9
                         ? doublings
                         : ratio * (std::pow(ratio, doublings) - 1) / (ratio - 1);
  return std::min(std::round(keys + last * sum), kMaxKeys);
}

}  // namespace

void KeyGrowth::add(DistinctPoint so_far) {
  if (so_far.distinct == 0 || (!points_.empty() && so_far.lookups == points_.back().lookups))
    return;
  if (points_.size() > 1 && points_.back().lookups < 1.02 * points_.end()[-2].lookups)
    points_.pop_back();
  points_.push_back(so_far);
}

KeyProfile KeyGrowth::profile(const std::vector<DistinctPoint>& in_batch, const Hashing& hashing,
                              std::optional<double> horizon) const {
  std::vector<DistinctPoint> points{{1, 1}};
  for (const DistinctPoint& point : in_batch) {
    if (point.lookups > 1 && point.lookups < points_.front().lookups) points.push_back(point);
  }
  points.insert(points.end(), points_.begin(), points_.end());

  KeyProfile profile;
  for (const double times : {1, 2, 10, 100})
    profile.growth.push_back({times * points.back().lookups, extrapolated(points, times)});
  profile.expected_keys = hashing.expected_keys.value_or(0);
  if (horizon || static_cast<double>(profile.expected_keys) < points.back().distinct) {
    profile.horizon = horizon.value_or(ProfileOptions::kDefaultHorizon);
    profile.expected_keys = std::llround(extrapolated(points, *profile.horizon));
  }
  profile.suggested_capacity = suggested_capacity(profile.expected_keys, hashing.bucket_rows);
  return profile;
}

}  // namespace rowstow::profiler
