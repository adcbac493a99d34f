#pragma once

// On the source and the relay, under the `rows` and `host_rows` exchanges: take the requested rows
// off the wire, and put their summed gradients on it. ops/requests.hpp introduces the terms.
// Between the two, the first tier is pooled and summed by the kernels that an owner uses.

#include "ops/requests.hpp"
#include "ops/update.hpp"

namespace rowstow::ops {

/// Some columns of one row, in a payload.
struct WireRow {
  std::byte* data;
  /// Of a scaled gradient. A payload's scales follow its rows.
  uint16_t* scale;
  int first_column, columns;
};

/// The parts in which the next hop carries the rows of a tier's shard. A relay takes them whole.
ROWSTOW_HOST_DEVICE int wire_parts(const Inputs& in, const Requests& requests, bool is_second,
                                   const ShardView& shard) {
  const RowsView& view = requests.views[shard.table];
  return !is_second && view.relayed >= 0 ? 1 : in.tables[view.table].column_parts;
}

/// One of them, of a run's row or of its gradient.
ROWSTOW_HOST_DEVICE WireRow wire_row(const Inputs& in, const Requests& requests, bool is_second,
                                     int64_t r, int part, bool backward) {
  const Tier& tier = requests.tier(is_second);
  const ShardView& shard = tier.lookups.shards[tier.lookups.runs[r].shard];
  const RowsView& view = requests.views[shard.table];
  const TableView& table = in.tables[view.table];
  const Destination to = tier.destinations[r];
  const bool to_relay = !is_second && view.relayed >= 0;
  const int size = size_of(backward ? view.format.gradient_type : view.format.row_type);
  const int split = to_relay ? view.first_link + to.block
                             : table.first_split + to.block * table.column_parts + part;
  const int columns = to_relay ? shard.columns : in.send_splits[split].columns;
  const Rows rows{in.payload(split, backward), static_cast<uint32_t>(columns * size),
                  in.sequence_counts[split]};
  return {rows[to.index], reinterpret_cast<uint16_t*>(rows[rows.count]) + to.index,
          to_relay ? 0 : in.send_splits[split].first_column, columns};
}

/// Where the first tier keeps a run's row, from the forward pass until the backward pass is over.
ROWSTOW_HOST_DEVICE std::byte* kept_row(const Inputs& in, const Requests& requests, int64_t r) {
  const Lookups& lookups = requests.first.lookups;
  const int shard = lookups.runs[r].shard;
  return in.payload(requests.views[shard].kept, false) +
         (r - lookups.counters[shard].first_run) * lookups.shards[shard].row_bytes;
}

/// By sorted position of the first tier: points the id at where its row will be kept.
struct PointAtKeptRows {
  Grid grid;
  Inputs in;
  Requests requests;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t position, Lane) const {
    const Lookups& lookups = requests.first.lookups;
    lookups.addresses[lookups.order[position]] = kept_row(in, requests, lookups.run_of[position]);
  }
};

/// By run: joins the parts of its row. The first tier keeps it; the second passes it on to each
/// source that listed it.
struct CollectRows {
  Grid grid;
  Inputs in;
  Requests requests;
  bool is_second;
  Matrices links;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t r, Lane lane) const {
    const Lookups& lookups = requests.tier(is_second).lookups;
    const Stretch uses = uses_of(lookups, r);
    const int size = size_of(lookups.shards[uses.shard].type);
    for (int part = 0; part < wire_parts(in, requests, is_second, lookups.shards[uses.shard]);
         ++part) {
      const WireRow from = wire_row(in, requests, is_second, r, part, false);
      for (uint32_t position = uses.begin; position < (is_second ? uses.end : uses.begin + 1);
           ++position) {
        std::byte* to = is_second ? row_of(links, lookups.uses[lookups.order[position]])
                                  : kept_row(in, requests, r);
        copy_bytes(to + from.first_column * size, from.data, from.columns * size, lane);
      }
    }
  }
};

/// The power of two that a gradient is divided by, so that its largest element lies just below the
/// end of fp16's range. It is given the bits of that element's magnitude.
ROWSTOW_HOST_DEVICE float gradient_scale(uint32_t largest) {
  constexpr uint32_t kTop = 14, kInfinite = 255;
  const uint32_t exponent = largest >> 23;
  if (exponent == kInfinite) return 1;
  return same_bits<float>((exponent > 2 * kTop ? exponent - kTop : kTop) << 23);
}

ROWSTOW_HOST_DEVICE uint32_t magnitude_bits(float value) {
  return same_bits<uint32_t>(value) & 0x7FFFFFFFU;
}

/// By run, once SumGroups has run: adds up its gradients, and writes the sum for the next hop.
struct SendGradients {
  Grid grid;
  Inputs in;
  Requests requests;
  bool is_second;
  Matrices gradients;
  /// Whether a feature may have no gradient.
  bool any_absent;

  ROWSTOW_HOST_DEVICE const Lookups& lookups() const { return requests.tier(is_second).lookups; }
  ROWSTOW_HOST_DEVICE const RowFormat& format_of(Stretch uses) const {
    return requests.view_of(requests.tier(is_second), uses.shard).format;
  }
  /// What the receiver multiplies the sum by.
  ROWSTOW_HOST_DEVICE uint16_t sent_scale(Stretch uses, float scale) const {
    return any_absent && !has_gradient(lookups(), gradients, uses) ? 0 : to_bf16(scale);
  }
};

/// By received id, on an owner or a relay: takes over the scale that its gradient came with.
struct ReadScales {
  Grid grid;
  Lookups lookups;
  Matrices gradients;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t i, Lane) const {
    Use& use = lookups.uses[i];
    if (!lookups.shards[use.shard].scaled) return;
    const Rows rows = gradients.segments[use.segment];
    use.scale = from_bf16(reinterpret_cast<const uint16_t*>(rows[rows.count])[use.row]);
  }
};

}  // namespace rowstow::ops
