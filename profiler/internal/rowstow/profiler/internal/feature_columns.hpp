#pragma once

#include <vector>

#include "rowstow/profiler/profile_trace.hpp"

namespace rowstow::profiler {

/// One column for each feature of the spec, by table and then feature as listed. Only those that
/// `pairs` mentions are required. Throws InputError.
std::vector<TraceColumn> columns_for(const Spec& spec, const std::vector<FeatureColumn>& pairs);

}  // namespace rowstow::profiler
