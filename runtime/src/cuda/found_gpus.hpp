#pragma once

#include <string>

namespace rowstow::runtime {

struct FoundGpus {
  int count = 0;
  /// Empty unless the count is 0.
  std::string why_none;
};

/// Throws EnvironmentError if there is a driver and it cannot be used.
FoundGpus find_gpus();

}  // namespace rowstow::runtime
