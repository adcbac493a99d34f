#pragma once

// How several ranks learn whether all have started. Each calls one of these. They tell each other
// instead of aborting, since an abort ends collectives that the trainer may still need.

#include "context.hpp"

namespace rowstow::runtime {

/// Throws if another rank has failed, or holds another spec, plan or options.
void agree_on_start(Context& context, const Plan& plan);

/// `device` may be null. Aborts the collectives only if the device cannot carry the message.
void report_failed_start(const Spec& spec, std::shared_ptr<Device> device, Collectives& collectives,
                         const std::exception& error);

}  // namespace rowstow::runtime
