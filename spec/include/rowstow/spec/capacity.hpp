#pragma once

// How keys fall on a hashed table's rows. Buckets fill unevenly, so some keys lose their rows
// before the table is full.

#include <cstdint>

#include "rowstow/spec/table.hpp"

namespace rowstow {

/// As a fraction of 2^64, how far down the table the key's home row lies. `salt` is that of the
/// table's scrambled order. Checkpoints depend on it.
constexpr std::uint64_t hash_key(std::int64_t key, std::uint64_t salt) {
  std::uint64_t x = static_cast<std::uint64_t>(key) * 0x9E3779B97F4A7C15 + salt;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

/// A table that loses no larger share of its keys counts as holding them all.
inline constexpr double kNegligibleKeyLoss = 0.001;

/// The expected share of these keys that have no row, once each has been admitted.
double lost_key_share(std::int64_t keys, std::int64_t capacity, std::int64_t bucket_rows);
/// Of the table's expected keys; 0 if it is not hashed.
double lost_key_share(const Table& table);

/// The least capacity, in two significant digits, that these keys fill to at most 90% with a
/// negligible loss.
std::int64_t suggested_capacity(std::int64_t keys, std::int64_t bucket_rows);

/// The table that `access` describes: a hashed one with a row for each key, and no hashing.
Table with_a_row_for_each_key(Table table);

}  // namespace rowstow
