#pragma once

#include <memory>
#include <string>

#include "rowstow/runtime/device.hpp"

namespace rowstow::cpu {

/// As `make_cpu_device`. A `remark` ends the device's description.
std::shared_ptr<Device> make_device(int threads, std::string remark);

}  // namespace rowstow::cpu
