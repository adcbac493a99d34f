#pragma once

// On the source: check a batch, and sort its ids into send splits, keeping their order within a
// bag.

#include "ops/views.hpp"
#include "rowstow/runtime/internal/numbers.hpp"
#include "rowstow/runtime/scores.hpp"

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

  /// A bad id is given a block too, so that every id keeps its place in a sequence.
  ROWSTOW_HOST_DEVICE int64_t position_of(const TableView& table, int64_t id) const {
    const auto rows = static_cast<uint64_t>(table.rows);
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
  ROWSTOW_HOST_DEVICE std::byte* payload(int split, bool backward) const {
    return payloads + payload_starts[backward][split];
  }
  /// The id that is left out of the feature's bags, or -1.
  ROWSTOW_HOST_DEVICE int64_t dropped_id(const FeatureView& feature) const {
    return feature.sequence ? -1 : tables[feature.table].padding;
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

/// By feature and sample: the length of the bag in each send split, or 0 if the offsets are
/// unsound.
struct CountIds {
  Grid grid;
  Inputs in;
  const ErrorFlags* errors;
  uint32_t* lengths;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int f, int64_t sample, Lane) const {
    const FeatureView feature = in.features[f];
    const TableView& table = in.tables[feature.table];
    if (sample >= feature.samples || table.deduplicated) return;
    const SendSplit* send_splits = in.send_splits + table.first_split;
    const uint32_t bag = feature.first_bag + static_cast<uint32_t>(sample);
    uint32_t* length = lengths + feature.split_bag + sample;
    const bool sound = errors->in_offsets == 0 && errors->refusing == 0;
    const uint32_t begin = in.offsets[bag];
    const uint32_t end = sound ? in.offsets[bag + 1] : begin;

    const int parts = table.column_parts;
    const int64_t dropped = in.dropped_id(feature);
    const bool whole = table.blocks == 1 && dropped < 0;
    for (int split = 0; split < table.blocks * parts; ++split) {
      length[send_splits[split].first_bag] = whole ? end - begin : 0;
    }
    for (uint32_t i = begin; !whole && i < end; ++i) {
      if (dropped >= 0 && in.ids[i] == dropped) continue;
      const int block = in.block_of(table, in.position_of(table, in.ids[i]));
      for (int part = 0; part < parts; ++part)
        ++length[send_splits[block * parts + part].first_bag];
    }
  }
};

/// By feature and sample: writes each id's position within its shard, or -1 if it has no row.
struct RouteIds {
  Grid grid;
  Inputs in;
  ErrorFlags* errors;
  bool skip_bad_ids;
  /// Counted down to 0 where a bag is not sent whole.
  uint32_t* lengths;
  const uint32_t* sent_offsets;
  int64_t* rows;
  float *weights, *scores;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int f, int64_t sample, Lane lane) const {
    const FeatureView feature = in.features[f];
    if (sample >= feature.samples || errors->in_offsets != 0 || errors->refusing != 0) return;
    const TableView table = in.tables[feature.table];
    if (table.deduplicated) return;
    const uint32_t bag = feature.first_bag + static_cast<uint32_t>(sample);
    const uint32_t begin = in.offsets[bag];
    const uint32_t end = in.offsets[bag + 1];
    const uint32_t in_split = feature.split_bag + static_cast<uint32_t>(sample);
    const int64_t dropped = in.dropped_id(feature);

    if (table.blocks == 1 && dropped < 0) {
      for (int part = 0; part < table.column_parts; ++part) {
        const uint32_t* sent = sent_offsets + in.send_splits[table.first_split + part].first_bag;
        const uint32_t first = sent[in_split];
        for (uint32_t i = begin + lane.index; i < end; i += lane.count) {
          const bool good = part == 0 ? check(table, i) : has_row(table, i);
          write(table, feature, i, first + (i - begin),
                good ? table.map.position_of(in.ids[i]) : -1);
          if (table.first_destination >= 0)
            in.destination_of(table, i) = {0, first - sent[0] + (i - begin)};
        }
      }
      return;
    }
    for (uint32_t i = begin; lane.index == 0 && i < end; ++i) {
      if (dropped < 0 || in.ids[i] != dropped) {
        route_to_block(table, feature, in_split, i);
      } else if (table.first_destination >= 0) {
        in.destination_of(table, i) = {-1, 0};
      }
    }
  }

 private:
  ROWSTOW_HOST_DEVICE bool in_range(const TableView& table, uint32_t i) const {
    return static_cast<uint64_t>(in.ids[i]) < static_cast<uint64_t>(table.rows);
  }
  /// A pruned table keeps no row for padding.
  ROWSTOW_HOST_DEVICE bool has_row(const TableView& table, uint32_t i) const {
    return in_range(table, i) && !(table.pruned && in.ids[i] == table.padding);
  }

  ROWSTOW_HOST_DEVICE bool check(const TableView& table, uint32_t i) const {
    if (table.scored && in.scores != nullptr &&
        !(in.scores[i] >= 0 && in.scores[i] <= kLargestScore)) {
      report(&errors->in_ids, FaultKind::kBadScore, i);
    }
    if (in_range(table, i)) return has_row(table, i);
    if (skip_bad_ids) {
      atomic_add(&errors->skipped_ids, 1U);
    } else {
      report(&errors->in_ids, FaultKind::kBadId, i);
    }
    return false;
  }

  ROWSTOW_HOST_DEVICE void write(const TableView& table, const FeatureView& feature, uint32_t i,
                                 uint32_t to, int64_t row) const {
    rows[to] = row;
    if (weights != nullptr) weights[to] = table.weighted ? in.weights[i] : 1.0F;
    if (scores != nullptr) scores[to] = in.scores != nullptr ? in.scores[i] : feature.score;
  }

  ROWSTOW_HOST_DEVICE void route_to_block(const TableView& table, const FeatureView& feature,
                                          uint32_t bag, uint32_t i) const {
    const int64_t position = in.position_of(table, in.ids[i]);
    const int block = in.block_of(table, position);
    const int64_t row =
        check(table, i) ? position - in.block_starts[table.first_block + block] : -1;
    const SendSplit* send_splits = in.send_splits + table.first_split + block * table.column_parts;
    const uint32_t first_bag = send_splits[0].first_bag;
    const uint32_t index =
        sent_offsets[first_bag + bag + 1] - sent_offsets[first_bag] - lengths[first_bag + bag]--;
    for (int part = 0; part < table.column_parts; ++part) {
      write(table, feature, i, sent_offsets[send_splits[part].first_bag] + index, row);
    }
    if (table.first_destination >= 0) in.destination_of(table, i) = {block, index};
  }
};

/// By table: where its send splits start, and how many ids they hold.
struct MeasureSendSplits {
  Grid grid;
  Inputs in;
  const uint32_t* sent_offsets;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t t, Lane) const {
    const TableView& table = in.tables[t];
    for (int i = 0; i < table.blocks * table.column_parts; ++i) {
      const int split = table.first_split + i;
      const SendSplit view = in.send_splits[split];
      const uint32_t* sent = sent_offsets + view.first_bag;
      in.split_starts[split] = sent[0];
      in.split_counts[split] = sent[view.bags] - sent[0];
      in.sequence_counts[split] = sent[view.sequence_bags] - sent[0];
    }
  }
};

/// By direction: packs the payloads on the wire, in their order.
struct PlacePayloads {
  Grid grid;
  Inputs in;
  const Payload* payloads;
  int count;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t backward, Lane) const {
    int64_t start = 0;
    for (int i = 0; i < count; ++i) {
      in.payload_starts[backward][payloads[i].split] = start;
      start += payloads[i].bytes(in.sequence_counts[payloads[i].split], backward != 0);
    }
  }
};

/// By shard: how many ids each source will send, and whether they fit.
struct MeasureRecvSplits {
  Grid grid;
  Lookups lookups;
  const RecvSplit* recv_splits;
  uint32_t *recv_counts, *sequence_counts;
  ErrorFlags* errors;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t s, Lane) const {
    const ShardView& shard = lookups.shards[s];
    uint64_t ids = 0;
    for (int i = shard.first_recv_split; i < shard.first_recv_split + shard.sources; ++i) {
      const uint32_t* offsets = lookups.offsets + recv_splits[i].first_bag;
      recv_counts[i] = offsets[recv_splits[i].bags] - offsets[0];
      sequence_counts[i] = offsets[recv_splits[i].sequence_bags] - offsets[0];
      ids += recv_counts[i];
    }
    lookups.counters[s].lookups = static_cast<uint32_t>(min<uint64_t>(ids, UINT32_MAX));
    if (ids > shard.id_capacity) report(&errors->in_ids, FaultKind::kShardFull, s);
  }
};

/// Once: turns the error flags into the batch's fault, and clears them for the next batch.
struct ReduceErrors {
  Grid grid;
  Inputs in;
  ErrorFlags* errors;
  Lookups lookups;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t, Lane) const {
    const uint64_t first = errors->in_offsets != 0 ? errors->in_offsets : errors->in_ids;
    Fault fault{FaultKind::kNone, 0, 0, 0, errors->skipped_ids};
    if (errors->refusing != 0) {
      fault.kind = FaultKind::kEarlier;
    } else if (in.known_fault != FaultKind::kNone) {
      fault.kind = in.known_fault;
    } else if (first != 0) {
      fault.kind = static_cast<FaultKind>(~first >> kKindShift);
      fault.position = static_cast<int64_t>(~first & ((uint64_t{1} << kKindShift) - 1));
      explain(fault);
    }
    *in.fault = fault;
    *errors = {0, 0, 0, fault.kind != FaultKind::kNone};
  }

 private:
  ROWSTOW_HOST_DEVICE void explain(Fault& fault) const {
    const int64_t at = fault.position;
    if (fault.kind == FaultKind::kShardFull) {
      fault.subject = lookups.shards[at].table;
      fault.position = lookups.shards[at].first_row;
      fault.value = lookups.counters[at].lookups;
    } else if (fault.kind == FaultKind::kFeatureBounds) {
      fault.subject = static_cast<int32_t>(at);
    } else if (fault.kind == FaultKind::kTooManyIds) {
      fault.subject = static_cast<int32_t>(at);
      const int end = in.tables[in.features[at].table].end_feature;
      fault.value = in.given_offsets[in.given_bags[end]] - in.given_offsets[in.given_bags[at]];
    } else if (fault.kind == FaultKind::kBadId || fault.kind == FaultKind::kBadScore) {
      fault.subject = static_cast<int32_t>(partition_point(in.feature_count - 1, [&](uint32_t f) {
        return in.offsets[in.features[f + 1].first_bag] <= at;
      }));
      fault.value =
          fault.kind == FaultKind::kBadId ? in.ids[at] : same_bits<uint32_t>(in.scores[at]);
      if (in.by_feature) fault.position -= in.offsets[in.features[fault.subject].first_bag];
    } else {
      fault.subject = static_cast<int32_t>(partition_point(
          in.feature_count - 1, [&](uint32_t f) { return in.given_bags[f + 1] < at; }));
      fault.value = in.given_offsets[at];
      if (!in.by_feature) return;
      fault.position -= in.given_bags[fault.subject];
      fault.value = static_cast<int64_t>(static_cast<uint64_t>(fault.value) -
                                         in.given_offsets[in.given_bags[fault.subject]]);
    }
  }
};

}  // namespace rowstow::ops
