#include "spreadsheet_numbers.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "quantity.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow::internal {
namespace {

constexpr std::string_view kDigits = "0123456789";
/// Stands for every separator that is never a decimal mark.
constexpr char kGap = '_';

struct Written {
  /// Digits, '.', ',' and gaps.
  std::string figure;
  /// An exponent or a unit.
  std::string_view rest;
};

Written split_figure(std::string_view cell) {
  // The last three are the no-break space, its narrow form and the typographic apostrophe.
  constexpr std::array<std::string_view, 6> kGaps{" ", "'", "_", "\u00a0", "\u202f", "\u2019"};
  Written written;
  if (cell.starts_with('+')) cell.remove_prefix(1);
  while (!cell.empty()) {
    const auto* gap = std::ranges::find_if(kGaps, [&](auto g) { return cell.starts_with(g); });
    if (gap != kGaps.end()) {
      cell.remove_prefix(gap->size());
      if (cell.find_first_of(kDigits) != 0) break;
      written.figure += kGap;
    } else if (cell.find_first_of("0123456789.,") == 0) {
      written.figure += cell.front();
      cell.remove_prefix(1);
    } else {
      break;
    }
  }
  written.rest = cell;
  return written;
}

/// The figure under one decimal mark, if its separators then stand between thousands, or between
/// India's lakhs and crores.
std::optional<std::string> reading(std::string_view figure, char mark) {
  const std::size_t point = std::min(figure.find(mark), figure.size());
  std::string_view integer = figure.substr(0, point);
  const std::string_view fraction = figure.substr(std::min(point + 1, figure.size()));
  if (fraction.find_first_not_of(kDigits) != std::string_view::npos) return std::nullopt;
  std::string digits;
  const std::size_t first = integer.find_first_not_of(kDigits);
  if (first != std::string_view::npos) {
    const char separator = integer[first];
    if (first == 0 || first > 3 || integer[0] == '0') return std::nullopt;
    digits = integer.substr(0, first);
    integer.remove_prefix(first + 1);
    for (std::size_t end = 0; (end = integer.find(separator)) == 2 || end == 3;) {
      digits += integer.substr(0, end);
      integer.remove_prefix(end + 1);
    }
    if (integer.size() != 3) return std::nullopt;
  }
  digits += integer;
  if (digits.find_first_not_of(kDigits) != std::string::npos) return std::nullopt;
  return fraction.empty() ? digits : fmt::format("{}.{}", digits, fraction);
}

/// With a decimal point, and with a decimal comma.
std::array<std::optional<std::string>, 2> readings(const Written& written, bool whole) {
  std::array both{reading(written.figure, '.'), reading(written.figure, ',')};
  if (!both[0] || !both[1] || !whole || !written.rest.empty()) return both;
  for (auto& one : both) {
    const std::string text = one.value_or("");
    const std::size_t point = text.find('.');
    if (point != std::string::npos && text.find_first_not_of('0', point + 1) != std::string::npos) {
      one.reset();
    }
  }
  return both;
}

}  // namespace

std::optional<char> decimal_mark_shown(std::string_view cell, bool whole) {
  const auto [with_point, with_comma] = readings(split_figure(cell), whole);
  if (with_point.has_value() == with_comma.has_value()) return std::nullopt;
  return with_point ? '.' : ',';
}

std::string plain_number(std::string_view cell, bool whole, DecimalMark mark) {
  const Written written = split_figure(cell);
  if (written.figure.empty()) return std::string(cell);  // the field's own reader has the message
  const auto [with_point, with_comma] = readings(written, whole);
  if (!with_point && !with_comma) {
    throw InputError("not a number: its separators do not stand between thousands");
  }
  const bool by_comma = with_comma && (!with_point || mark.letter == ',');
  const std::string figure = (by_comma ? with_comma : with_point).value_or("");
  // A count with three decimals is too unlikely for other cells to vouch for it.
  const bool padded = whole && written.rest.empty() && figure.ends_with(".000");
  if (with_point && with_comma && with_point != with_comma &&
      (!mark.letter || (padded && !mark.stated))) {
    throw InputError(fmt::format("ambiguous: {} with a decimal point, but {} with a decimal comma",
                                 *with_point, *with_comma),
                     R"(say which in the spec: "tables": {"file": "...", "decimal_mark": ","})");
  }
  if (padded) return figure.substr(0, figure.find('.'));
  if (written.rest == "%") return fmt::to_string(split_quantity(figure + "e-2").number);
  return figure + std::string(written.rest);
}

}  // namespace rowstow::internal
