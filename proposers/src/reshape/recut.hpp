#pragma once

#include "cut_plan.hpp"
#include "random.hpp"

namespace rowstow::internal {

/// Proposes cuttings that suit the ranks' present loads. It leaves nothing staged.
class Recutter {
 public:
  Recutter(CutPlan& plan, Random& random) : plan_(plan), space_(plan.space()), random_(random) {}

  /// Nearly even blocks with the split's kernel, exchange and counts, on the ranks that suffer
  /// least from them. Returns false if the table cannot be cut so.
  bool lay(int table, Split split, double cache_load_factor, Cutting& cutting);
  /// Takes up to this share of the mean block from each row block, and deals those rows out again
  /// where they cost least. Returns false if the cutting is not allowed.
  bool even_out(int table, double share, Cutting& cutting);

  int any_rank(int table);

 private:
  void place_block(int table, const Split& split, std::int64_t width, bool in_domains,
                   Cutting& cutting);

  CutPlan& plan_;
  const SearchSpace& space_;
  Random& random_;
  std::vector<Load> loads_;
  /// An energy with its rank or block.
  std::vector<std::pair<double, int>> scores_;
  std::vector<double> domain_scores_;
};

}  // namespace rowstow::internal
