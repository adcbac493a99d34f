#include "dual.hpp"

#include <cmath>
#include <span>

namespace rowstow::internal {

bool Dual::dominates(const Affine& a, const Affine& b) const {
  const Affine difference = a - b;
  return difference[kConstant] + difference.head<3>().cwiseMax(0).dot(highest_.head<3>()) <= 0;
}

void Dual::add(const Affine& plane) {
  const std::ptrdiff_t first = table_ends_.back();
  work_ += 2;
  // The latest are the most alike.
  if (std::any_of(planes_.rbegin(), planes_.rend() - first,
                  [&](const Affine& kept) { return dominates(kept, plane); })) {
    return;
  }
  planes_.erase(std::remove_if(planes_.begin() + first, planes_.end(),
                               [&](const Affine& kept) { return dominates(plane, kept); }),
                planes_.end());
  planes_.push_back(plane);
}

void Dual::end_table() {
  if (std::ssize(planes_) == table_ends_.back()) best_.value = kInfinity;
  table_ends_.push_back(std::ssize(planes_));
}

Dual::Maximum Dual::solve() {
  if (best_.value < kInfinity) maximise(kConstant - 1);
  return best_;
}

/// The function's tangent at the current prices.
Affine Dual::tangent() {
  Affine sum = offset_;
  std::ptrdiff_t i = 0;
  for (const std::ptrdiff_t end : std::span(table_ends_).subspan(1)) {
    std::ptrdiff_t cheapest = i;
    double least = kInfinity;
    for (; i < end; ++i) {
      const double value = planes_[i].dot(at_);
      if (value >= least) continue;
      least = value;
      cheapest = i;
    }
    sum += planes_[cheapest];
  }
  work_ += i;
  if (sum.dot(at_) > best_.value) {
    best_.value = sum.dot(at_);
    best_.prices = at_;
  }
  return sum;
}

/// Maximises over this axis and those before it, by intersecting tangents. Returns a tangent
/// of that maximum as a function of the later axes.
Affine Dual::maximise(int axis) {
  if (axis < 0) return tangent();
  const auto probe = [&](double price) {
    at_[axis] = price;
    return maximise(axis - 1);
  };
  const auto fixed_at = [&](Affine plane, double price) {
    plane[kConstant] += plane[axis] * price;
    plane[axis] = 0;
    return plane;
  };
  Affine rising = probe(0);
  if (rising[axis] <= 0) return fixed_at(rising, 0);
  Affine falling = probe(highest_[axis]);
  if (falling[axis] >= 0) return fixed_at(falling, highest_[axis]);

  for (int i = 0; i < 40; ++i) {
    const double crossing =
        (fixed_at(falling, 0) - fixed_at(rising, 0)).dot(at_) / (rising[axis] - falling[axis]);
    const Affine plane = probe(std::clamp(crossing, 0.0, highest_[axis]));
    const bool close = rising.dot(at_) - plane.dot(at_) <= 1e-7 * std::abs(plane.dot(at_));
    (plane[axis] > 0 ? rising : falling) = plane;
    if (close) break;
  }
  const double share = falling[axis] / (falling[axis] - rising[axis]);
  return fixed_at(share * rising + (1 - share) * falling, 0);
}

}  // namespace rowstow::internal
