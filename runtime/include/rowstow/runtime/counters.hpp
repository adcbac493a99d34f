#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "rowstow/spec/enums.hpp"
#include "rowstow/spec/units.hpp"

namespace rowstow {

/// What one rank's shards of a table have done. A row that is split by column counts at its first
/// column block only, but its bytes count at each.
struct TableCounters {
  /// Under `rows` and `host_rows` they count on the rank whose batch they are in.
  std::int64_t lookups = 0;
  /// Distinct rows of each batch.
  std::int64_t unique_lookups = 0;
  /// Distinct rows that a cache lacked.
  std::int64_t misses = 0;
  std::int64_t evictions = 0;
  /// Misses that found every line of their set pinned, and were served from host memory.
  std::int64_t overflows = 0;
  Bytes bytes_from_host = 0;
  Bytes bytes_to_host = 0;
  /// Of a pruned table: lookups of ids without a row of their own, and rows that changed hands,
  /// which count with the next batch.
  std::int64_t shared_lookups = 0;
  std::int64_t reassigned_rows = 0;
  /// Weights that an update left as they were, since they or their state would not have been
  /// finite.
  std::int64_t rejected_values = 0;
  /// Of a hashed table: keys that got a row, keys that lost theirs, and the distinct keys of each
  /// batch that had none.
  std::int64_t admitted_keys = 0;
  std::int64_t evicted_keys = 0;
  std::int64_t rowless_keys = 0;

  TableCounters& operator+=(const TableCounters& other) { return add(other, 1); }
  TableCounters& operator-=(const TableCounters& other) { return add(other, -1); }
  bool operator==(const TableCounters&) const = default;

 private:
  TableCounters& add(const TableCounters& other, std::int64_t times) {
    using Self = TableCounters;
    for (auto count : {&Self::lookups, &Self::unique_lookups, &Self::misses, &Self::evictions,
                       &Self::overflows, &Self::bytes_from_host, &Self::bytes_to_host,
                       &Self::shared_lookups, &Self::reassigned_rows, &Self::rejected_values,
                       &Self::admitted_keys, &Self::evicted_keys, &Self::rowless_keys}) {
      this->*count += times * other.*count;
    }
    return *this;
  }
};

enum class Stage {
  /// Copying in, checking, routing, de-duplicating, pruning and hashing.
  kRoute,
  /// Probing, evicting and filling caches.
  kFetch,
  kLookup,
  /// Messages, and the sums and copies around them.
  kExchange,
  kUpdate
};
constexpr auto names_of(Stage) {
  return name_list("route", "fetch", "lookup", "exchange", "update");
}

/// One rank's totals since it started.
struct Counters {
  /// The finished batches that `tables` and `skipped_ids` cover.
  std::int64_t batches = 0;
  /// By index into `spec.tables`.
  std::vector<TableCounters> tables;
  std::int64_t skipped_ids = 0;
  /// Steps under loss scaling that changed nothing, because a gradient overflowed on some rank.
  std::int64_t skipped_steps = 0;
  /// Batches that went through `prepend`, and the memory beyond the plan's that it holds now.
  std::int64_t prepended_batches = 0;
  Bytes side_bytes = 0;
  /// Batches with more distinct rows than were planned for, whose rows went through host memory.
  std::int64_t spilled_batches = 0;
  /// To other ranks, for batches; and the part of that which left the host.
  Bytes bytes_sent = 0, bytes_sent_across_hosts = 0;
  /// Waits for the current step's work, or for everything.
  std::int64_t host_waits = 0;
  /// Waits for an earlier step's work, because the host was too far ahead.
  std::int64_t back_pressure_waits = 0;
  /// By Stage; zero unless `time_stages` is set.
  std::array<double, 5> stage_seconds{};
};

}  // namespace rowstow
