#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "rowstow/spec/internal/field_error.hpp"
#include "rowstow/spec/internal/json.hpp"
#include "rowstow/spec/internal/json_node.hpp"
#include "rowstow/spec/spec_files.hpp"

namespace rowstow::internal {

/// A CSV or TSV file, or a worksheet, with a table in each row.
struct TableSheet {
  std::string name;
  /// As a spec would list them.
  Json tables = Json::array();
  /// Of each table.
  std::vector<std::size_t> lines;
  std::vector<std::string> notes;

  /// The error with a path into `tables` replaced by the file and the line.
  FieldError located(const FieldError& error) const;
};

/// `reference` is the file's name, or `{"file", "decimal_mark", "worksheet", "columns"}`. Throws
/// InputError with the line, the column and the value.
TableSheet load_table_sheet(const Node& reference, const std::filesystem::path& folder,
                            SpecFiles& files);

}  // namespace rowstow::internal
