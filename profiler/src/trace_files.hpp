#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "sample_source.hpp"

namespace rowstow::profiler {

/// Opens the files of one trace in turn, each in its own format.
class FileOpener {
 public:
  /// The source must not outlive this, and the one before must have been read to its end.
  Source open(const std::filesystem::path& path, const std::vector<TraceColumn>& columns,
              TraceOptions options);

 private:
  internal::Converter& converter_for(const std::filesystem::path& path,
                                     const TraceOptions& options);

  std::unique_ptr<internal::Converter> converter_;
  bool first_ = true;
};

}  // namespace rowstow::profiler
