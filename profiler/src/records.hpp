#pragma once

#include <cstddef>
#include <optional>
#include <string_view>
#include <vector>

// The syntax of delimited text: records of cells, and cells of ids.
namespace rowstow::profiler {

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
void split_record(std::string_view text, char separator, Record& record);

/// Takes the ids of a cell one by one: "7", "7 8", "7|8", "7,8" or "[7, 8]".
class IdTokens {
 public:
  /// Without a separator, spaces part ids too unless `ids_hold_spaces`.
  IdTokens(std::string_view cell, std::optional<char> separator, bool ids_hold_spaces);

  /// Empty at the end.
  std::string_view next();

 private:
  std::string_view rest_;
  std::optional<char> separator_;
  bool ids_hold_spaces_;
};

/// Whether a cell that splits into ids could also be one number: "1,234", "12 345" or "12,0".
bool may_be_one_number(std::string_view cell);

}  // namespace rowstow::profiler
