#pragma once

// What must hold of a host's ranks together, checked before any of them takes its memory. A rank
// alone sees only its own share, and the kernel would kill it when the others touch theirs.

#include "rowstow/runtime/collectives.hpp"
#include "rowstow/spec/plan.hpp"
#include "rowstow/spec/spec.hpp"

namespace rowstow::driver {

/// For all ranks in this process. Throws EnvironmentError.
void check_host_memory(const Spec& spec, const Plan& plan, bool gpus);

/// For a process each; all call it together, and all throw alike. `ranks` carries host memory.
/// `host` is the lowest rank on this one's host, and `available` is that host's free memory.
void check_hosts(const Spec& spec, const Plan& plan, const Device& device, Collectives& ranks,
                 int host, Bytes available);

}  // namespace rowstow::driver
