#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "cell_reader.hpp"
#include "id_tokens.hpp"
#include "rowstow/profiler/trace_reader.hpp"

namespace rowstow::profiler {

/// What the first lines of a text trace show.
struct TextLayout {
  std::string separator{kNoSeparator};
  /// In ragged lines, the fewest.
  std::size_t cells_per_line = 1;
  bool ragged = false;
  /// The header's text; empty without one.
  std::string header;
  std::vector<std::string> names;
  /// The title and header that come before the data.
  std::size_t preamble_bytes = 0;
  std::size_t preamble_lines = 0;
  // One for each wanted column.
  std::vector<CellRange> ranges;
  std::vector<CellReader> readers;
  std::vector<std::string> notes;
};

TextLayout infer_layout(std::string_view start, const std::vector<TraceColumn>& columns,
                        const TraceOptions& options, const std::string& file);

}  // namespace rowstow::profiler
