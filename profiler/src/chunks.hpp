#pragma once

#include <cstddef>
#include <cstdint>

#include "rowstow/profiler/profile_trace.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow::profiler {

/// Ids read at a time: few enough to stay in the processor's cache.
inline constexpr std::size_t kChunkIds = std::size_t{1} << 15;

inline void report_progress(const TraceProfileOptions& options, const TraceReader& reader,
                            std::int64_t samples) {
  if (options.progress && !options.progress(samples, reader.share_read())) throw Cancelled();
}

}  // namespace rowstow::profiler
