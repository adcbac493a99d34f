#pragma once

#include <cstdint>
#include <vector>

#include "rowstow/spec/spec.hpp"

namespace rowstow {

/// What an LRU cache of each size misses, for one table at one global batch size.
class MissCurve {
 public:
  /// The points are joined by straight lines; beyond the ends the curve is flat.
  MissCurve(std::int64_t rows, double unique_lookups, std::vector<MissPoint> points);

  /// Distinct rows in one global batch.
  double unique_lookups() const { return unique_lookups_; }
  const std::vector<MissPoint>& points() const { return points_; }

  /// The share of those rows that miss in a cache of `load_factor` times the table's rows.
  double miss_share(double load_factor) const;
  double misses(double load_factor) const { return unique_lookups_ * miss_share(load_factor); }
  /// Distinct rows in this many batches in a row.
  double distinct_rows(int batches) const;

 private:
  double rows_;
  double unique_lookups_;
  std::vector<MissPoint> points_;
};

/// The curve of `lookups` independent Zipf draws a batch, by Che's approximation.
MissCurve zipf_miss_curve(std::int64_t rows, double lookups, double exponent);

/// The table's curve at the spec's global batch. One that was taken at another size is
/// re-derived; a table without `access` is taken to be uniformly accessed. A pruned table's
/// curve is of its physical rows, which the most frequent ids are taken to hold. So is a hashed
/// table's, where a key that has lost its row misses at every size.
MissCurve miss_curve(const Spec& spec, const Table& table);

}  // namespace rowstow
