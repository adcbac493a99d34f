#pragma once

#include "rowstow/proposers/proposer.hpp"

namespace rowstow::internal {

/// Plans whose costs are within this share of each other are told apart by their simplicity.
inline constexpr double kTieTolerance = 0.0009;

Proposal propose_auto(const Search& search);
Proposal propose_greedy(const Search& search);
Proposal propose_scaleup(const Search& search);
Proposal propose_exhaustive(const Search& search);
/// One of `auto`'s starts: prices pick the options, and then each rank's caches are filled.
Proposal propose_by_prices(const Search& search);
/// Every table has the same sharding type, as in TorchRec's UniformProposer.
/// Types whose mean rank is already slower than the limit are not packed.
Proposal propose_uniform(const Search& search, double limit_ms);
/// For options that `partition` cannot pack: packings in which the tables that found no room have
/// other options.
std::vector<Assignment> repacked(const Search& search, const Assignment& assignment);

/// Keeps the cheapest assignment that fits.
class BestAssignment {
 public:
  explicit BestAssignment(const SearchSpace& space) : space_(&space) {}

  /// Returns its cost, which is infinite if it does not fit.
  double offer(const Assignment& assignment) {
    const double offered = space_->cost(assignment);
    if (offered < cost_) {
      cost_ = offered;
      best_ = assignment;
    }
    return offered;
  }
  double cost() const { return cost_; }
  const std::optional<Assignment>& get() const { return best_; }

 private:
  const SearchSpace* space_;
  std::optional<Assignment> best_;
  double cost_ = std::numeric_limits<double>::infinity();
};

}  // namespace rowstow::internal
