#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "rowstow/profiler/profile_trace.hpp"

namespace rowstow::profiler {

/// A trace's samples in the order of training: grouped and shuffled, if the options say so.
class OrderedTrace {
 public:
  /// Gets some samples, with an entry for each column.
  using Sink = std::function<void(std::span<const ColumnIds>)>;

  /// `options` must outlive it.
  OrderedTrace(const std::vector<std::filesystem::path>& paths, std::vector<TraceColumn> columns,
               const TraceProfileOptions& options);

  const TraceReader& reader() const { return reader_; }
  /// Reads the whole trace, and returns the notes on how it was read.
  std::vector<std::string> feed(const Sink& sink);

 private:
  std::vector<TraceColumn> columns_;
  const TraceProfileOptions& options_;
  TraceReader reader_;
};

}  // namespace rowstow::profiler
