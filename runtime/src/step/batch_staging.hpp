#pragma once

#include "step/slot.hpp"

namespace rowstow::runtime {

/// Throws InputError for what the host can see is wrong with a batch.
void check_batch(const Context& context, const Batch& batch);

/// Copies a checked batch into the slot, so that the caller may reuse its arrays, and orders the
/// input stream after the copy.
void take_batch(Context& context, const Batch& batch, Slot& slot, Stream caller);

/// The error for a fault that a rank found on its device.
BatchError describe_fault(const RankPlan& plan, const ops::Fault& fault, int rank,
                          std::int64_t batch, std::int64_t step);

}  // namespace rowstow::runtime
