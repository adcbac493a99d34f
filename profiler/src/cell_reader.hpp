#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "columns.hpp"
#include "ids.hpp"

namespace rowstow::profiler {

using Ids = std::vector<std::int64_t>;

/// Turns one column's cells into rows or keys, alike for every format. Its errors lack the place.
class CellReader {
 public:
  CellReader(const TraceColumn& column, const ColumnOptions& options);

  /// Text that may list several ids.
  void add_cell(std::string_view text, Ids& ids);
  void add_id(std::string_view token, Ids& ids) const;
  void add_id(Whole id, Ids& ids) const {
    if (const auto row = row_for(id)) ids.push_back(*row);
  }
  /// Absent if it stands for no id.
  std::optional<std::int64_t> row_for(Whole id) const;
  /// A number from 0 to below this is its own row.
  std::uint64_t direct_limit() const;

  /// Settles `encoding` and `lists` from the first cells of each column. Returns a note, if any.
  static std::vector<std::string> infer(std::vector<CellReader>& readers,
                                        const std::vector<std::vector<std::string_view>>& cells);

  IdEncoding encoding;
  /// Whether cells are known to hold several ids.
  bool lists = false;
  /// Whether a cell is a whole line.
  bool alone = false;

 private:
  bool means_no_id(std::string_view token) const;
  bool means_no_id(Whole id) const;
  std::optional<char> separator_for_text(std::string_view text) const;
  /// As in "--ids user=hash".
  std::string option(std::string_view name, std::string_view value) const;
  InputError bad_id(std::string_view token) const;

  std::string label_;
  RowCount rows_;
  std::optional<char> id_separator_;
  std::vector<std::string> no_id_;
  std::vector<Whole> no_id_numbers_;
};

/// One for each column, with the options that name it. Throws InputError for a name that fits none.
std::vector<CellReader> cell_readers(const std::vector<TraceColumn>& columns,
                                     const std::vector<CellRange>& ranges,
                                     const ColumnLayout& layout, const TraceOptions& options,
                                     const std::string& file);

inline InputError placed(const std::string& place, const InputError& error) {
  return InputError(place + ": " + error.what(), error.hint());
}

}  // namespace rowstow::profiler
