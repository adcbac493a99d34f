#pragma once

// On the source: check a batch, and sort its ids into pieces, keeping their order within a bag.

#include "ops/numbers.hpp"
#include "ops/views.hpp"
#include "rowstow/runtime/scores.hpp"

namespace rowstow::ops {

/// The caller's integers.
struct Integers {
  const void* data;
  bool wide;

  ROWSTOW_SHARED int64_t operator[](int64_t index) const {
    return wide ? static_cast<const int64_t*>(data)[index]
                : static_cast<const int32_t*>(data)[index];
  }
};

/// What the checks have found so far. All zero for a sound batch.
struct Findings {
  /// Complements of (kind, position), so that the maximum is the first fault.
  uint64_t in_offsets, in_ids;
  uint32_t skipped_ids;
  /// Stays set from a refused batch until the trainer recovers.
  uint32_t refusing;
};

inline constexpr int kKindShift = 56;

ROWSTOW_SHARED void report(uint64_t* finding, FaultKind kind, int64_t position) {
  atomic_max(finding, ~(static_cast<uint64_t>(kind) << kKindShift | position));
}

/// A batch on its source.
struct Inputs {
  const TableView* tables;
  const FeatureView* features;
  const PieceView* pieces;
  const int64_t* block_starts;
  int feature_count;

  Integers ids, given_offsets;
  /// The scores are null if the batch has none.
  const float *weights, *scores;
  int64_t id_count;
  /// Each feature's first bag as given, and the number of bags.
  const uint32_t* given_bags;
  /// By bag of the padded batch, with one more at the end.
  uint32_t* offsets;
  Trail* trail;
  // By piece: its first id as sent, its ids, and the ids of its table's earlier row blocks.
  uint32_t *piece_starts, *piece_counts, *piece_rows;
  Fault* fault;

  /// A bad id is given a block too, so that every id keeps its place in a sequence.
  ROWSTOW_SHARED int64_t position_of(const TableView& table, int64_t id) const {
    const auto rows = static_cast<uint64_t>(table.rows);
    const auto bits = static_cast<uint64_t>(id);
    return table.map.position_of(static_cast<int64_t>(bits < rows ? bits : bits % rows));
  }
  ROWSTOW_SHARED int block_of(const TableView& table, int64_t position) const {
    const int64_t* later = block_starts + table.first_block + 1;
    return static_cast<int>(
        first_not(table.blocks - 1, [&](uint32_t block) { return later[block] <= position; }));
  }
  ROWSTOW_SHARED Trail& trail_of(const TableView& table, uint32_t id) const {
    return trail[table.first_trail + (id - offsets[table.first_bag])];
  }
};

/// By feature and sample: pads short features with empty bags, and checks the offsets.
struct CheckOffsets {
  Grid grid;
  Inputs in;
  Findings* findings;

  template <class Lane>
  ROWSTOW_SHARED void operator()(int f, int64_t sample, Lane) const {
    const FeatureView feature = in.features[f];
    if (sample >= feature.samples) return;
    const int64_t end = in.given_bags[f + 1];
    const int64_t bag = smaller<int64_t>(in.given_bags[f] + sample, end);
    const int64_t offset = in.given_offsets[bag];
    in.offsets[feature.first_bag + sample] = static_cast<uint32_t>(offset);
    if (bag < end && in.given_offsets[bag + 1] < offset) {
      report(&findings->in_offsets, FaultKind::kOffsetsDecrease, bag + 1);
    }
    if (sample > 0) return;

    const TableView& table = in.tables[feature.table];
    const auto last = static_cast<uint64_t>(in.given_offsets[in.given_bags[table.end_feature]]);
    if (feature.first_bag == table.first_bag && last - offset > table.id_capacity) {
      report(&findings->in_offsets, FaultKind::kTooManyIds, f);
    }
    if (f == 0 && offset != 0) report(&findings->in_offsets, FaultKind::kFirstOffset, 0);
    if (f + 1 < in.feature_count) return;
    in.offsets[feature.first_bag + feature.samples] = static_cast<uint32_t>(last);
    if (in.given_offsets[end] != in.id_count) {
      report(&findings->in_offsets, FaultKind::kLastOffset, end);
    }
  }
};

/// By feature and sample: the length of the bag in each piece, or 0 if the offsets are unsound.
struct CountIds {
  Grid grid;
  Inputs in;
  const Findings* findings;
  uint32_t* lengths;

  template <class Lane>
  ROWSTOW_SHARED void operator()(int f, int64_t sample, Lane) const {
    const FeatureView feature = in.features[f];
    if (sample >= feature.samples) return;
    const TableView& table = in.tables[feature.table];
    const PieceView* pieces = in.pieces + table.first_piece;
    const uint32_t bag = feature.first_bag + static_cast<uint32_t>(sample);
    uint32_t* length = lengths + (bag - table.first_bag);
    const bool sound = findings->in_offsets == 0 && findings->refusing == 0;
    const uint32_t begin = in.offsets[bag];
    const uint32_t end = sound ? in.offsets[bag + 1] : begin;

    const int parts = table.column_parts;
    for (int piece = 0; piece < table.blocks * parts; ++piece) {
      length[pieces[piece].first_bag] = table.blocks == 1 ? end - begin : 0;
    }
    if (table.blocks == 1) return;
    for (uint32_t i = begin; i < end; ++i) {
      const int block = in.block_of(table, in.position_of(table, in.ids[i]));
      for (int part = 0; part < parts; ++part) ++length[pieces[block * parts + part].first_bag];
    }
  }
};

/// By feature and sample: writes each id's position within its shard, or -1 for a bad id.
struct RouteIds {
  Grid grid;
  Inputs in;
  Findings* findings;
  bool skip_bad_ids;
  /// Counted down to 0 where a table has several row blocks.
  uint32_t* lengths;
  const uint32_t* sent_offsets;
  int64_t* rows;
  float *weights, *scores;

  template <class Lane>
  ROWSTOW_SHARED void operator()(int f, int64_t sample, Lane lane) const {
    const FeatureView feature = in.features[f];
    if (sample >= feature.samples || findings->in_offsets != 0 || findings->refusing != 0) return;
    const TableView table = in.tables[feature.table];
    const uint32_t bag = feature.first_bag + static_cast<uint32_t>(sample);
    const uint32_t begin = in.offsets[bag];
    const uint32_t end = in.offsets[bag + 1];

    if (table.blocks == 1) {
      for (int part = 0; part < table.column_parts; ++part) {
        const uint32_t first_bag = in.pieces[table.first_piece + part].first_bag;
        const uint32_t first = sent_offsets[first_bag + (bag - table.first_bag)];
        for (uint32_t i = begin + lane.index; i < end; i += lane.count) {
          const bool good = part == 0 ? check(table, i) : in_range(table, i);
          write(table, feature, i, first + (i - begin),
                good ? table.map.position_of(in.ids[i]) : -1);
          if (table.first_trail >= 0) in.trail_of(table, i) = {0, i - in.offsets[table.first_bag]};
        }
      }
    } else if (lane.index == 0) {
      for (uint32_t i = begin; i < end; ++i)
        route_to_block(table, feature, bag - table.first_bag, i);
    }
  }

 private:
  ROWSTOW_SHARED bool in_range(const TableView& table, uint32_t i) const {
    return static_cast<uint64_t>(in.ids[i]) < static_cast<uint64_t>(table.rows);
  }

  ROWSTOW_SHARED bool check(const TableView& table, uint32_t i) const {
    if (table.scored && in.scores != nullptr &&
        !(in.scores[i] >= 0 && in.scores[i] <= kLargestScore)) {
      report(&findings->in_ids, FaultKind::kBadScore, i);
    }
    if (in_range(table, i)) return true;
    if (skip_bad_ids) {
      atomic_add(&findings->skipped_ids, 1U);
    } else {
      report(&findings->in_ids, FaultKind::kBadId, i);
    }
    return false;
  }

  ROWSTOW_SHARED void write(const TableView& table, const FeatureView& feature, uint32_t i,
                            uint32_t to, int64_t row) const {
    rows[to] = row;
    if (weights != nullptr) weights[to] = table.weighted ? in.weights[i] : 1.0F;
    if (scores != nullptr) scores[to] = in.scores != nullptr ? in.scores[i] : feature.score;
  }

  ROWSTOW_SHARED void route_to_block(const TableView& table, const FeatureView& feature,
                                     uint32_t bag, uint32_t i) const {
    const int64_t position = in.position_of(table, in.ids[i]);
    const int block = in.block_of(table, position);
    const int64_t row =
        check(table, i) ? position - in.block_starts[table.first_block + block] : -1;
    const PieceView* pieces = in.pieces + table.first_piece + block * table.column_parts;
    const uint32_t first_bag = pieces[0].first_bag;
    const uint32_t index =
        sent_offsets[first_bag + bag + 1] - sent_offsets[first_bag] - lengths[first_bag + bag]--;
    for (int part = 0; part < table.column_parts; ++part) {
      write(table, feature, i, sent_offsets[pieces[part].first_bag] + index, row);
    }
    if (table.first_trail >= 0) in.trail_of(table, i) = {block, index};
  }
};

/// By table: where its pieces start, and how many ids they hold.
struct MeasurePieces {
  Grid grid;
  Inputs in;
  const uint32_t* sent_offsets;

  template <class Lane>
  ROWSTOW_SHARED void operator()(int, int64_t t, Lane) const {
    const TableView& table = in.tables[t];
    uint32_t earlier = 0;
    for (int i = 0; i < table.blocks * table.column_parts; ++i) {
      const int piece = table.first_piece + i;
      const PieceView view = in.pieces[piece];
      in.piece_starts[piece] = sent_offsets[view.first_bag];
      in.piece_counts[piece] = sent_offsets[view.first_bag + view.bags] - in.piece_starts[piece];
      in.piece_rows[piece] = earlier;
      if ((i + 1) % table.column_parts == 0) earlier += in.piece_counts[piece];
    }
  }
};

/// By shard: how many ids each source will send, and whether they fit.
struct MeasureArrivals {
  Grid grid;
  Lookups lookups;
  const ArrivalView* arrivals;
  uint32_t *arrival_counts, *arrival_rows;
  Findings* findings;

  template <class Lane>
  ROWSTOW_SHARED void operator()(int, int64_t s, Lane) const {
    const ShardView& shard = lookups.shards[s];
    uint64_t ids = 0;
    for (int i = shard.first_arrival; i < shard.first_arrival + shard.sources; ++i) {
      const uint32_t* offsets = lookups.offsets + arrivals[i].first_bag;
      arrival_counts[i] = offsets[arrivals[i].bags] - offsets[0];
      arrival_rows[i] = static_cast<uint32_t>(ids);
      ids += arrival_counts[i];
    }
    lookups.tallies[s].lookups = static_cast<uint32_t>(smaller<uint64_t>(ids, UINT32_MAX));
    if (ids > shard.id_capacity) report(&findings->in_ids, FaultKind::kShardFull, s);
  }
};

/// Once: turns the findings into the batch's fault, and clears them for the next batch.
struct Judge {
  Grid grid;
  Inputs in;
  Findings* findings;
  Lookups lookups;

  template <class Lane>
  ROWSTOW_SHARED void operator()(int, int64_t, Lane) const {
    const uint64_t first = findings->in_offsets != 0 ? findings->in_offsets : findings->in_ids;
    Fault fault{FaultKind::kNone, 0, 0, 0, findings->skipped_ids};
    if (findings->refusing != 0) {
      fault.kind = FaultKind::kEarlier;
    } else if (first != 0) {
      fault.kind = static_cast<FaultKind>(~first >> kKindShift);
      fault.position = static_cast<int64_t>(~first & ((uint64_t{1} << kKindShift) - 1));
      explain(fault);
    }
    *in.fault = fault;
    *findings = {0, 0, 0, fault.kind != FaultKind::kNone};
  }

 private:
  ROWSTOW_SHARED void explain(Fault& fault) const {
    const int64_t at = fault.position;
    if (fault.kind == FaultKind::kShardFull) {
      fault.subject = lookups.shards[at].table;
      fault.position = lookups.shards[at].first_row;
      fault.value = lookups.tallies[at].lookups;
    } else if (fault.kind == FaultKind::kTooManyIds) {
      fault.subject = static_cast<int32_t>(at);
      const int end = in.tables[in.features[at].table].end_feature;
      fault.value = in.given_offsets[in.given_bags[end]] - in.given_offsets[in.given_bags[at]];
    } else if (fault.kind == FaultKind::kBadId || fault.kind == FaultKind::kBadScore) {
      fault.subject = static_cast<int32_t>(first_not(in.feature_count - 1, [&](uint32_t f) {
        return in.offsets[in.features[f + 1].first_bag] <= at;
      }));
      fault.value =
          fault.kind == FaultKind::kBadId ? in.ids[at] : same_bits<uint32_t>(in.scores[at]);
    } else {
      fault.subject = static_cast<int32_t>(
          first_not(in.feature_count - 1, [&](uint32_t f) { return in.given_bags[f + 1] < at; }));
      fault.value = in.given_offsets[at];
    }
  }
};

}  // namespace rowstow::ops
