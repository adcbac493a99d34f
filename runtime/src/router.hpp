#pragma once

#include "slot.hpp"

namespace rowstow::runtime {

/// The stages on the input stream, which bring a batch's ids to their shards. The buffers between
/// them are not per batch, so each batch is received before the next is routed. It is also indexed
/// by then, except on a rank with pruned shards, whose slots keep the ids.
class Router {
 public:
  Router(Context& context, const Shards& shards, const Ledgers& ledgers);

  /// Checks the batch, sorts its ids into pieces, tells the owners their sizes, and records
  /// `routed` once the host may read the sizes and every rank's verdict.
  void route(Slot& slot);
  /// Sends the ids. With several ranks the host must have seen `routed`.
  void receive(Slot& slot);
  /// Maps the ids to rows, de-duplicates these and records `indexed`.
  void index(Slot& slot);
  /// Makes later batches acceptable again after a refused one.
  void forgive();

  /// Brings one float for each received id back to where the id was sent from.
  void return_to_sources(const Slot& slot, const float* received, float* sent, Stream stream);

  const ops::SegmentView* segments() const { return segments_; }
  /// Stands for an output or a gradient that the caller does not give.
  ops::Rows no_rows() const { return {const_cast<std::byte*>(keys_.zero_row), 0, 0}; }

 private:
  void exchange_lengths(Slot& slot);
  void agree(Slot& slot);
  /// Calls `visit(peer, first, count)` for the ids sent to, or received from, each rank.
  template <class Visit>
  void for_sent_ids(const Slot& slot, Visit visit) const;
  template <class Visit>
  void for_received_ids(const Slot& slot, Visit visit) const;

  Context& context_;
  const Shards& shards_;
  const Ledgers& ledgers_;
  /// The fields that all batches share.
  ops::Inputs views_{};
  const ops::ArrivalView* arrivals_;
  const ops::SegmentView* segments_;
  const ops::Parcel* parcels_;
  ops::Findings* findings_;
  ops::RowKeys keys_{};

  /// With one rank, what is received is what was sent.
  struct Ids {
    std::uint32_t* lengths;
    std::int64_t* rows;
    float* weights;
  };
  Ids sent_{}, received_{};
  float* sent_scores_ = nullptr;
  std::uint32_t* sent_offsets_ = nullptr;
  ops::Deduplicate sort_{};
  std::int64_t most_parts_ = 1;
};

}  // namespace rowstow::runtime
