#pragma once

#include <string>
#include <string_view>

namespace rowstow::internal {

struct Quantity {
  double number = 0;
  std::string unit;
};

/// "80 GiB" as 80 and "GiB". Throws InputError if the text does not start with a number.
Quantity split_quantity(std::string_view text);

}  // namespace rowstow::internal
