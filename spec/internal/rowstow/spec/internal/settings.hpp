#pragma once

#include <string>

namespace rowstow::internal {

// The two sides of `PATH=VALUE`. A table's pattern may hold an equals sign.
std::string setting_path(const std::string& setting);
std::string setting_value(const std::string& setting);

}  // namespace rowstow::internal
