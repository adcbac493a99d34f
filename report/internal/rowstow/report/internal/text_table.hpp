#pragma once

#include <string>
#include <vector>

namespace rowstow::internal {

/// Aligned columns for a terminal. Control characters in cells are escaped.
class TextTable {
 public:
  /// A heading that starts with '>' aligns its column to the right.
  explicit TextTable(std::vector<std::string> headings);

  void add_row(std::vector<std::string> cells);
  /// Indented by two spaces; each line ends with a newline.
  std::string render() const;

 private:
  std::vector<bool> right_aligned_;
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace rowstow::internal
