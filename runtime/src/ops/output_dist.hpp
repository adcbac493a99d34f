#pragma once

// On the source: reduce and concatenate what the shards sent, and the reverse for gradients.

#include "ops/input_dist.hpp"
#include "ops/lookup.hpp"

namespace rowstow::ops {

/// What each id of a bag counts for: 1, or in a mean its share of those that are not padding.
ROWSTOW_HOST_DEVICE float share_in(const Inputs& in, const FeatureView& feature, int64_t sample) {
  if (!feature.mean || in.fault->kind != FaultKind::kNone) return 1;
  const TableView& table = in.tables[feature.table];
  const uint32_t* bounds = in.offsets + feature.first_bag + sample;
  uint32_t length = bounds[1] - bounds[0];
  for (uint32_t i = bounds[0]; table.padded && i < bounds[1]; ++i) {
    length -= in.destination_of(table, i).block < 0;
  }
  return length > 0 ? 1.0F / static_cast<float>(length) : 1.0F;
}

/// By feature: its rows in the caller's one matrix.
struct PlaceInMatrix {
  Grid grid;
  Inputs in;
  std::byte* matrix;
  Rows* features;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t f, Lane) const {
    const FeatureView feature = in.features[f];
    const int size = size_of(in.tables[feature.table].output_type);
    Rows rows{matrix + feature.output.offset * size,
              static_cast<uint32_t>(feature.output.stride * size), feature.samples};
    if (feature.sequence) {
      const bool sound = in.fault->kind == FaultKind::kNone;
      rows.count = sound ? in.ids_of(feature) : 0;
      for (int64_t e = f - 1; sound && e >= 0 && in.features[e].table == feature.table; --e) {
        if (in.features[e].sequence) rows.data = rows[in.ids_of(in.features[e])];
      }
    }
    features[f] = rows;
  }
};

/// By listed feature: its rows as the caller gave them.
struct PlaceFeatures {
  /// The list is a kernel's parameter, which may be 4 KiB.
  static constexpr int kFeatures = 128;
  Grid grid;
  Rows listed[kFeatures];
  Rows* features;
  /// Null, or by feature: whether it has rows, for the owners of its shards.
  uint8_t* present;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t i, Lane) const {
    features[i] = listed[i];
    if (present != nullptr) present[i] = listed[i].count > 0;
  }
};

/// By segment: its rows in this pass.
struct PlaceSegments {
  Grid grid;
  Inputs in;
  const ShardView* shards;
  const SegmentView* segments;
  Matrices matrices;
  bool backward;
  /// Null, or by source and feature: whether it has a gradient.
  const uint8_t* present;
  int present_stride;
  Rows absent;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t s, Lane) const {
    const SegmentView& segment = segments[s];
    const ShardView& shard = shards[segment.shard];
    const int size = size_of(backward ? shard.gradient_type : shard.output_type);
    Rows& rows = matrices.segments[s];
    if (shard.direct) {
      rows = matrices.features[segment.feature];
    } else if (present != nullptr && segment.feature >= 0 &&
               present[int64_t{segment.source} * present_stride + segment.feature] == 0) {
      rows = absent;
    } else if (segment.sequence) {
      rows = {in.payload(segment.split, backward), static_cast<uint32_t>(shard.columns * size),
              in.sequence_counts[segment.split]};
    } else {
      rows = {matrices.wire + segment.target.offset * size,
              static_cast<uint32_t>(segment.target.stride * size), segment.samples};
    }
  }
};

/// By merge and sample of the slice.
struct MergeBags {
  Grid grid;
  Inputs in;
  const MergeView* merges;
  const Place* inputs;
  Matrices matrices;
  Slice slice;
  bool backward;

  ROWSTOW_HOST_DEVICE int columns_of(int group) const { return merges[group].columns; }

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int group, int64_t item, Lane lane) const {
    const MergeView merge = merges[group];
    const int64_t sample = slice.begin(merge.samples) + item;
    if (sample >= slice.end(merge.samples)) return;
    const DataType wire_type = backward ? merge.backward_type : merge.forward_type;
    DataType type = wire_type;
    void* merged = matrices.wire;
    int64_t target = merge.target.offset + sample * merge.target.stride;
    float share = 1;
    if (merge.to_caller) {
      const Rows rows = matrices.features[merge.feature];
      // An absent gradient is sent as zeros; the bags that a short batch lacks have no ids.
      if (sample >= rows.count && (!backward || rows.count > 0)) return;
      type = merge.output_type;
      merged = rows[sample];
      target = merge.target.offset;
      share = share_in(in, in.features[merge.feature], sample);
    }

    for (int column = 4 * lane.index; column < merge.columns; column += 4 * lane.count) {
      const int left = merge.columns - column;
      Vec4 value = backward ? load_vec4(merged, type, target + column, left) * share : Vec4{};
      for (int i = merge.first_input; i < merge.first_input + merge.inputs; ++i) {
        const int64_t at = inputs[i].offset + sample * inputs[i].stride + column;
        if (backward) {
          store_vec4(matrices.wire, wire_type, at, left, value);
        } else {
          value = value + load_vec4(matrices.wire, wire_type, at, left);
        }
      }
      if (!backward) store_vec4(merged, type, target + column, left, value * share);
    }
  }
};

/// By listed sequence feature and id: puts the rows back into the order of the ids.
struct MergeSequences {
  Grid grid;
  Inputs in;
  const int* listed;
  Matrices matrices;
  bool backward;

  ROWSTOW_HOST_DEVICE int columns_of(int group) const {
    return in.send_splits[in.tables[in.features[listed[group]].table].first_split].columns;
  }

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int group, int64_t item, Lane lane) const {
    const FeatureView& feature = in.features[listed[group]];
    const TableView& table = in.tables[feature.table];
    const Rows rows = matrices.features[listed[group]];
    if (in.fault->kind != FaultKind::kNone || item >= in.ids_of(feature)) return;
    if (!backward && rows.count == 0) return;
    const Destination sent =
        in.destination_of(table, in.offsets[feature.first_bag] + static_cast<uint32_t>(item));
    for (int part = 0; part < table.column_parts; ++part) {
      const int p = table.first_split + sent.block * table.column_parts + part;
      const SendSplit split = in.send_splits[p];
      std::byte* payload = in.payload(p, backward);
      const int64_t first = int64_t{sent.index} * split.columns;
      for (int column = 4 * lane.index; column < split.columns; column += 4 * lane.count) {
        const int left = split.columns - column;
        if (backward) {
          store_vec4(payload, table.backward_type, first + column, left,
                     load_vec4(rows[item], table.output_type, split.first_column + column, left));
        } else {
          store_vec4(rows[item], table.output_type, split.first_column + column, left,
                     load_vec4(payload, table.forward_type, first + column, left));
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
  ROWSTOW_HOST_DEVICE void operator()(int f, int64_t sample, Lane lane) const {
    const FeatureView feature = in.features[f];
    const TableView& table = in.tables[feature.table];
    if (sample >= feature.samples || !table.weighted || in.fault->kind != FaultKind::kNone) return;
    const int64_t bag = feature.first_bag + sample;
    // A gradient that went over the wire was already divided.
    const float share = table.direct ? share_in(in, feature, sample) : 1.0F;
    for (uint32_t i = in.offsets[bag] + lane.index; i < in.offsets[bag + 1]; i += lane.count) {
      const Destination sent = in.destination_of(table, i);
      if (sent.block < 0) continue;
      const uint32_t* starts =
          in.split_starts + table.first_split + sent.block * table.column_parts;
      float sum = 0;
      for (int part = 0; part < table.column_parts; ++part) {
        sum += returned[starts[part] + sent.index];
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
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t i, Lane) const {
    float value = 0;
    for (int rank = 0; rank < ranks; ++rank) value += slices[rank * grid.items + i];
    sum[i] = value;
  }
};

}  // namespace rowstow::ops
