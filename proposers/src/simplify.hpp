#pragma once

#include "rowstow/proposers/proposer.hpp"

namespace rowstow::internal {

/// The `tidying` technique. Simplifies an assignment that fits, as far as it can without costing
/// more than `limit_ms`: fewer shards first, then HBM in place of a cache, then smaller caches.
Assignment simplify(const Search& search, const Assignment& assignment, double limit_ms);

}  // namespace rowstow::internal
