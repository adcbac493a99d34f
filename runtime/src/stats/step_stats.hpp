#pragma once

#include "step/slot.hpp"

namespace rowstow::runtime {

/// Adds a batch that the device has finished to the context's counters.
void count_batch(Context& context, const Shards& shards, const Slot& done);

}  // namespace rowstow::runtime
