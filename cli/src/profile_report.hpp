#pragma once

#include <string>

#include "rowstow/profiler/profile_trace.hpp"

// Results go to stdout; notes and warnings go to stderr, and into the JSON too.

namespace rowstow::cli {

/// With an `output` file, also writes the `access` block there.
void report_profile(const TraceProfile& profile, const std::string& output, bool json);
/// Writes the new spec to `output`, which for "-" takes the place of the summary.
void report_profile(const SpecProfile& profile, const std::string& output, bool json);

}  // namespace rowstow::cli
