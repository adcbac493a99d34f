#pragma once

// The frame of a page. Arguments named `html` are markup; all other text is escaped here.

#include <string>
#include <string_view>
#include <vector>

#include "rowstow/report/html.hpp"
#include "sheets.hpp"

namespace rowstow::internal {

/// Safe as an element's text and as a quoted attribute, in HTML and SVG.
std::string escaped(std::string_view text);
/// About as wide as this many letters at most, with an ellipsis in the middle if it was wider.
std::string shortened(const std::string& text, std::size_t letters);
/// The same for names that are seen together: what they all share goes first.
std::vector<std::string> short_names(std::vector<std::string> names, std::size_t letters);

std::string element(std::string_view tag, std::string_view text, std::string_view css_class = {});
std::string bullet_list(const std::vector<std::string>& items);
std::string section(std::string_view heading, std::string_view html);

struct Tile {
  std::string label;
  std::string figure;
  std::string remark;
};
std::string tiles(const std::vector<Tile>& figures);

/// The first thing on a page: the verdict in words, then `html`.
std::string verdict_block(bool good, std::string_view verdict, std::string_view html);
std::string fixes_html(const std::vector<Fix>& fixes);

struct TableStyle {
  /// For each row, or empty.
  std::vector<std::string> row_classes;
  /// The key of a numeric column that also shows its values as bars.
  std::string bar_key;
  /// Where this column has no number, the row's last cell starts there.
  std::string span_key;
};
std::string sortable_table(const Sheet& sheet, const TableStyle& style);

/// The whole document: `html`, then the assumptions and the command.
std::string page(std::string_view title, std::string_view html,
                 const std::vector<std::string>& assumptions, const PageOptions& options);

}  // namespace rowstow::internal
