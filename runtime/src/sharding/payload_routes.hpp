#pragma once

#include "sharding/exchange_plan.hpp"

namespace rowstow::runtime {

/// Adds the payloads, which carry sequences and requested rows, and the `rows` routes. Both ends of
/// a message list its payloads in the same order.
void route_payloads(const RankPlan& plan, ExchangePlan& routes);

}  // namespace rowstow::runtime
