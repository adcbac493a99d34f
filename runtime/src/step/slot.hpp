#pragma once

#include "id_map/remap_tables.hpp"

namespace rowstow::runtime {

/// The buffers and events of one batch in flight.
struct Slot {
  Slot(Context& context, const Shards& shards, const RemapTables& remaps);

  /// The batch as it was given: in pinned memory, and in device memory.
  struct Given {
    std::int64_t *ids, *offsets;
    float *weights, *scores;
    std::uint32_t* bags;
  };
  Given staged{}, given{};

  /// Its fields that differ between batches; the input dist fills in the rest.
  ops::Inputs inputs{};
  ops::Lookups lookups{};
  const ops::SegmentView* segments = nullptr;
  /// Empty unless the plan de-duplicates a table on the source.
  ops::Requests requests{};
  /// Host memory for payloads that have outgrown their planned room. It only grows.
  Buffer spill;
  std::uint32_t* late_runs = nullptr;
  /// By received id: its position or key if this rank has an IdMap, and its score if any table has.
  std::int64_t* positions = nullptr;
  float* scores = nullptr;
  /// Empty unless this rank has hashed shards.
  ops::KeyLog key_log{};
  /// By rank.
  ops::Fault* faults = nullptr;

  // Copies in pinned memory. The last three may be read after `finished`, the others after
  // `routed`.
  const ops::Fault* host_faults = nullptr;
  /// Of `inputs.split_counts` and `inputs.sequence_counts`. Only with several ranks.
  const std::uint32_t *host_counts = nullptr, *host_sequence_counts = nullptr;
  const ops::ShardCounters* host_shard_counters = nullptr;
  const ops::Skips* host_skips = nullptr;
  const ops::KeyCounts* host_key_counts = nullptr;

  OwnedEvent copied, routed, indexed, fetched, finished, added_up;

  /// The most ids that this rank's shards can have received.
  std::int64_t max_ids = 0;
  /// In device memory: how many they did receive.
  const std::uint32_t* received_ids = nullptr;
  /// The most ids in each tier of its requests.
  std::int64_t max_tier_ids[2]{};
  /// Of a batch that was given by feature: the rows of each one's output.
  std::vector<std::uint32_t> output_rows;
  bool training = false, looked_up = false, updated = false;
  /// Whether it only repeats ids that were looked up before, and whether its loss was scaled.
  bool repeated = false, scaled = false;
  /// Whether its keys count as sightings, and whether the IdMap has it mapped.
  bool admits = false, mapped = false;
  /// The step count when it became the oldest batch.
  std::int64_t step_before = 0;
};

}  // namespace rowstow::runtime
