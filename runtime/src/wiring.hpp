#pragma once

#include <vector>

#include "model.hpp"
#include "ops/views.hpp"

namespace rowstow::runtime {

/// Pooled sums between this rank and another: a row per sample, and the columns of many shards
/// side by side, so that a microbatch is one message. Gradients go the other way in its place.
struct WireMatrix {
  /// 0 within a host, to the rank that adds its shards' sums; 1 to the source of the batch.
  int hop = 0;
  int peer = 0;
  bool outgoing = false;
  ops::Place place{};
  std::int64_t samples = 0;
  DataType forward_type{}, backward_type{};
};

/// Row-wise Adagrad's sums of squares, between two column shards of one row block.
struct SquaresLink {
  int peer = 0;
  bool outgoing = false;
  /// This rank's shard, and the column part whose squares travel.
  int shard = 0;
  int part = 0;
};

/// Where everything that one rank sends and receives lies. It depends only on the plan.
struct Wiring {
  explicit Wiring(const Model& model);

  // As a source.
  std::vector<ops::TableView> tables;
  std::vector<ops::FeatureView> features;
  std::vector<ops::PieceView> pieces;
  std::vector<std::int64_t> block_starts;
  /// The first sent bag for each owner, and the number of bags.
  std::vector<std::uint32_t> sent_bags;
  std::int64_t sent_id_capacity = 0, trail_size = 0;
  /// Sequence features whose rows are exchanged.
  std::vector<int> merged_sequences;
  /// Into the caller's output, and then those that this rank adds up for others.
  std::vector<ops::MergeView> merges;
  std::vector<ops::Place> merge_inputs;
  int caller_merges = 0;

  // As an owner.
  /// By local shard, and the number of arrivals.
  std::vector<int> first_arrivals;
  std::vector<ops::ArrivalView> arrivals;
  /// The first received bag from each source, and the number of bags.
  std::vector<std::uint32_t> received_bags;
  /// Pooled ones first.
  std::vector<ops::SegmentView> segments;
  int pooled_segments = 0;
  /// By local shard: whether its gradients lie in whole quads, if the caller's rows do.
  std::vector<bool> packed;

  std::vector<WireMatrix> matrices;
  /// Of this rank's pieces by owner, and then of the arrivals from other ranks by source.
  std::vector<ops::Parcel> parcels;
  Bytes first_parcel_byte = 0;
  std::vector<SquaresLink> squares;
  Bytes wire_bytes = 0;
  /// The most samples of any feature.
  std::int64_t most_samples = 0;

  /// The shard's arrival from this source, or -1 if it takes none from there.
  int arrival_of(int shard, int source) const {
    const int sources = first_arrivals[shard + 1] - first_arrivals[shard];
    if (sources > 1) return first_arrivals[shard] + source;
    return source == rank ? first_arrivals[shard] : -1;
  }
  int rank = 0;
};

}  // namespace rowstow::runtime
