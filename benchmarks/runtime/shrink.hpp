#pragma once

#include <cstdint>
#include <cstdlib>
#include <string>

#include "rowstow/spec/error.hpp"

namespace rowstow::benchmark {

/// The value of `--shrink FACTOR`, which makes a benchmark small enough for a test; or 1.
inline std::int64_t shrink_factor(int argc, char** argv, std::int64_t most) {
  const bool given = argc == 3 && argv[1] == std::string("--shrink");
  const std::int64_t factor = given ? std::atoll(argv[2]) : argc == 1;
  if (factor < 1 || factor > most) {
    throw InputError("the only option is --shrink FACTOR, from 1 to " + std::to_string(most));
  }
  return factor;
}

}  // namespace rowstow::benchmark
