#pragma once

#include "rowstow/spec/internal/json.hpp"

namespace rowstow::internal {

/// A plan may carry other programs' keys. This refuses those that look like slips: a near miss of
/// a known key, or a table's key outside a table. Expects a plan that has been read.
void refuse_slips_in_keys(const Json& plan);

}  // namespace rowstow::internal
