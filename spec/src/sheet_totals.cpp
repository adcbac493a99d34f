#include "sheet_totals.hpp"

#include <fmt/format.h>

#include "rowstow/base/internal/text.hpp"

namespace rowstow::internal {
namespace {

/// 0 if it is missing or bad; the table's own reader has the message.
double count_in(const Json& table, const char* key) {
  try {
    return table.contains(key) ? static_cast<double>(parse_count(table.value(key, ""))) : 0;
  } catch (const InputError&) {
    return 0;
  }
}

bool is_named_as_sum(const Json& table) {
  std::string name = lower_case(table.value("name", ""));
  if (name.ends_with(':')) name.pop_back();
  return name == "total" || name == "totals" || name == "subtotal" || name == "grand total" ||
         name == "sum";
}

}  // namespace

void refuse_totals(const TableSheet& sheet) {
  double rows_above = 0;
  double width_above = 0;
  for (std::size_t i = 0; i < sheet.tables.size(); ++i) {
    const Json& table = sheet.tables[i];
    const double rows = count_in(table, "num_embeddings");
    const double width = count_in(table, "embedding_dim");
    // In any language, a sum has the rows of those above, and no width of its own.
    const bool adds_up = i >= 2 && rows > 0 && rows == rows_above;
    const bool no_width = width_above > 0 && (width == 0 || width == width_above);
    const bool last = i > 0 && i + 1 == sheet.tables.size();
    if (is_named_as_sum(table) ? adds_up || last : adds_up && no_width) {
      throw InputError(fmt::format("line {}: \"{}\" looks like a sum, not a table", sheet.lines[i],
                                   table.value("name", "")),
                       "remove the row; if it is a table, move it to the top");
    }
    rows_above += rows;
    width_above += width;
  }
}

}  // namespace rowstow::internal
