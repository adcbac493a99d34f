#pragma once

#include <cstddef>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rowstow/profiler/trace_reader.hpp"

namespace rowstow::profiler {

/// A layout is inferred from this many.
inline constexpr std::size_t kSampledLines = 1000;
/// The longest line with its CRLF, and one more byte to tell a longer one.
inline constexpr std::size_t kLineWindow = TraceReader::kMaxLineBytes + 3;

/// Cells [begin, end) of a sample, counted from 0. Empty for a column that the trace lacks.
struct CellRange {
  /// As `end`: that of the line.
  static constexpr std::size_t kOpen = std::numeric_limits<std::size_t>::max();

  std::size_t begin = 0;
  std::size_t end = 0;

  std::size_t size() const { return end - begin; }
  bool is_open() const { return end == kOpen; }
};

/// What the start of a trace shows of its columns.
struct ColumnLayout {
  std::size_t count = 1;
  /// Empty without a header.
  std::vector<std::string> names;
  /// The column to read when none is named, if that is clear.
  std::optional<std::size_t> only;
  /// Whether lines may differ in length, so that a range stays open.
  bool ragged = false;
};

/// Reads "3", "3-7" or "3-".
std::optional<CellRange> parse_positions(std::string_view text);

/// By its name, whatever the ASCII case, or by its positions. Throws InputError if two have the
/// name.
std::optional<CellRange> find_column(const std::string& name, const ColumnLayout& layout,
                                     const std::string& file);

/// The columns, for a hint.
std::string described(const ColumnLayout& layout);

/// Throws InputError.
std::vector<CellRange> locate(const std::vector<TraceColumn>& columns, const ColumnLayout& layout,
                              const std::string& file);

/// A value in quotes for a one-line message, shortened.
std::string in_quotes(std::string_view value);
/// For a hint, which may be pasted into a shell.
std::string shell_word(std::string_view text);

}  // namespace rowstow::profiler
