#pragma once

#include <cstdint>

#include "rowstow/spec/table.hpp"

namespace rowstow {

/// How a pruned table's ids share its rows. The ids, in the scrambled order, and the rows are both
/// cut into buckets; an id only ever uses rows of its bucket, and shards are cut between buckets.
/// So pruning decides the same under every plan. Trivially copyable, so that kernels can use it.
class Buckets {
 public:
  constexpr Buckets() = default;
  constexpr Buckets(std::int64_t ids, const Pruning& pruning)
      : ids_(ids),
        rows_(pruning.physical_rows),
        bucket_rows_(pruning.bucket_rows),
        bucket_ids_((bucket_rows_ * ids + rows_ - 1) / rows_) {}

  constexpr std::int64_t count() const { return (rows_ + bucket_rows_ - 1) / bucket_rows_; }
  constexpr std::int64_t of_row(std::int64_t row) const { return quotient(row, bucket_rows_); }
  constexpr std::int64_t of_position(std::int64_t at) const { return quotient(at, bucket_ids_); }

  // Both end with the table's size. The last buckets may have no ids.
  constexpr std::int64_t first_row(std::int64_t bucket) const {
    return least(bucket * bucket_rows_, rows_);
  }
  constexpr std::int64_t first_position(std::int64_t bucket) const {
    return least(bucket * bucket_ids_, ids_);
  }
  /// The first position of the shard that starts at this row, or the end of the one that ends
  /// there.
  constexpr std::int64_t position_at_cut(std::int64_t row) const {
    return first_position((row + bucket_rows_ - 1) / bucket_rows_);
  }

  /// The bucket's rows that belong to one id each. If it has more ids than rows, its last row is
  /// shared by the rest, and this is that row's index in the bucket.
  constexpr int own_rows(std::int64_t bucket) const {
    const std::int64_t rows = first_row(bucket + 1) - first_row(bucket);
    const std::int64_t ids = first_position(bucket + 1) - first_position(bucket);
    return static_cast<int>(ids > rows ? rows - 1 : ids);
  }
  constexpr bool is_shared(std::int64_t row) const {
    const std::int64_t bucket = of_row(row);
    return row - first_row(bucket) >= own_rows(bucket);
  }

 private:
  static constexpr std::int64_t least(std::int64_t a, std::int64_t b) { return a < b ? a : b; }
  /// A 32-bit division is several times faster.
  static constexpr std::int64_t quotient(std::int64_t a, std::int64_t b) {
    if ((a | b) >> 32 != 0) return a / b;
    return static_cast<std::uint32_t>(a) / static_cast<std::uint32_t>(b);
  }

  std::int64_t ids_ = 0, rows_ = 0, bucket_rows_ = 1, bucket_ids_ = 1;
};

}  // namespace rowstow
