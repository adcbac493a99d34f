#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rowstow/profiler/trace_reader.hpp"

namespace rowstow::profiler {

/// Cells [begin, end) of a sample, counted from 0. Empty for a column that the trace lacks.
struct CellRange {
  std::size_t begin = 0;
  std::size_t end = 0;

  std::size_t size() const { return end - begin; }
};

/// What the start of a trace shows of its columns.
struct ColumnLayout {
  std::size_t count = 1;
  /// Empty without a header.
  std::vector<std::string> names;
  /// The column to read when none is named, if that is clear.
  std::optional<std::size_t> only;
};

/// Reads "3" or "3-7".
std::optional<CellRange> parse_positions(std::string_view text);

/// Names match whatever their ASCII case. Throws InputError.
std::vector<CellRange> locate(const std::vector<TraceColumn>& columns, const ColumnLayout& layout,
                              const std::string& file);

/// A value in quotes for a one-line message, shortened.
std::string in_quotes(std::string_view value);

}  // namespace rowstow::profiler
