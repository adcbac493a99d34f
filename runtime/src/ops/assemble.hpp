#pragma once

// On the source: reduce and concatenate what the shards sent, and the reverse for gradients.

#include "ops/lookup.hpp"
#include "ops/route.hpp"

namespace rowstow::ops {

ROWSTOW_SHARED float mean_share(const uint32_t* offsets, int64_t bag) {
  const uint32_t length = offsets[bag + 1] - offsets[bag];
  return length > 0 ? 1.0F / static_cast<float>(length) : 1.0F;
}

/// By merge and sample of the slice.
struct MergeBags {
  Grid grid;
  const MergeView* merges;
  const Place* inputs;
  /// Of the batch, so that a mean divides by the bag's whole length.
  const uint32_t* offsets;
  Matrices matrices;
  Slice slice;
  bool backward;

  template <class Lane>
  ROWSTOW_SHARED void operator()(int group, int64_t item, Lane lane) const {
    const MergeView merge = merges[group];
    const int64_t sample = slice.begin(merge.samples) + item;
    if (sample >= slice.end(merge.samples)) return;
    const DataType wire_type = backward ? merge.backward_type : merge.forward_type;
    const DataType type = merge.to_caller ? merge.output_type : wire_type;
    void* merged = merge.to_caller ? matrices.caller : matrices.wire;
    const int64_t target = merge.target.offset + sample * merge.target.stride;
    const float share = merge.mean ? mean_share(offsets, merge.first_bag + sample) : 1.0F;

    for (int column = 4 * lane.index; column < merge.columns; column += 4 * lane.count) {
      const int left = merge.columns - column;
      Quad value = backward ? load_quad(merged, type, target + column, left) * share : Quad{};
      for (int i = merge.first_input; i < merge.first_input + merge.inputs; ++i) {
        const int64_t at = inputs[i].offset + sample * inputs[i].stride + column;
        if (backward) {
          store_quad(matrices.wire, wire_type, at, left, value);
        } else {
          value = value + load_quad(matrices.wire, wire_type, at, left);
        }
      }
      if (!backward) store_quad(merged, type, target + column, left, value * share);
    }
  }
};

/// By listed sequence table and id: puts the rows back into the order of the ids.
struct MergeSequences {
  Grid grid;
  Inputs in;
  const int* listed;
  Matrices matrices;
  bool backward;

  template <class Lane>
  ROWSTOW_SHARED void operator()(int group, int64_t item, Lane lane) const {
    if (in.fault->kind != FaultKind::kNone) return;
    const TableView& table = in.tables[listed[group]];
    if (item >= in.offsets[table.first_bag + table.bags] - in.offsets[table.first_bag]) return;
    const Trail trail = in.trail[table.first_trail + item];
    for (int part = 0; part < table.column_parts; ++part) {
      const int p = table.first_piece + trail.block * table.column_parts + part;
      const PieceView piece = in.pieces[p];
      const int64_t wire =
          piece.wire_offset + (int64_t{in.piece_rows[p]} + trail.index) * piece.columns;
      const int64_t caller = table.output.offset + item * table.output.stride + piece.first_column;
      for (int column = 4 * lane.index; column < piece.columns; column += 4 * lane.count) {
        const int left = piece.columns - column;
        if (backward) {
          store_quad(matrices.wire, table.backward_type, wire + column, left,
                     load_quad(matrices.caller, table.output_type, caller + column, left));
        } else {
          store_quad(matrices.caller, table.output_type, caller + column, left,
                     load_quad(matrices.wire, table.forward_type, wire + column, left));
        }
      }
    }
  }
};

/// By feature and sample: adds each weight's gradient over the column blocks.
struct MergeWeightGradients {
  Grid grid;
  Inputs in;
  /// By sent id.
  const float* returned;
  float* weight_gradients;

  template <class Lane>
  ROWSTOW_SHARED void operator()(int f, int64_t sample, Lane lane) const {
    const FeatureView feature = in.features[f];
    const TableView& table = in.tables[feature.table];
    if (sample >= feature.samples || !table.weighted || in.fault->kind != FaultKind::kNone) return;
    const int64_t bag = feature.first_bag + sample;
    // A gradient that went over the wire was already divided.
    const float share = table.mean && table.direct ? mean_share(in.offsets, bag) : 1.0F;
    for (uint32_t i = in.offsets[bag] + lane.index; i < in.offsets[bag + 1]; i += lane.count) {
      const Trail trail = in.trail_of(table, i);
      const uint32_t* starts =
          in.piece_starts + table.first_piece + trail.block * table.column_parts;
      float sum = 0;
      for (int part = 0; part < table.column_parts; ++part) {
        sum += returned[starts[part] + trail.index];
      }
      weight_gradients[i] = sum * share;
    }
  }
};

/// By element: the sum of every rank's slice, in rank order.
struct SumSlices {
  Grid grid;
  const float* slices;
  int ranks;
  float* sum;

  template <class Lane>
  ROWSTOW_SHARED void operator()(int, int64_t i, Lane) const {
    float value = 0;
    for (int rank = 0; rank < ranks; ++rank) value += slices[rank * grid.items + i];
    sum[i] = value;
  }
};

}  // namespace rowstow::ops
