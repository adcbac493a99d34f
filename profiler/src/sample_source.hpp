#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "columns.hpp"
#include "input.hpp"
#include "rowstow/profiler/trace_reader.hpp"

namespace rowstow::profiler {

/// The reader of one family of formats.
class SampleSource {
 public:
  virtual ~SampleSource() = default;
  /// As TraceReader::read, but appends to `out`.
  virtual std::size_t read(Input& input, std::size_t max_samples, std::size_t max_ids,
                           std::vector<ColumnIds>& out) = 0;

  /// What reading has changed, for a TracePlace. It is never empty.
  virtual std::vector<std::int64_t> state() const = 0;
  virtual void restore(const std::vector<std::int64_t>& state) = 0;

  /// The header's.
  std::vector<std::string> names;
  /// Where each wanted column lies.
  std::vector<CellRange> ranges;
  std::vector<std::string> notes;
};

// Each looks at the start of `input`, which `read` must then be given.
std::unique_ptr<SampleSource> open_text(Input& input, const std::vector<TraceColumn>& columns,
                                        const TraceOptions& options);
std::unique_ptr<SampleSource> open_array(Input& input, const std::vector<TraceColumn>& columns,
                                         const TraceOptions& options);

}  // namespace rowstow::profiler
