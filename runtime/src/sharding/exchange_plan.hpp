#pragma once

#include <vector>

#include "ops/views.hpp"
#include "sharding/rank_plan.hpp"

namespace rowstow::runtime {

/// The groups of messages that outputs go through, in order. Gradients go through them backward.
enum class Hop {
  /// From a shard to the rank on its host that adds that host's sums.
  kOwnersHost,
  kAllRanks
};

/// Pooled sums between this rank and another: a row per sample, and the columns of many shards
/// side by side, so that a microbatch is one message. Gradients go the other way in its place.
struct WireMatrix {
  Hop hop = Hop::kAllRanks;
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
/// ops/views.hpp introduces the terms with an example.
struct ExchangePlan {
  explicit ExchangePlan(const RankPlan& plan);

  // As a source.
  std::vector<ops::TableView> tables;
  std::vector<ops::FeatureView> features;
  std::vector<ops::SendSplit> send_splits;
  std::vector<std::int64_t> block_starts;
  /// The first sent bag for each owner, and the number of bags.
  std::vector<std::uint32_t> sent_bags;
  std::int64_t sent_id_capacity = 0, destination_count = 0;
  /// Sequence features whose rows are exchanged.
  std::vector<int> merged_sequences;
  /// Into the caller's output, and then those that this rank adds up for others.
  std::vector<ops::MergeView> merges;
  std::vector<ops::Place> merge_inputs;
  int caller_merges = 0;

  // As an owner.
  /// By local shard, and the number of receive splits.
  std::vector<int> first_recv_splits;
  std::vector<ops::RecvSplit> recv_splits;
  /// The first received bag from each source, and the number of bags.
  std::vector<std::uint32_t> received_bags;
  /// Pooled ones first.
  std::vector<ops::SegmentView> segments;
  int pooled_segments = 0;
  /// By local shard: whether its gradients lie in whole Vec4s, if the caller's rows do.
  std::vector<bool> packed;

  std::vector<WireMatrix> matrices;
  /// Of this rank's send splits by owner, and then of the receive splits from other ranks by
  /// source.
  std::vector<ops::Payload> payloads;
  Bytes first_payload_byte = 0;
  std::vector<SquaresLink> squares;
  Bytes wire_bytes = 0;
  /// The most samples of any feature.
  std::int64_t max_samples = 0;

  /// The shard's receive split from this source, or -1 if it takes none from there.
  int recv_split_of(int shard, int source) const {
    const int sources = first_recv_splits[shard + 1] - first_recv_splits[shard];
    if (sources > 1) return first_recv_splits[shard] + source;
    return source == rank ? first_recv_splits[shard] : -1;
  }
  int rank = 0;
};

}  // namespace rowstow::runtime
