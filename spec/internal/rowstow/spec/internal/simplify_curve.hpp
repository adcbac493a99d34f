#pragma once

#include <vector>

#include "rowstow/spec/table.hpp"

namespace rowstow::internal {

/// Few of the points, with both ends, whose straight lines pass every point within `absolute`
/// plus `relative` times its miss share. Load factors must rise.
std::vector<MissPoint> simplify_curve(const std::vector<MissPoint>& curve, double absolute,
                                      double relative = 0);

}  // namespace rowstow::internal
