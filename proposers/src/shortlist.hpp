#pragma once

#include <vector>

#include "random.hpp"
#include "rowstow/proposers/proposer.hpp"

namespace rowstow::internal {

/// The options worth trying for each table, to be drawn the more often the cheaper they are at
/// the relaxation's prices.
class Shortlist {
 public:
  struct Entry {
    int candidate = 0;
    /// The best size at those prices.
    double cache_load_factor = 0;
    /// Of this entry and those before it.
    double cumulative_weight = 0;
  };

  /// Leaves out what cannot be part of a plan that costs less than `cost_to_beat`.
  /// A `cap` above 0 also leaves out, where a table has others, the options whose shards stand out
  /// by more than this share of what the relaxed optimum allows.
  Shortlist(const Search& search, double cost_to_beat, double cap = 0);

  /// Each table's cheapest entry at the relaxation's prices; not placed.
  const Assignment& cheapest() const { return cheapest_; }

  /// Costly tables are drawn more often.
  int draw_table(Random& random) const { return table_draws_[random.below(table_draws_.size())]; }
  /// Null if the table has no entry.
  const Entry* draw(int table, Random& random) const;

 private:
  std::vector<std::vector<Entry>> entries_;
  std::vector<int> table_draws_;
  Assignment cheapest_;
};

}  // namespace rowstow::internal
