#pragma once

// On the source: a batch as the caller gave it, and the checks of its offsets.

#include "ops/views.hpp"
#include "rowstow/runtime/internal/key_table.hpp"

namespace rowstow::ops {

/// The caller's integers.
struct Integers {
  const void* data;
  bool wide;

  ROWSTOW_HOST_DEVICE int64_t operator[](int64_t index) const {
    return wide ? static_cast<const int64_t*>(data)[index]
                : static_cast<const int32_t*>(data)[index];
  }
};

/// What the checks have found so far. All zero for a sound batch.
struct ErrorFlags {
  /// Complements of (kind, position), so that the maximum is the first fault.
  uint64_t in_offsets, in_ids;
  uint32_t skipped_ids;
  /// Stays set from a refused batch until the trainer recovers.
  uint32_t refusing;
};

inline constexpr int kKindShift = 56;

ROWSTOW_HOST_DEVICE void report(uint64_t* flag, FaultKind kind, int64_t position) {
  atomic_max(flag, ~(static_cast<uint64_t>(kind) << kKindShift | position));
}

/// Stands for the first offset of a feature whose own offsets do not span its ids.
inline constexpr int64_t kBadBounds = INT64_MIN;

/// By listed feature and chunk: joins the arrays of features into one batch.
struct Concatenate {
  /// The list is a kernel's parameter, which may be 4 KiB.
  static constexpr int kFeatures = 32, kChunk = 512;
  static constexpr int64_t kGrain = 32;
  struct Feature {
    /// Without offsets, each sample has one id.
    Integers ids, offsets;
    const float *weights, *scores;
    int64_t first_offset;
    uint32_t first_id, id_count, first_bag, samples;
    float score;
    bool last;
  };
  Grid grid;
  Feature listed[kFeatures];
  int64_t *ids, *offsets;
  /// Null if the batch has none.
  float *weights, *scores;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int group, int64_t chunk, Lane lane) const {
    const Feature from = listed[group];
    const int64_t first = chunk * kChunk + lane.index;
    const int64_t end = min<int64_t>((chunk + 1) * kChunk, from.id_count);
    if (const int64_t begin = chunk * kChunk; from.ids.wide && begin < end) {
      copy_bytes(ids + from.first_id + begin, static_cast<const int64_t*>(from.ids.data) + begin,
                 static_cast<int>(8 * (end - begin)), lane);
    }
    for (int64_t i = first; !from.ids.wide && i < end; i += lane.count) {
      ids[from.first_id + i] = from.ids[i];
    }
    for (int64_t i = first; weights != nullptr && i < end; i += lane.count) {
      weights[from.first_id + i] = from.weights != nullptr ? from.weights[i] : 1.0F;
    }
    for (int64_t i = first; scores != nullptr && i < end; i += lane.count) {
      scores[from.first_id + i] = from.scores != nullptr ? from.scores[i] : from.score;
    }

    // Unsigned, since a bad offset may be any number.
    const uint64_t shift = from.first_id - static_cast<uint64_t>(from.first_offset);
    const int64_t bags = min<int64_t>((chunk + 1) * kChunk, from.samples);
    for (int64_t i = first; i < bags; i += lane.count) {
      offsets[from.first_bag + i] = from.offsets.data == nullptr
                                        ? from.first_id + i
                                        : static_cast<int64_t>(from.offsets[i] + shift);
    }
    if (first != 0) return;
    if (from.last) offsets[from.first_bag + from.samples] = from.first_id + from.id_count;
    if (from.samples > 0 && from.offsets.data != nullptr &&
        (from.offsets[0] != from.first_offset ||
         from.offsets[from.samples] != from.first_offset + from.id_count)) {
      offsets[from.first_bag] = kBadBounds;
    }
  }
};

/// A batch on its source.
struct Inputs {
  const TableView* tables;
  const FeatureView* features;
  const SendSplit* send_splits;
  const int64_t* block_starts;
  int feature_count;

  Integers ids, given_offsets;
  /// The scores are null if the batch has none.
  const float *weights, *scores;
  int64_t id_count;
  /// Whether it was given feature by feature, so that faults count from their feature's start.
  bool by_feature;
  /// What the host has found wrong; the batch is then empty.
  FaultKind known_fault;
  /// Each feature's first bag as given, and the number of bags.
  const uint32_t* given_bags;
  /// By bag of the padded batch, with one more at the end.
  uint32_t* offsets;
  Destination* destinations;
  /// By send split: its first id as sent.
  uint32_t* split_starts;
  /// By send split, then by receive split, then by the splits that `RowRoutes` adds: its ids, and
  /// how many of them have a row in its payload.
  uint32_t *split_counts, *sequence_counts;
  /// Forward and backward, by the same splits: the offset of its payload in `payloads`.
  int64_t* payload_starts[2];
  /// Set once the host knows how much room they need.
  std::byte* payloads;
  Fault* fault;

  /// A bad id is given a block too, so that every id keeps its place in a sequence. A key's
  /// position is its home.
  ROWSTOW_HOST_DEVICE static int64_t position_of(const TableView& table, int64_t id) {
    const auto rows = static_cast<uint64_t>(table.rows);
    if (table.hashed)
      return static_cast<int64_t>(high_product(hash_key(id, table.map.salt()), rows));
    const auto bits = static_cast<uint64_t>(id);
    return table.map.position_of(static_cast<int64_t>(bits < rows ? bits : bits % rows));
  }
  ROWSTOW_HOST_DEVICE int block_of(const TableView& table, int64_t position) const {
    const int64_t* later = block_starts + table.first_block + 1;
    return static_cast<int>(partition_point(
        table.blocks - 1, [&](uint32_t block) { return later[block] <= position; }));
  }
  ROWSTOW_HOST_DEVICE Destination& destination_of(const TableView& table, uint32_t id) const {
    return destinations[table.first_destination + (id - offsets[table.first_bag])];
  }
  ROWSTOW_HOST_DEVICE uint32_t ids_of(const FeatureView& feature) const {
    return offsets[feature.first_bag + feature.samples] - offsets[feature.first_bag];
  }
  /// Of a send split's first id, in the buffer from which it is sent.
  ROWSTOW_HOST_DEVICE static uint32_t start_of(const SendSplit& split,
                                               const uint32_t* sent_offsets) {
    const uint32_t earlier = sent_offsets[split.owners_first_bag];
    return message_start(earlier, split.owner) + (sent_offsets[split.first_bag] - earlier);
  }
  ROWSTOW_HOST_DEVICE std::byte* payload(int split, bool backward) const {
    return payloads + payload_starts[backward][split];
  }
  /// Whether the table's padding is left out of the feature's bags.
  ROWSTOW_HOST_DEVICE bool drops_padding(const FeatureView& feature) const {
    return !feature.sequence && tables[feature.table].padded;
  }
};

/// By feature and sample: pads short features with empty bags, and checks the offsets.
struct CheckOffsets {
  Grid grid;
  Inputs in;
  ErrorFlags* errors;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int f, int64_t sample, Lane) const {
    const FeatureView feature = in.features[f];
    if (sample >= feature.samples) return;
    const int64_t end = in.given_bags[f + 1];
    const int64_t bag = min<int64_t>(in.given_bags[f] + sample, end);
    const int64_t offset = in.given_offsets[bag];
    in.offsets[feature.first_bag + sample] = static_cast<uint32_t>(offset);
    if (bag < end && in.given_offsets[bag + 1] < offset) {
      report(&errors->in_offsets, FaultKind::kOffsetsDecrease, bag + 1);
    }
    if (sample > 0) return;

    if (in.by_feature && bag < end && offset == kBadBounds) {
      report(&errors->in_offsets, FaultKind::kFeatureBounds, f);
    }
    const TableView& table = in.tables[feature.table];
    const auto last = static_cast<uint64_t>(in.given_offsets[in.given_bags[table.end_feature]]);
    if (feature.first_bag == table.first_bag && last - offset > table.id_capacity) {
      report(&errors->in_offsets, FaultKind::kTooManyIds, f);
    }
    if (f == 0 && offset != 0) report(&errors->in_offsets, FaultKind::kFirstOffset, 0);
    if (f + 1 < in.feature_count) return;
    in.offsets[feature.first_bag + feature.samples] = static_cast<uint32_t>(last);
    if (in.given_offsets[end] != in.id_count) {
      report(&errors->in_offsets, FaultKind::kLastOffset, end);
    }
  }
};

}  // namespace rowstow::ops
