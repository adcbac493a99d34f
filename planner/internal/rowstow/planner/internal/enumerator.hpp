#pragma once

#include <cstddef>
#include <vector>

#include "rowstow/cost_model/cost_model.hpp"
#include "rowstow/cost_model/sharding_option.hpp"

namespace rowstow {

/// Every sharding type, column width and kernel that the constraints of `spec.tables[table]` and
/// the spec's cost model allow, whether or not it fits. The spec must be valid.
std::vector<ShardingOption> enumerate_options(const Spec& spec, const CostModel& model,
                                              std::size_t table);

}  // namespace rowstow
