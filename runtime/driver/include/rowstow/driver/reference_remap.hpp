#pragma once

#include <map>
#include <vector>

#include "rowstow/runtime/scores.hpp"
#include "rowstow/spec/buckets.hpp"
#include "rowstow/spec/row_order.hpp"

namespace rowstow::driver {

/// Pruning by its documented rules alone, with sorting instead of histograms. It keeps only the
/// ids and buckets that are used.
class ReferenceRemap {
 public:
  explicit ReferenceRemap(const Table& table);

  std::int64_t row_of(std::int64_t id) const;
  RowScore scores_of(std::int64_t row) const;

  /// Takes one position's entry of a saved remap table.
  void restore(std::int64_t position, int row_in_bucket, std::uint64_t utility,
               std::uint64_t score);
  /// One occurrence in this step.
  void add(std::int64_t id, double score, std::int64_t step);
  /// Returns the rows that change hands.
  std::vector<std::int64_t> end_step(std::int64_t step);

 private:
  struct Sums {
    std::uint64_t utility = 0, score = 0;
  };

  /// The position that owns each of the bucket's rows.
  std::vector<std::int64_t> owners_of(std::int64_t bucket) const;
  /// The sum that decides, cut to its three leading bits.
  std::uint64_t worth_of(std::int64_t position) const;
  void reassign(std::int64_t bucket, std::vector<std::int64_t>& changed);

  Pruning pruning_;
  Buckets buckets_;
  RowMap order_;
  /// By position.
  std::map<std::int64_t, Sums> sums_;
  /// By bucket.
  std::map<std::int64_t, std::vector<std::int64_t>> owners_;
};

}  // namespace rowstow::driver
