#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cell_reader.hpp"
#include "columns.hpp"
#include "input.hpp"
#include "rowstow/base/internal/converter.hpp"
#include "rowstow/profiler/trace_reader.hpp"

namespace rowstow::profiler {

/// The reader of one file, in one family of formats.
class SampleSource {
 public:
  virtual ~SampleSource() = default;
  /// As TraceReader::read, but appends to `out`.
  virtual std::size_t read(std::size_t max_samples, std::size_t max_ids,
                           std::vector<ColumnIds>& out) = 0;
  virtual std::optional<double> share_read() const = 0;
  virtual std::optional<TracePlace> place() const { return std::nullopt; }
  /// Only if it has places. Their state is never empty.
  virtual void go_to(const TracePlace& /*place*/) {}

  /// The header's.
  std::vector<std::string> names;
  // One for each wanted column.
  std::vector<CellRange> ranges;
  std::vector<CellReader> readers;
  std::vector<std::string> notes;
};

using Source = std::unique_ptr<SampleSource>;

Source open_text(Input input, const std::vector<TraceColumn>& columns, const TraceOptions& options);
Source open_array(Input input, const std::vector<TraceColumn>& columns,
                  const TraceOptions& options);
/// Unless the file is the `first` of its trace, a wanted key may be absent from all its lines.
Source open_json_lines(Input input, const std::vector<TraceColumn>& columns,
                       const TraceOptions& options, bool first);

// The converter must outlive what these return, and serves one file at a time.
Source open_parquet(internal::Converter& converter, const std::string& path,
                    const std::vector<TraceColumn>& columns, const TraceOptions& options);
/// As CSV.
Input open_worksheet(internal::Converter& converter, const std::string& path,
                     const std::string& worksheet);

}  // namespace rowstow::profiler
