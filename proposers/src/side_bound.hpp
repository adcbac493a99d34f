#pragma once

#include "rowstow/proposers/relaxation.hpp"

namespace rowstow::internal {

/// Raises the bound of a model whose ranks wait for each other between computing and exchanging.
Relaxation bound_by_sides(const SearchSpace& space, Relaxation whole);

}  // namespace rowstow::internal
