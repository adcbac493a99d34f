#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "rowstow/profiler/profiler.hpp"
#include "rowstow/profiler/trace_reader.hpp"
#include "rowstow/spec/spec.hpp"

// Profiling from a file. A last batch that is not full is checked, but not counted.

namespace rowstow {

struct TraceProfileOptions {
  TraceOptions trace;
  /// The tables of a spec share `tracked_rows`, but each gets at least 40,000 of them.
  ProfileOptions profile;
  /// Gets the samples read so far and, unless the trace is a pipe, its share read. Returning false
  /// throws Cancelled.
  std::function<bool(std::int64_t, std::optional<double>)> progress;
};

struct TraceProfile {
  AccessProfile table;
  /// How the file was read, where that was inferred.
  std::vector<std::string> notes;
};

/// One table, whose global batch is `lookups_per_batch` consecutive ids of the column.
TraceProfile profile_trace(const std::filesystem::path& path, const TraceColumn& column,
                           std::int64_t lookups_per_batch, const TraceProfileOptions& options = {});

struct FeatureColumn {
  /// A feature's name, alone or as "table.feature"; or "*" for all features in the spec's order.
  std::string feature;
  /// As in TraceColumn. For "*", a range with one position for each feature.
  std::string column;
};

struct SpecProfile {
  struct Entry {
    /// Index into `spec.tables`.
    std::size_t table = 0;
    AccessProfile profile;
  };

  /// With `access` and the pooling factors of the profiled tables replaced.
  Spec spec;
  std::vector<Entry> tables;
  std::int64_t samples = 0;
  std::vector<std::string> notes;
  /// About tables that were left as they were. Each profile has its own.
  std::vector<std::string> warnings;
};

/// Every table whose features are in the trace. A feature that `columns` does not mention is read
/// from the column of its own name. A batch is `samples_per_batch` samples, by default the spec's
/// global batch.
SpecProfile profile_spec(const std::filesystem::path& path, const Spec& spec,
                         const std::vector<FeatureColumn>& columns = {},
                         std::optional<std::int64_t> samples_per_batch = {},
                         const TraceProfileOptions& options = {});

}  // namespace rowstow
