#pragma once

#include "proposers.hpp"
#include "rowstow/proposers/internal/exact_search.hpp"

namespace rowstow::internal {

/// One of the searches that `auto` makes in turn.
struct Stage {
  double effort = 0;
  std::uint64_t seed = 0;
  /// The part of the whole search's progress that it covers.
  double progress_from = 0;
  double progress_to = 1;
};

/// The search among the listed options: the best of the quick proposers, improved by annealing.
class ListedSearch {
 public:
  explicit ListedSearch(const Search& search);

  /// The first stage must have no effort.
  std::optional<Assignment> run(const Stage& stage);

  /// The cost of the best of the other proposers' plans.
  double others_ms() const { return others_ms_; }
  /// What an exact search has proved of every valid plan.
  double proved_ms() const { return proved_ms_; }

 private:
  const Search& search_;
  BestAssignment start_;
  std::optional<Assignment> scaled_up_;
  std::optional<Assignment> packed_;
  ExactResult exact_;
  double others_ms_ = std::numeric_limits<double>::infinity();
  double proved_ms_ = 0;
};

}  // namespace rowstow::internal
