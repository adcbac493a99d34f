#pragma once

#include <filesystem>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "rowstow/driver/host_batch.hpp"
#include "rowstow/profiler/profile_trace.hpp"

namespace rowstow::driver {

/// A file with a sample on each line.
struct Trace {
  std::filesystem::path path;
  /// Beside the columns that are named after features.
  std::vector<FeatureColumn> columns;
  TraceOptions options;
};

struct SourceOptions {
  std::uint64_t seed = 0;
  /// Under a Zipf law the k-th most frequent id is k - 1, instead of lying anywhere.
  bool sorted_ids = false;
  /// Features that no trace has are drawn.
  std::vector<Trace> traces;
};

/// How far traces have been read. It does not depend on the batch size or the world size.
struct TracePosition {
  std::int64_t samples = 0;
  /// Of the ids that those samples gave each feature.
  std::uint64_t checksum = 0;

  bool operator==(const TracePosition&) const = default;
};

/// The batches of all ranks, step after step. Drawn ids follow each table's `access`, and depend
/// on the seed and the table's name. Bags are as even as their mean length allows.
class BatchSource {
 public:
  /// The spec must outlive it. Throws InputError.
  BatchSource(const Spec& spec, const SourceOptions& options);
  ~BatchSource();

  /// By rank. The last batch of a trace may be short, and after it there is none.
  std::vector<HostBatch> next(
      std::int64_t most_trace_samples = std::numeric_limits<std::int64_t>::max());
  TracePosition position() const;

  bool is_endless() const;
  /// Of the traces, if it is known.
  std::optional<double> share_read() const;
  /// What was inferred about the traces.
  const std::vector<std::string>& notes() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace rowstow::driver
