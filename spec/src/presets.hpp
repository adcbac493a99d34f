#pragma once

#include <span>
#include <string_view>

namespace rowstow::internal {

struct EmbeddedPreset {
  std::string_view name;
  std::string_view json;
};

/// The files of configs/hardware, compiled in so that the library works wherever it is moved.
std::span<const EmbeddedPreset> embedded_presets();

}  // namespace rowstow::internal
