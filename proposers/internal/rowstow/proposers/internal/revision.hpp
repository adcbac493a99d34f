#pragma once

// Searches that start from a plan which already exists.

#include <functional>
#include <optional>
#include <vector>

#include "rowstow/proposers/proposer.hpp"

namespace rowstow::internal {

/// The choice with the same split and ranks, whatever the table's size then was, if it is allowed.
std::optional<Choice> matching_choice(const SearchSpace& space, int table,
                                      const TablePlan& planned);
/// Whether the ranks keep to the option's pattern and the table's `ranks`.
bool is_allowed(const SearchSpace& space, int table, const Choice& choice);

/// The cost after a further search from a placed assignment; infinite if none fits.
double cost_after_refining(const Search& search, const Assignment& start);

struct MovementProblem {
  /// What giving a table this choice would move, in bytes.
  std::function<double(int table, const Choice&)> moved;
  /// Where each table is now, if it can stay there.
  std::vector<std::optional<Choice>> homes;
  /// Fits, and is within the limit.
  Assignment fresh;
  double limit_ms = 0;
};
/// An assignment that fits, is within the limit and moves little.
Assignment least_movement(const Search& search, const MovementProblem& problem);

}  // namespace rowstow::internal
