#pragma once

#include <sched.h>

#include <algorithm>
#include <thread>

namespace rowstow::internal {

/// The cores that this process may run on.
inline int usable_cores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
  return static_cast<int>(std::max(1U, std::thread::hardware_concurrency()));  // over 1,024 cores
}

}  // namespace rowstow::internal
