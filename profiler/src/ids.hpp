#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "rowstow/profiler/trace_reader.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow::profiler {

/// For an id outside its table.
inline constexpr const char* kRawKeysHint =
    "if the ids are raw keys, give the table \"hashing\": {} (without a spec, --hashing)";

/// Wide enough for both int64 and uint64 ids.
struct Whole {
  std::uint64_t magnitude = 0;
  bool negative = false;

  /// In two's complement.
  std::uint64_t bits() const { return negative ? 0 - magnitude : magnitude; }
  bool operator==(const Whole&) const = default;
};

inline Whole whole_of(std::uint64_t bits, bool is_signed) {
  const bool negative = is_signed && static_cast<std::int64_t>(bits) < 0;
  return {negative ? 0 - bits : bits, negative};
}

/// "12", "12.0" or "1.2e1". Refuses what may have lost digits ("1.23E+11") or may be a thousand
/// ("1.000").
std::optional<Whole> parse_whole(std::string_view token);
std::optional<std::uint64_t> parse_hex(std::string_view token);

/// Eight or sixteen hexadecimal digits, or any number of them after "0x".
bool has_hash_shape(std::string_view token);

/// A table's rows; absent if it takes any 64-bit key.
using RowCount = std::optional<std::int64_t>;

/// The id's row or key, if the encoding gives it one.
std::optional<std::int64_t> row_of(std::string_view token, IdEncoding encoding, RowCount rows);
std::optional<std::int64_t> row_of(Whole id, IdEncoding encoding, RowCount rows);

}  // namespace rowstow::profiler
