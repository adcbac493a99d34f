#pragma once

#include <memory>
#include <vector>

#include "rowstow/cost_model/cost_model.hpp"

namespace rowstow::internal {

inline constexpr double kIdBytes = 8;

std::unique_ptr<CostModel> make_native_model(const Spec& spec);
std::unique_ptr<CostModel> make_torchrec_model(const Spec& spec);

/// Each rank's bandwidths in bytes per millisecond.
std::vector<Bandwidths> rates_per_ms(const Topology& topology);

/// The table's measured curve, which follows `law`, as it would be for these lookups under another.
MissCurve measured_curve_at(const Spec& spec, const Table& table, const Zipf& law, double lookups,
                            const Zipf& other_law);

/// Sizes at the corners of the table's miss curve, and at these. `needed` is the planner's floor if
/// the constraints give none.
CacheSizes cache_sizes_of(const Table& table, const MissCurve& curve, double needed,
                          std::vector<double> corners);

}  // namespace rowstow::internal
