#include "id_tokens.hpp"

#include <algorithm>

namespace rowstow::profiler {

using internal::unwrapped;
using internal::without_blanks;

IdTokens::IdTokens(std::string_view cell, std::optional<char> separator, bool ids_hold_spaces)
    : rest_(unwrapped(cell, '[', ']')), separator_(separator), ids_hold_spaces_(ids_hold_spaces) {}

std::string_view IdTokens::next() {
  const auto parts = [&](char c) {
    if (separator_) return c == *separator_;
    return c == ',' || c == ';' || c == '|' || c == '\n' || c == '\r' ||
           ((c == ' ' || c == '\t') && !ids_hold_spaces_);
  };
  while (!rest_.empty()) {
    const auto length =
        static_cast<std::size_t>(std::ranges::find_if(rest_, parts) - rest_.begin());
    const std::string_view token = unwrapped(without_blanks(rest_.substr(0, length)), '\'', '\'');
    rest_.remove_prefix(std::min(rest_.size(), length + 1));
    if (!token.empty()) return token;
  }
  return {};
}

bool may_be_one_number(std::string_view cell) {
  constexpr std::string_view kDigits = "0123456789";
  const std::size_t first = cell.find_first_not_of(kDigits);
  if (first == 0 || first == cell.npos || (cell[first] != ',' && cell[first] != ' ')) return false;
  if (cell[first] == ',' && cell.find_first_not_of('0', first + 1) == cell.npos) return true;
  if (first > 3) return false;
  for (std::size_t at = first, end = 0; at < cell.size(); at = end) {
    end = std::min(cell.find_first_not_of(kDigits, at + 1), cell.size());
    const std::string_view after = cell.substr(end);
    if (cell[at] != cell[first]) return false;
    if (at == 1 && cell[at] == ',' && (after.starts_with("E+") || after.starts_with("e+"))) break;
    const bool lakh = end == at + 3 && first < 3 && !after.empty();
    if (end != at + 4 && !lakh) return false;
  }
  return true;
}

}  // namespace rowstow::profiler
