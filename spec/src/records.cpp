#include "rowstow/spec/internal/records.hpp"

#include <algorithm>

namespace rowstow::internal {
namespace {

bool is_space(char c) { return c == ' ' || c == '\t'; }
bool is_break(char c) { return c == '\n' || c == '\r'; }

/// Moves `at` past the quoted text that starts there. A doubled quote closes and opens again.
void skip_quoted(std::string_view text, std::size_t& at, Record& record) {
  while (at < text.size() && text[at] == '"') {
    const std::size_t close = text.find('"', at + 1);
    record.unclosed_quote = close == text.npos;
    const std::string_view inside = text.substr(at, close - at);
    record.lines += static_cast<std::size_t>(std::ranges::count(inside, '\n'));
    at = record.unclosed_quote ? text.size() : close + 1;
  }
}

}  // namespace

std::string_view without_blanks(std::string_view text) {
  constexpr std::string_view kNoBreakSpace = "\xc2\xa0";
  while (!text.empty()) {
    if (is_space(text.front())) {
      text.remove_prefix(1);
    } else if (is_space(text.back())) {
      text.remove_suffix(1);
    } else if (text.starts_with(kNoBreakSpace)) {
      text.remove_prefix(kNoBreakSpace.size());
    } else if (text.ends_with(kNoBreakSpace)) {
      text.remove_suffix(kNoBreakSpace.size());
    } else {
      break;
    }
  }
  return text;
}

std::string_view unwrapped(std::string_view text, char open, char close) {
  if (text.size() < 2 || text.front() != open || text.back() != close) return text;
  return without_blanks(text.substr(1, text.size() - 2));
}

void split_record(std::string_view text, std::string_view separator, Record& record) {
  const char first = separator.front();
  record.cells.clear();
  record.lines = 1;
  record.unclosed_quote = false;
  const bool comment = text.starts_with("# ");
  std::size_t at = comment ? std::min(text.find_first_of("\r\n"), text.size()) : 0;
  while (!comment) {
    while (at < text.size() && text[at] == ' ') ++at;
    const std::size_t begin = at;
    const std::size_t lines_before = record.lines;
    skip_quoted(text, at, record);
    const std::size_t closed = at;
    for (; at < text.size() && !is_break(text[at]); ++at) {
      if (text[at] == first && (separator.size() == 1 || text.substr(at).starts_with(separator)))
        break;
    }
    // A stray quote seems to be closed by one that opens a cell some lines below.
    if (record.lines > lines_before &&
        (text[closed - 2] == separator.back() ||
         !without_blanks(text.substr(closed, at - closed)).empty())) {
      record.unclosed_quote = true;
    }
    const bool last = at == text.size() || is_break(text[at]);
    const std::string_view cell = without_blanks(text.substr(begin, at - begin));
    const bool only_blanks = last && cell.empty() && (record.cells.empty() || separator == " ");
    if (!only_blanks) record.cells.push_back(unwrapped(cell, '"', '"'));
    if (last) break;
    at += separator.size();
  }
  record.text = text.substr(0, at);
  record.bytes = std::min(text.size(), at + (text.substr(at).starts_with("\r\n") ? 2 : 1));
}

}  // namespace rowstow::internal
