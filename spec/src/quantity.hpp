#pragma once

#include <string>
#include <string_view>

namespace rowstow::internal {

/// A memory up to this size is written with its unit: a bare 80 is more likely GiB than bytes.
inline constexpr int kMaxBytesNeedingUnit = 16384;

struct Quantity {
  double number = 0;
  std::string unit;
};

/// "80 GiB" as 80 and "GiB". Throws InputError if the text does not start with a number.
Quantity split_quantity(std::string_view text);

}  // namespace rowstow::internal
