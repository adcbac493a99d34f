#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "rowstow/profiler/profiler.hpp"
#include "rowstow/profiler/trace_reader.hpp"
#include "rowstow/spec/spec.hpp"

// Profiling from a file. A last batch that is not full is checked, but not counted.

namespace rowstow {

/// A file or a folder, or a list of them.
struct TracePaths {
  template <class Path,
            class = std::enable_if_t<std::is_convertible_v<Path, std::filesystem::path>>>
  TracePaths(const Path& path) : all(1, path) {}  // NOLINT(*-explicit-*)
  TracePaths(std::vector<std::filesystem::path> paths)
      : all(std::move(paths)) {}  // NOLINT(*-explicit-*)

  std::vector<std::filesystem::path> all;
};

/// How training turns a trace's lines into a sequence of samples.
struct SampleOrder {
  /// Over the whole trace, and after grouping.
  bool shuffle = false;
  std::uint64_t seed = 0;
  /// Lines with the same value in this column are one sample, in the place of the first.
  std::string group_by;
  /// Features or columns of which a group keeps its first line's ids, or all; "*" is every one. By
  /// default a column counts once if it is the same on all lines of each group.
  std::vector<std::string> keep_first;
  std::vector<std::string> keep_all;
  /// Beyond this, samples are sorted in a temporary file.
  std::size_t memory_bytes = std::size_t{64} << 20U;
};

struct TraceProfileOptions {
  TraceOptions trace;
  /// The tables of a spec share `tracked_rows`, but each gets at least 40,000 of them.
  ProfileOptions profile;
  /// Gets the samples read so far and, unless the trace is a pipe, its share read. Returning false
  /// throws Cancelled.
  std::function<bool(std::int64_t, std::optional<double>)> progress;
  SampleOrder order;
};

struct TraceProfile {
  AccessProfile table;
  /// How the file was read, where that was inferred.
  std::vector<std::string> notes;
  SampleOrder order;
};

/// One table, whose global batch is `lookups_per_batch` consecutive ids of the column.
TraceProfile profile_trace(const TracePaths& paths, const TraceColumn& column,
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

  /// With `access` and the pooling factors of the profiled tables replaced, and with
  /// `max_pooling_factor` where the buffers would not hold every batch. A hashed table gets its
  /// `expected_keys`, and keeps its capacity.
  Spec spec;
  std::vector<Entry> tables;
  std::int64_t samples = 0;
  std::vector<std::string> notes;
  /// About tables that were left as they were. Each profile has its own.
  std::vector<std::string> warnings;
  SampleOrder order;
};

/// Profiles a spec's tables from a stream of samples, which it cuts into batches.
class SpecProfiler {
 public:
  /// `given` says which features will have ids, by table and then feature as listed. `source` names
  /// the samples in errors.
  SpecProfiler(const Spec& spec, const std::vector<bool>& given,
               std::optional<std::int64_t> samples_per_batch = {},
               const ProfileOptions& options = {}, std::string source = "the trace");
  SpecProfiler(SpecProfiler&&) noexcept;
  SpecProfiler& operator=(SpecProfiler&&) noexcept;
  ~SpecProfiler();

  /// Any number of samples, with an entry for each feature. Bad ones throw InputError, and add
  /// none.
  void add(std::span<const ColumnIds> features);
  /// Throws InputError without a whole batch.
  SpecProfile result() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Every table whose features are in the trace. A feature that `columns` does not mention is read
/// from the column of its own name. A batch is `samples_per_batch` samples, by default the spec's
/// global batch.
SpecProfile profile_spec(const TracePaths& paths, const Spec& spec,
                         const std::vector<FeatureColumn>& columns = {},
                         std::optional<std::int64_t> samples_per_batch = {},
                         const TraceProfileOptions& options = {});

}  // namespace rowstow
