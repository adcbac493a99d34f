#pragma once

// What the `native` model's formulas are made of.

#include <cmath>
#include <optional>
#include <vector>

#include "shard_traffic.hpp"

namespace rowstow::internal {

inline constexpr double kOffsetBytes = 4;
inline constexpr double kFloatBytes = 4;
inline constexpr double kMsPerMicrosecond = 1e-3;
/// Memory is read in pieces of this size.
inline constexpr double kSectorBytes = 32;

inline double in_sectors(double bytes) { return std::ceil(bytes / kSectorBytes) * kSectorBytes; }

struct TableFacts {
  TableTraffic traffic;
  double width;
  double element_bytes;
  double output_bytes;
  /// On the wire.
  double forward_bytes;
  double backward_bytes;
  OptimizerType optimizer;
  /// The share of its ids that sequence features bring, and the pooled features' bags on one rank.
  double sequence_share;
  double pooled_bags;
  bool weighted;
  /// The load factor that just holds the batches in flight.
  double pinned_factor;
  CacheSizes cache_sizes;
  std::optional<Pruning> pruning;
  double ids_per_row;
  bool hashed;

  bool trained() const { return optimizer != OptimizerType::kNone; }
};

/// It refers to the layout.
TableFacts facts_of(const Spec& spec, const Table& table, const TableLayout& layout);

/// The memory of `CostModel::least_cost`, as one item in each tier. Rows are cut at multiples of
/// `row_unit`, and a shard may take `rounding` bytes more than its rows and its usual padding.
void set_least_bytes(const TableLayout& layout, const ShardQuery& whole, std::int64_t row_unit,
                     double domain_size, Bytes rounding, LeastCost& least);

/// The bytes that a replica of a hashed table sends to each other one: its batch's keys, counted.
inline double told_key_bytes(const TableLayout& layout) {
  return 8 * static_cast<double>(layout.id_capacity() + 2);
}

struct MsPerByte {
  double memory;
  double host;
  double in_domain;
  double across_domains;
  /// To every other rank.
  double all_peers;
  /// For a fixed time.
  double microsecond = kMsPerMicrosecond;
};

/// A shard's work in one step.
struct Work {
  double ids;
  double distinct;
  /// Ranks whose batches it serves.
  double sources;
  /// Rows of its output: one for each id of a sequence, and one for each pooled bag.
  double sequence_outputs;
  double pooled_outputs;
  double columns;
  double row_bytes;
  double line_bytes;
  /// Of one row of its output, and of that row's gradient.
  double output_bytes;
  double gradient_bytes;
  /// Whose lengths it receives.
  double bags;
  /// The share of its lookups that go to host memory.
  double from_host;
  /// Of its ids, those whose gradient is the first read of an output's.
  double first_gradients;
  double rows;
  /// Row blocks that add their sums before these cross the network.
  double group;
  /// Under an exchange of rows: its requests, and the bytes of one's row and gradient.
  ShardRequests requests{};
  double wire_row_bytes = 0;
  double wire_gradient_bytes = 0;

  double outputs() const { return sequence_outputs + pooled_outputs; }
};

/// Device-memory bytes for pooling or expanding rows, of which `distinct` are read for the first
/// time.
inline double lookup_bytes(const Timing& timing, double ids, double distinct, double row_bytes,
                           double output_bytes) {
  return timing.lookup_id_bytes * ids + timing.first_read * distinct * row_bytes +
         timing.repeat_read * (ids - distinct) * row_bytes + timing.output * output_bytes;
}

/// Device-memory bytes for adding up each id's gradient, from `first` different rows of this size.
inline double gradient_pass_bytes(const Timing& timing, double ids, double first,
                                  double row_bytes) {
  return timing.gradient_id_bytes * ids +
         row_bytes * (timing.gradient * first + timing.repeat_gradient * (ids - first));
}

}  // namespace rowstow::internal
