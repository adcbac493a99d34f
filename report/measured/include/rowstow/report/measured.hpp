#pragma once

// What `profile` and `run` measured. It is a target of its own, so that a program which only plans
// links neither the profiler nor the runtime.

#include <string>
#include <vector>

#include "rowstow/driver/driver.hpp"
#include "rowstow/profiler/profile_trace.hpp"
#include "rowstow/report/text.hpp"

namespace rowstow {

/// The `access` block of a spec's table.
std::string to_json(const Access& access);

std::string to_text(const TraceProfile& profile, const TextOptions& options = {});
std::string to_json(const TraceProfile& profile);

/// `saved_as` names the file that holds the new spec.
std::string to_text(const SpecProfile& profile, const std::string& saved_as,
                    const TextOptions& options = {});
std::string to_json(const SpecProfile& profile);
std::vector<std::string> warnings_of(const SpecProfile& profile);

/// What a run measured, beside what the plan predicts.
std::string to_text(const Spec& spec, const Plan& plan, const driver::RunReport& report,
                    const TextOptions& options = {});
std::string to_json(const Spec& spec, const Plan& plan, const driver::RunReport& report);
std::vector<std::string> warnings_of(const Spec& spec, const driver::RunReport& report);

}  // namespace rowstow
