#pragma once

#include "rowstow/runtime/options.hpp"
#include "rowstow/spec/table.hpp"

namespace rowstow::runtime {

/// The values that the runtime starts a row with: at step 0, or on reassigning it after a step.
void initial_row(const Table& table, const RuntimeOptions& options, std::int64_t id,
                 std::int64_t step, std::span<float> row);

}  // namespace rowstow::runtime
