#include "rowstow/spec/units.hpp"

#include <fmt/format.h>

#include <array>
#include <charconv>
#include <cmath>
#include <optional>

#include "quantity.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow {
namespace internal {

Quantity split_quantity(std::string_view text) {
  text = trimmed(text);
  double number = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc{} || !std::isfinite(number)) throw InputError("not a finite number");
  const std::string_view unit = trimmed(text.substr(static_cast<std::size_t>(rest - text.data())));
  if (unit.starts_with(',')) {
    throw InputError("a comma in a number is ambiguous",
                     "write the number without separators, and with a point for decimals");
  }
  return {number, std::string(unit)};
}

}  // namespace internal

namespace {

using internal::lower_case;

/// The factor of "", "k", "Mi" and so on, in either case.
std::optional<double> prefix_factor(std::string_view prefix) {
  if (prefix.empty()) return 1;
  const std::string lower = lower_case(prefix);
  const std::size_t power = std::string_view("kmgtp").find(lower[0]);
  if (power == std::string_view::npos) return std::nullopt;
  if (lower.size() == 1) return std::pow(1000.0, power + 1);
  if (lower.size() == 2 && lower[1] == 'i') return std::pow(1024.0, power + 1);
  return std::nullopt;
}

std::int64_t whole(double value) {
  if (std::abs(value) > 0x1p62) throw InputError("too large");
  return std::llround(value);
}

}  // namespace

Bytes parse_bytes(std::string_view text) {
  const auto [number, unit] = internal::split_quantity(text);
  if (unit.empty() && number != std::floor(number)) {
    throw InputError("not a whole number of bytes", R"(add a unit, as in "1.5 GiB")");
  }
  if (unit.empty()) return whole(number);
  // "Gb" is a gigabit; "gb" is what people type for a gigabyte.
  const bool in_bytes = unit.back() == 'B' || (unit.back() == 'b' && unit == lower_case(unit));
  const auto factor = prefix_factor(std::string_view(unit).substr(0, unit.size() - 1));
  if (!in_bytes || !factor) {
    throw InputError(fmt::format("\"{}\" is not a unit of size", unit),
                     "use B, MB, GB or TB (powers of 1000), or MiB, GiB or TiB (powers of 1024)");
  }
  return whole(number * *factor);
}

BytesPerSecond parse_rate(std::string_view text) {
  const auto [number, unit] = internal::split_quantity(text);
  const std::string hint = R"(write "35 GB/s" for bytes or "400 Gb/s" for bits)";
  if (unit.empty()) throw InputError("a rate needs a unit", hint);
  for (const std::string_view casual : {"mb", "gb", "tb"}) {
    if (unit.starts_with(casual) && !unit.ends_with("bit/s")) {
      throw InputError(fmt::format("\"{}\" may be bytes or bits", casual), hint);
    }
  }
  constexpr std::array<std::pair<std::string_view, double>, 5> kSuffixes{
      {{"B/s", 1}, {"Bps", 1}, {"b/s", 8}, {"bps", 8}, {"bit/s", 8}}};
  for (const auto& [suffix, per_byte] : kSuffixes) {
    if (!unit.ends_with(suffix)) continue;
    const auto factor = prefix_factor(unit.substr(0, unit.size() - suffix.size()));
    if (factor) return number * *factor / per_byte;
  }
  throw InputError(fmt::format("\"{}\" is not a unit of rate", unit), hint);
}

std::int64_t parse_count(std::string_view text) {
  const auto [number, unit] = internal::split_quantity(text);
  const auto factor = unit == "B" || unit == "b" ? 1e9 : prefix_factor(unit);
  if (!factor) {
    throw InputError("not a count", R"(write 40000000, 4e7 or "40M"; K, M, B and T are known)");
  }
  if (internal::trimmed(text).ends_with(".000") && number >= 1 && number < 1000) {
    throw InputError("the point could be a thousands separator or a decimal point",
                     "write the digits alone");
  }
  const double value = number * *factor;
  if (std::abs(value - std::round(value)) > 1e-15 * std::abs(value)) {
    throw InputError("must be a whole number");
  }
  return whole(value);
}

std::string format_bytes(Bytes bytes) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto value = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; std::abs(value) >= 1024; ++unit) value /= 1024;
  return fmt::format("{:.{}f} {}", value, value == std::floor(value) ? 0 : 2, kUnits.at(unit));
}

std::string format_rate(BytesPerSecond rate) { return fmt::format("{:.4g} GB/s", rate / 1e9); }

}  // namespace rowstow
