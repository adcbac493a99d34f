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

/// From the table's floor upwards: the corners of its miss curve, and `extra`. `needed` is the
/// floor if the constraints give none.
std::vector<double> cache_load_factors(const Table& table, const MissCurve& curve, double needed,
                                       const std::vector<double>& extra = {});

}  // namespace rowstow::internal
