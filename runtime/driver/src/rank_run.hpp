#pragma once

#include "feed.hpp"

namespace rowstow::driver {

/// One rank's part in a run. Every rank returns the whole report.
RunReport run_rank(const Spec& spec, const Plan& plan, const RunOptions& options, Feed& feed,
                   const std::shared_ptr<Device>& device,
                   const std::shared_ptr<Collectives>& collectives);

}  // namespace rowstow::driver
