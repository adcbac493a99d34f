#include "rowstow/spec/capacity.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace rowstow {

double lost_key_share(std::int64_t keys, std::int64_t capacity, std::int64_t bucket_rows) {
  // The sets of one bucket fill unevenly too: by this share of the mean, as fitted to the runtime.
  constexpr double kSetSpread = 0.0245;
  const auto rows = static_cast<double>(std::min(bucket_rows, capacity));
  const double buckets = static_cast<double>(capacity) / rows;
  const double mean = static_cast<double>(keys) / buckets;
  const double of_sets = rows > 2 * kKeyWays ? kSetSpread * mean : 0;
  const double deviation = std::sqrt(mean * (1 - 1 / buckets) + of_sets * of_sets);
  if (deviation == 0) return std::max(0.0, 1 - rows / mean);
  // What a bucket's keys exceed its rows by, if their number is normally distributed.
  const double z = (rows - mean) / deviation;
  const double density = std::exp(-z * z / 2) * std::numbers::inv_sqrtpi / std::numbers::sqrt2;
  const double excess = deviation * (density - z * std::erfc(z / std::numbers::sqrt2) / 2);
  return excess < 1e-9 * mean ? 0 : excess / mean;
}

double lost_key_share(const Table& table) {
  if (!table.hashing) return 0;
  return lost_key_share(id_count(table), table.num_embeddings, table.hashing->bucket_rows);
}

std::int64_t suggested_capacity(std::int64_t keys, std::int64_t bucket_rows) {
  for (std::int64_t least = (10 * keys + 8) / 9;;) {
    std::int64_t unit = 1;
    while (least > 100 * unit) unit *= 10;
    const std::int64_t capacity = (least + unit - 1) / unit * unit;
    if (lost_key_share(keys, capacity, bucket_rows) <= kNegligibleKeyLoss) return capacity;
    least = capacity + 1;
  }
}

Table with_a_row_for_each_key(Table table) {
  table.num_embeddings = id_count(table);
  table.hashing.reset();
  return table;
}

}  // namespace rowstow
