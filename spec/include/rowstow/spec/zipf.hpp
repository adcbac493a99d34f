#pragma once

// The one model of skew, from which buffers are sized, miss curves are derived and observed traffic
// is described. Of 4 rows under exponent 1, a draw hits each in the ratio 1 : 1/2 : 1/3 : 1/4. The
// first row then has a share of about 0.48, and 2 draws hit about 1.67 distinct rows.

#include <vector>

#include "rowstow/spec/spec.hpp"

namespace rowstow {

/// Rows of nearly equal popularity. Each is absent from a batch with probability exp(-rate).
struct PopularityGroup {
  double rows = 0;
  double rate = 0;
};

/// Independent draws that hit the k-th most frequent row in proportion to k^-exponent.
class Zipf {
 public:
  Zipf(double rows, double exponent);
  /// The law under which `draws` are expected to hit `distinct` rows. A fit's exponent is in
  /// [0, 4), and is exactly 0 if uniform draws would hit no more.
  static Zipf fit_distinct(double rows, double draws, double distinct);
  /// The law under which the `top` most frequent rows get this share of the draws.
  static Zipf fit_top_share(double rows, double top, double share);

  double rows() const { return rows_; }
  double exponent() const { return exponent_; }
  /// The share of draws that hit this many of the most frequent rows; at least one.
  double top_share(double top) const;
  /// How many distinct rows this many draws are expected to hit.
  double distinct_rows(double draws) const;
  /// For batches of this many draws, the most frequent rows first.
  std::vector<PopularityGroup> groups(double draws) const;

 private:
  double rows_, exponent_, total_weight_;
};

/// The law of the table's ids: the one that `access` states, the one that fits its
/// `unique_lookups`, or the uniform one. It is over all `id_count` ids, however few rows they have.
Zipf zipf_of(const Spec& spec, const Table& table);

/// How many distinct ids there are among this many neighbouring lookups. It follows the table's
/// measured points if it has any. Beyond them, and at another table size or pooling factor, it
/// follows the shape of `law`, which is the table's `zipf_of`.
double distinct_ids(const Table& table, const Zipf& law, double lookups);

/// The lookups in the global batch at which the table's miss curve was taken.
double profiled_lookups(const Spec& spec, const Table& table);

}  // namespace rowstow
