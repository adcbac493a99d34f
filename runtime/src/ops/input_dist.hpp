#pragma once

// On the source: sort a batch's ids into send splits, keeping their order. The CPU works by bag,
// as here; cuda/input.cuh works by id.

#include "ops/batch.hpp"
#include "rowstow/runtime/internal/numbers.hpp"
#include "rowstow/runtime/scores.hpp"

namespace rowstow::ops {

/// By feature and sample: the length of the bag in each send split, or 0 if the offsets are
/// unsound.
struct CountIds {
  Grid grid;
  Inputs in;
  const ErrorFlags* errors;
  uint32_t* lengths;
  /// For a GPU, which works by id: a bound on the ids, and how many of `lengths` it must zero
  /// first.
  int64_t max_ids, zeroed;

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
    const bool drops = in.drops_padding(feature);
    const bool whole = table.blocks == 1 && !drops;
    for (int split = 0; split < table.blocks * parts; ++split) {
      length[send_splits[split].first_bag] = whole ? end - begin : 0;
    }
    for (uint32_t i = begin; !whole && i < end; ++i) {
      if (drops && in.ids[i] == table.padding) continue;
      const int block = in.block_of(table, Inputs::position_of(table, in.ids[i]));
      for (int part = 0; part < parts; ++part)
        ++length[send_splits[block * parts + part].first_bag];
    }
  }
};

/// By feature and sample: writes each id's position within its shard, or -1 if it has no row. A key
/// is written as it is.
struct RouteIds {
  Grid grid;
  Inputs in;
  ErrorFlags* errors;
  bool skip_bad_ids;
  /// Where a bag is not sent whole, these count down: a CPU's bags, or a GPU's chunks.
  uint32_t* lengths;
  const uint32_t* sent_offsets;
  int64_t* rows;
  float *weights, *scores;
  int64_t max_ids;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int f, int64_t sample, Lane) const {
    const FeatureView feature = in.features[f];
    if (sample >= feature.samples || errors->in_offsets != 0 || errors->refusing != 0) return;
    const TableView table = in.tables[feature.table];
    if (table.deduplicated) return;
    const uint32_t bag = feature.first_bag + static_cast<uint32_t>(sample);
    const uint32_t begin = in.offsets[bag];
    const uint32_t end = in.offsets[bag + 1];
    const uint32_t in_split = feature.split_bag + static_cast<uint32_t>(sample);
    const bool drops = in.drops_padding(feature);

    if (table.blocks == 1 && !drops) {
      for (int part = 0; part < table.column_parts; ++part) {
        const SendSplit split = in.send_splits[table.first_split + part];
        const uint32_t* sent = sent_offsets + split.first_bag;
        const uint32_t index = sent[in_split] - sent[0];
        const uint32_t first = Inputs::start_of(split, sent_offsets) + index;
        for (uint32_t i = begin; i < end; ++i) {
          int64_t sent_id = in.ids[i];
          if (!table.hashed) {
            const bool good = part == 0 ? check(table, i) : has_row(table, i);
            sent_id = good ? table.map.position_of(sent_id) : -1;
          }
          write(table, feature, i, first + (i - begin), sent_id);
          if (table.first_destination >= 0) in.destination_of(table, i) = {0, index + (i - begin)};
        }
      }
      return;
    }
    for (uint32_t i = begin; i < end; ++i) {
      if (drops && in.ids[i] == table.padding) {
        drop(table, i);
        continue;
      }
      const int64_t position = Inputs::position_of(table, in.ids[i]);
      const int block = in.block_of(table, position);
      const uint32_t first_bag =
          in.send_splits[table.first_split + block * table.column_parts].first_bag;
      const uint32_t after = sent_offsets[first_bag + in_split + 1] - sent_offsets[first_bag];
      send(table, feature, i, position, {block, after - lengths[first_bag + in_split]--});
    }
  }

  ROWSTOW_HOST_DEVICE void drop(const TableView& table, uint32_t i) const {
    if (table.first_destination >= 0) in.destination_of(table, i) = {-1, 0};
  }

  /// Checks an id, and writes it into the send splits of its block.
  ROWSTOW_HOST_DEVICE void send(const TableView& table, const FeatureView& feature, uint32_t i,
                                int64_t position, Destination to) const {
    const int64_t first_row = to.block > 0 ? in.block_starts[table.first_block + to.block] : 0;
    const int64_t row = table.hashed ? in.ids[i] : check(table, i) ? position - first_row : -1;
    const SendSplit* splits = in.send_splits + table.first_split + to.block * table.column_parts;
    for (int part = 0; part < table.column_parts; ++part) {
      write(table, feature, i, Inputs::start_of(splits[part], sent_offsets) + to.index, row);
    }
    if (table.first_destination >= 0) in.destination_of(table, i) = to;
  }

 private:
  ROWSTOW_HOST_DEVICE bool in_range(const TableView& table, uint32_t i) const {
    return static_cast<uint64_t>(in.ids[i]) < static_cast<uint64_t>(table.rows);
  }
  /// A pruned table keeps no row for padding.
  ROWSTOW_HOST_DEVICE bool has_row(const TableView& table, uint32_t i) const {
    return in_range(table, i) && !(table.pruned && table.padded && in.ids[i] == table.padding);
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
};

/// By send split: where it starts, and how many ids it holds.
struct MeasureSendSplits {
  Grid grid;
  Inputs in;
  const uint32_t* sent_offsets;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t split, Lane) const {
    const SendSplit view = in.send_splits[split];
    const uint32_t* sent = sent_offsets + view.first_bag;
    in.split_starts[split] = Inputs::start_of(view, sent_offsets);
    in.split_counts[split] = sent[view.bags] - sent[0];
    in.sequence_counts[split] = sent[view.sequence_bags] - sent[0];
  }
};

/// Calls `place(i, start)` for `count` sizes, packed in their order. Its lanes are a whole warp's.
template <class Lane, class Size, class Place>
ROWSTOW_HOST_DEVICE void pack(int count, Lane lane, Size size_of, Place place) {
  int64_t start = 0;
  for (int first = 0; first < count; first += lane.count) {
    const int i = first + lane.index;
    const int64_t size = i < count ? size_of(i) : 0;
    const int64_t end = start + lane.running_sum(size);
    if (i < count) place(i, end - size);
    start = lane.last(end);
  }
}

/// By direction: packs the payloads on the wire.
struct PlacePayloads {
  Grid grid;
  Inputs in;
  const Payload* payloads;
  int count;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t backward, Lane lane) const {
    pack(
        count, lane,
        [&](int i) {
          return payloads[i].bytes(in.sequence_counts[payloads[i].split], backward != 0);
        },
        [&](int i, int64_t start) { in.payload_starts[backward][payloads[i].split] = start; });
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

/// By send split: measures it. The first also turns the error flags into the batch's fault, and
/// clears them for the next batch.
struct Seal {
  Grid grid;
  Inputs in;
  const uint32_t* sent_offsets;
  ErrorFlags* errors;
  Lookups lookups;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t split, Lane lane) const {
    MeasureSendSplits{grid, in, sent_offsets}(0, split, lane);
    if (split > 0) return;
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
