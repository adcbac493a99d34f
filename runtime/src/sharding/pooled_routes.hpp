#pragma once

#include <map>
#include <tuple>

#include "sharding/exchange_plan.hpp"

namespace rowstow::runtime {

/// Where each local shard writes its sums, by send split, source and feature.
using PooledTargets = std::map<std::tuple<int, int, int>, ops::Place>;

/// Adds the matrices and merges that bring pooled sums from shards to the source of the batch.
PooledTargets route_pooled_sums(const RankPlan& plan, ExchangePlan& routes);

}  // namespace rowstow::runtime
