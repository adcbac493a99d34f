#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "rowstow/spec/table.hpp"

namespace rowstow {

enum class ColdMisses {
  /// The whole trace, from an empty cache: what a replay of it counts.
  kCount,
  /// Steady state: at each size, the batches that fill the cache are left out. A row that is first
  /// seen after that is still a miss. Beyond the sizes that the trace fills, the curve is fitted.
  kExclude,
};

struct ProfileOptions {
  static constexpr std::int64_t kMinTrackedRows = 1024;
  static constexpr std::int64_t kMaxTrackedRows = std::int64_t{1} << 30;

  ColdMisses cold_misses = ColdMisses::kExclude;
  /// The curve is exact up to this many distinct rows, and sampled in fixed memory beyond.
  std::int64_t tracked_rows = 1'250'000;
  /// For a hashed table: training is this many times as long as the trace. If absent, a table's
  /// own `expected_keys` stand, and `kDefaultHorizon` holds for one without them.
  std::optional<double> horizon;
  static constexpr double kDefaultHorizon = 10;
};

/// How many keys a hashed table should be ready for.
struct KeyProfile {
  /// The distinct keys of runs that are 1, 2, 10 and 100 times as long as the trace. The first is
  /// measured, and the others are extrapolated.
  std::vector<DistinctPoint> growth;
  /// What `expected_keys` is extrapolated to; absent if the table stated them.
  std::optional<double> horizon;
  /// The profile's load factors are shares of these.
  std::int64_t expected_keys = 0;
  std::int64_t suggested_capacity = 0;
};

/// What the whole batches of a trace show of one table.
struct AccessProfile {
  /// `unique_lookups`, `miss_curve`, `distinct_ids` and `measured_up_to`.
  Access access;
  std::int64_t batches = 0;
  std::int64_t ids = 0;
  /// Whether no sampling was needed. Otherwise the curve and the figures below are estimates.
  bool exact = true;
  std::int64_t distinct_rows = 0;
  /// The share of the batches' distinct rows that were never seen before.
  double cold_miss_share = 0;
  /// False if new rows were still arriving as the trace ended, so that the curve's tail is not
  /// measured.
  bool shows_tail = true;
  std::vector<std::string> warnings;
  /// Of a hashed table, for which "rows" above are keys.
  std::optional<KeyProfile> keys;
};

/// Measures one table's miss curve from a stream of batches.
///
/// Each distinct row of a batch is one lookup, which hits if the row is cached when the batch
/// starts. The cache holds the rows of the latest batches; those of one batch are equally old, so
/// the order of ids within a batch does not change the curve. For `distinct_ids`, give them sample
/// by sample.
class AccessProfiler {
 public:
  explicit AccessProfiler(std::int64_t num_embeddings, const ProfileOptions& options = {});
  /// For any 64-bit keys.
  explicit AccessProfiler(const Hashing& hashing, const ProfileOptions& options = {});
  AccessProfiler(AccessProfiler&&) noexcept;
  AccessProfiler& operator=(AccessProfiler&&) noexcept;
  ~AccessProfiler();

  /// Adds to the current batch. If an id is outside the table, adds none and throws InputError.
  void add(std::span<const std::int64_t> ids);
  void end_batch();
  /// As `add`, but ends a batch whenever it has `lookups_per_batch` ids.
  void add_in_batches(std::span<const std::int64_t> ids, std::int64_t lookups_per_batch);

  /// The ids in batches that have ended.
  std::int64_t ids() const;
  /// Covers the batches that have ended. Throws InputError if they hold no id.
  AccessProfile result() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace rowstow
