#pragma once

#include <optional>

#include "step/row_requests.hpp"

namespace rowstow::runtime {

/// Brings a batch's ids to their shards, on the input stream. Its buffers are not per batch, so
/// each batch's ids are sent before the next one's are written.
class InputDist {
 public:
  InputDist(Context& context, const Shards& shards, Deduplication& deduplication);

  /// Checks the batch, sorts its ids into send splits, tells the owners their sizes, and records
  /// `routed` once the host may read the sizes and every rank's verdict.
  void route(Slot& slot);
  /// Sends the ids. With several ranks the host must have seen `routed`. With `next`, which only
  /// several ranks may give, it routes that batch too, and its lengths travel with these ids.
  void receive(Slot& slot, Slot* next = nullptr);
  /// Makes later batches acceptable again after a refused one.
  void clear_errors();

  /// Brings one float for each received id back to where the id was sent from.
  void return_to_sources(const Slot& slot, const float* received, float* sent, Stream stream);

  /// Empty unless the plan de-duplicates a table on the source.
  const std::optional<RowRequests>& requests() const { return requests_; }

 private:
  /// Gives the batch's payloads their planned room, or host memory if they need more.
  void make_room(Slot& slot);
  void list_ids(Slot& slot);
  void exchange_lengths(Slot& slot);
  void agree(Slot& slot);
  /// Calls `visit(peer, first, count)` for the ids sent to, or received from, each rank.
  template <class Visit>
  void for_sent_ids(const Slot& slot, Visit visit) const;
  template <class Visit>
  void for_received_ids(const Slot& slot, Visit visit) const;

  Context& context_;
  const Shards& shards_;
  Deduplication& deduplication_;
  /// The fields that all batches share.
  ops::Inputs views_{};
  const ops::RecvSplit* recv_splits_;
  const ops::Payload* payloads_;
  std::byte* planned_room_;
  ops::ErrorFlags* errors_;
  std::optional<RowRequests> requests_;

  /// With one rank, what is received is what was sent.
  struct Ids {
    std::uint32_t* lengths;
    std::int64_t* rows;
    float* weights;
  };
  Ids sent_{}, received_{};
  float* sent_scores_ = nullptr;
  std::uint32_t* sent_offsets_ = nullptr;
  /// Of the sent lengths, their end and the chunks.
  std::int64_t counters_ = 0;
  std::int64_t max_parts_ = 1;
};

}  // namespace rowstow::runtime
