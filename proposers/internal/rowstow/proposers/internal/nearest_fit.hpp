#pragma once

#include "rowstow/proposers/proposer.hpp"

namespace rowstow::internal {

/// A placed assignment that is over memory by as little as a short search can make it, whatever
/// its cost. It may fit.
Assignment nearest_fit(const Search& search);

}  // namespace rowstow::internal
