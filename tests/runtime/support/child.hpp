#pragma once

// Work that may crash or be killed runs in the program `runtime_child`.

#include "support/files.hpp"
#include "training.hpp"

namespace rowstow::testing {

inline CommandResult run_child(const std::vector<std::string>& arguments) {
  const auto own = std::filesystem::read_symlink("/proc/self/exe");
  return run_program(own.parent_path() / "runtime_child", arguments);
}

/// What the child saves: four files from two ranks.
inline Case saved_by_child() {
  const Spec spec = spec_of({small_table("t", 300, 6)}, 8, OptimizerType::kAdam, 2);
  return {spec, {.tables = {grid_of(spec.tables[0], 2, {0, 1, 1, 0})}}};
}

}  // namespace rowstow::testing
