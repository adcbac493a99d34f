#include "id_tokens.hpp"

#include <algorithm>
#include <utility>

namespace rowstow::profiler {

using internal::unwrapped;

IdTokens::IdTokens(std::string_view cell, std::optional<char> separator)
    : rest_(cell == "[]" ? "" : cell), separator_(separator) {
  if (separator == kNoSeparator) return;
  rest_ = unwrapped(cell, '[', ']');
  if (separator && rest_.size() == cell.size())
    rest_ = unwrapped(unwrapped(cell, '{', '}'), '(', ')');
  bracketed_ = rest_.size() != cell.size();
}

std::string_view IdTokens::next() {
  if (separator_ == kNoSeparator) return std::exchange(rest_, {});
  const auto parts = [&](char c) {
    if (separator_ && separator_ != ' ') return c == *separator_;
    return c == ' ' || c == '\t' || c == '\n' || c == '\r' ||
           (!separator_ && (c == ',' || c == ';' || c == '|'));
  };
  while (!rest_.empty()) {
    if (bracketed_) rest_.remove_prefix(std::min(rest_.find_first_not_of(" \r\n"), rest_.size()));
    const bool quoted = bracketed_ && (rest_.starts_with('\'') || rest_.starts_with('"'));
    const std::size_t close = quoted ? rest_.find(rest_[0], 1) : rest_.npos;
    const bool closed = close != rest_.npos;
    const auto length = static_cast<std::size_t>(
        std::find_if(rest_.begin() + (closed ? close : 0), rest_.end(), parts) - rest_.begin());
    const char quote = closed ? rest_[0] : '\'';
    const std::string_view token = unwrapped(without_blanks(rest_.substr(0, length)), quote, quote);
    rest_.remove_prefix(std::min(rest_.size(), length + 1));
    if (!token.empty()) return token;
  }
  return {};
}

bool may_be_one_number(std::string_view cell) {
  constexpr std::string_view kDigits = "0123456789";
  if (cell.starts_with('-')) cell.remove_prefix(1);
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
