#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

// The syntax of delimited text, for traces and for tables kept in a spreadsheet.
namespace rowstow::internal {

/// As a separator: each line is one cell.
inline constexpr char kNoSeparator = '\n';

/// One line, or several if a quoted cell holds line breaks.
struct Record {
  /// Without their quotes and surrounding blanks.
  std::vector<std::string_view> cells;
  /// Without its line break.
  std::string_view text;
  /// With its line break.
  std::size_t bytes = 0;
  std::size_t lines = 0;
  bool unclosed_quote = false;

  /// A blank line, or a comment: "# " and any text.
  bool is_blank() const { return cells.empty(); }
};

/// Splits the first record off `text`. A line ends at LF, CRLF or CR; a run of spaces counts as one
/// separator.
void split_record(std::string_view text, std::string_view separator, Record& record);
inline void split_record(std::string_view text, char separator, Record& record) {
  split_record(text, {&separator, 1}, record);
}

/// Without the spaces, tabs and no-break spaces around it.
std::string_view without_blanks(std::string_view text);
/// What lies between `open` and `close`, if the text starts and ends with them.
std::string_view unwrapped(std::string_view text, char open, char close);

}  // namespace rowstow::internal
