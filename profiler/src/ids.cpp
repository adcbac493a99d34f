#include "ids.hpp"

#include <fmt/format.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include <charconv>

namespace rowstow::profiler {
namespace {

template <typename Number>
std::optional<Number> parse_all(std::string_view text, int base = 10) {
  Number value = 0;
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), value, base);
  if (parsed.ec != std::errc() || parsed.ptr != text.data() + text.size()) return std::nullopt;
  return value;
}

std::string_view without_plus(std::string_view text) {
  return text.substr(text.starts_with('+') ? 1 : 0);
}

/// Works on the digits, because a double holds only 53 bits.
std::optional<std::uint64_t> parse_as_float(std::string_view text) {
  constexpr std::size_t kMaxExponent = 19;
  const std::size_t e = text.find_first_of("eE");
  const auto exponent = e == text.npos ? std::optional<std::size_t>(0)
                                       : parse_all<std::size_t>(without_plus(text.substr(e + 1)));
  if (!exponent || *exponent > kMaxExponent) return std::nullopt;
  const std::string_view mantissa = text.substr(0, e);
  const std::size_t point = mantissa.find('.');
  const std::string_view fraction = point == text.npos ? "" : mantissa.substr(point + 1);
  const bool rounded = !fraction.empty() && fraction.size() < *exponent;
  const bool maybe_thousands = e == text.npos && fraction.size() == 3;
  if (mantissa.empty() || point == 0 || rounded || maybe_thousands) return std::nullopt;
  if (fraction.find_first_not_of('0', *exponent) != text.npos) return std::nullopt;

  std::string shifted(fraction);
  shifted.resize(*exponent, '0');
  return parse_all<std::uint64_t>(std::string(mantissa.substr(0, point)) + shifted);
}

bool has_hex_prefix(std::string_view token) {
  return token.starts_with("0x") || token.starts_with("0X");
}

std::int64_t modulo(std::uint64_t value, RowCount rows) {
  return static_cast<std::int64_t>(rows ? value % static_cast<std::uint64_t>(*rows) : value);
}

}  // namespace

std::optional<Whole> parse_whole(std::string_view token) {
  const bool negative = token.starts_with('-');
  const std::string_view digits = negative ? token.substr(1) : without_plus(token);
  auto magnitude = parse_all<std::uint64_t>(digits);
  if (!magnitude) magnitude = parse_as_float(digits);
  if (!magnitude) return std::nullopt;
  return Whole{*magnitude, negative && *magnitude != 0};
}

std::optional<std::uint64_t> parse_hex(std::string_view token) {
  return parse_all<std::uint64_t>(token.substr(has_hex_prefix(token) ? 2 : 0), 16);
}

bool has_hash_shape(std::string_view token) {
  return (token.size() == 8 || token.size() == 16 || has_hex_prefix(token)) && parse_hex(token);
}

std::optional<std::int64_t> row_of(Whole id, IdEncoding encoding, RowCount rows) {
  if (encoding == IdEncoding::kHash) {  // as the same number in a text trace
    return row_of(fmt::format("{}{}", id.negative ? "-" : "", id.magnitude), encoding, rows);
  }
  if (!rows) {
    if (id.negative && id.magnitude > std::uint64_t{1} << 63U) return std::nullopt;
    return static_cast<std::int64_t>(id.bits());
  }
  if (encoding == IdEncoding::kModulo || encoding == IdEncoding::kHex) {
    const std::int64_t rest = modulo(id.magnitude, rows);
    return id.negative && rest != 0 ? *rows - rest : rest;
  }
  if (id.negative || id.magnitude >= static_cast<std::uint64_t>(*rows)) return std::nullopt;
  return static_cast<std::int64_t>(id.magnitude);
}

std::optional<std::int64_t> row_of(std::string_view token, IdEncoding encoding, RowCount rows) {
  if (encoding == IdEncoding::kHash) return modulo(XXH3_64bits(token.data(), token.size()), rows);
  if (encoding == IdEncoding::kHex) {
    const auto value = parse_hex(token);
    return value ? std::optional(modulo(*value, rows)) : std::nullopt;
  }
  const auto id = parse_whole(token);
  // A key that was written as a float has lost digits if a double cannot hold them.
  if (!id || (!rows && id->magnitude >> 53U != 0 && token.find_first_of(".eE") != token.npos))
    return std::nullopt;
  return row_of(*id, encoding, rows);
}

}  // namespace rowstow::profiler
