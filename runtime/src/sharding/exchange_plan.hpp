#pragma once

#include <vector>

#include "ops/requests.hpp"
#include "ops/views.hpp"
#include "sharding/rank_plan.hpp"

namespace rowstow::runtime {

/// The groups of messages that outputs go through, in order. Gradients go through them backward.
enum class Hop {
  /// From a shard to the rank on its host that adds that host's sums.
  kOwnersHost,
  kAllRanks,
  /// From a relay to the sources in its link domain.
  kSourcesHost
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

/// Whom a payload travels between. Neighbours with equal ones are one message.
struct Link {
  Hop hop = Hop::kAllRanks;
  int peer = 0;
  /// Whether this rank has the rows, and the peer asked for them.
  bool serves = false;

  bool operator==(const Link&) const = default;
};

/// What the `rows` and `host_rows` exchanges add; ops/requests.hpp introduces the terms.
struct RowRoutes {
  std::vector<ops::RowsView> views;
  /// The splits that `views` name beyond the send and receive splits.
  int splits = 0;
  int relayed = 0;
  /// Of the first tier and the second: bags, ids and runs.
  std::int64_t bags[2]{}, ids[2]{}, runs[2]{};
  /// The first tier's counters for chunks of ids.
  std::int64_t chunks = 0;
  std::int64_t message_words = 0, own_words = 0;
  /// In the order of the payloads, with a link for each; and room for their IdCounts.
  std::vector<ops::CountedSplit> counted;
  std::vector<Link> counted_links;
  std::int64_t count_capacity = 0;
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
  /// The counters for chunks of ids, which follow the sent bags and their end.
  std::int64_t chunks = 0;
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
  /// Those of requests come last.
  int first_request_segment = 0;
  /// By local shard: whether its gradients lie in whole Vec4s, if the caller's rows do.
  std::vector<bool> packed;

  std::vector<WireMatrix> matrices;
  /// In the order in which they are packed, with a link for each; and the room that is planned.
  std::vector<ops::Payload> payloads;
  std::vector<Link> links;
  Bytes payload_bytes = 0;
  RowRoutes rows;
  std::vector<SquaresLink> squares;
  Bytes wire_bytes = 0;
  /// The most samples of any feature.
  std::int64_t max_samples = 0;

  int split_count() const {
    return static_cast<int>(send_splits.size() + recv_splits.size()) + rows.splits;
  }
  /// The shard's receive split from this source, or -1 if it takes none from there.
  int recv_split_of(int shard, int source) const {
    const int sources = first_recv_splits[shard + 1] - first_recv_splits[shard];
    if (sources > 1) return first_recv_splits[shard] + source;
    return source == rank ? first_recv_splits[shard] : -1;
  }
  int rank = 0;
};

}  // namespace rowstow::runtime
