#pragma once

#include <filesystem>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "rowstow/driver/host_batch.hpp"
#include "rowstow/profiler/profile_trace.hpp"

namespace rowstow::driver {

/// A file with a sample on each line, or a folder of such files.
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
  /// All of one length.
  std::vector<Trace> traces;
  /// Whether features that no trace has are drawn. If not, they are refused.
  bool draw_missing = true;
};

/// How far traces have been read. It does not depend on the batch size or the world size.
struct TracePosition {
  std::int64_t samples = 0;
  /// Of the ids that those samples gave each feature.
  std::uint64_t checksum = 0;
  /// The same of the first `kHeadSamples`, which tells a pipe's trace from another early on.
  std::uint64_t head_checksum = 0;

  static constexpr std::int64_t kHeadSamples = 64;
};

/// Where the drawing of one table's ids stands.
struct DrawPlace {
  /// Of the table's name and its number of ids.
  std::uint64_t table_key = 0;
  std::uint64_t random = 0;
  /// The part of an id that the bags so far are short of their mean.
  double owed = 0;
};

/// Where a source stands between two batches. It is small, whatever the steps behind it.
struct SourcePlace {
  TracePosition position;
  /// One for each trace, or none if some trace has no places.
  std::vector<TracePlace> traces;
  /// Of the tables that have drawn features.
  std::vector<DrawPlace> draws;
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
  /// Reads on to the end of each file, and throws InputError if their lengths differ. `next` finds
  /// that out too, but only when the shortest ends.
  void check_lengths() const;

  TracePosition position() const;
  SourcePlace place() const;
  /// Of how the traces are read, and of up to 4 MiB of each file's bytes before the place. Absent
  /// if the traces have no such place.
  std::optional<std::uint64_t> fingerprint(const SourcePlace& place) const;
  /// Expects a place whose fingerprint has not changed.
  void go_to_in_traces(const SourcePlace& place);

  /// What drawing by miss curves depends on beside the place: the order in which rows were used.
  std::string draw_memory() const;
  /// Tables that `draws` lacks draw other ids than those of the `steps` so far.
  void go_on_drawing(const std::vector<DrawPlace>& draws, std::string_view memory,
                     std::int64_t steps);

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
