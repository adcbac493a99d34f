#pragma once

#include <vector>

#include "rowstow/spec/plan.hpp"
#include "rowstow/spec/spec.hpp"

namespace rowstow {

/// What a rank sends in one step.
struct WireBytes {
  double sent = 0;
  /// The part that leaves its host.
  double across_hosts = 0;
};

/// What each rank of rowstow's runtime is expected to send, under a plan without placement faults.
std::vector<WireBytes> wire_bytes(const Spec& spec, const Plan& plan);

}  // namespace rowstow
