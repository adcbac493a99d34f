#pragma once

#include <stdexcept>

namespace rowstow::testing {

template <class Kind, class Body>
Kind thrown_by(Body body) {
  try {
    body();
  } catch (const Kind& error) {
    return error;
  }
  throw std::logic_error("nothing was thrown");
}

}  // namespace rowstow::testing
