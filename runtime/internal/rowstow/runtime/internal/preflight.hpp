#pragma once

// The runtime's checks that a tool can make before it starts any rank.

#include <filesystem>

#include "rowstow/spec/plan.hpp"
#include "rowstow/spec/spec.hpp"

namespace rowstow::runtime {

/// Throws InputError unless the spec is valid and the plan is one for it.
void check_plan(const Spec& spec, const Plan& placement);
/// Throws if a save could not start there. Leaves nothing behind.
void check_save_folder(const std::filesystem::path& folder);

}  // namespace rowstow::runtime
