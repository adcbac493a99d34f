#pragma once

#include "step/caller_rows.hpp"
#include "step/rows_exchange.hpp"

namespace rowstow::runtime {

/// Carries what the shards look up to the sources, and the gradients back. It orders the messages
/// of all exchanges, so that they travel together; each exchange has a class for its own work.
class OutputDist {
 public:
  OutputDist(Context& context, const Shards& shards, InputDist& input_dist,
             const Deduplication& deduplication);

  // Forward, around the lookup.

  /// Fills in `matrices` with where the shards are to write.
  void place_outputs(const Slot& slot, const CallerRows& outputs, Stream stream);
  void send_outputs(const Slot& slot, ops::Slice slice, Stream stream);
  /// Waits for all slices, and writes the caller's rows.
  void assemble_outputs(const Slot& slot, Stream stream);

  /// Brings the gradients to the shards, and fills in `matrices` with where they lie.
  void distribute_gradients(const Slot& slot, const CallerRows& gradients, Stream stream);
  void weigh_gradients(const Slot& slot, float* result, Stream stream);
  /// Whether that needs the rows of a lookup, which a repeated batch has not made.
  bool weighs_on_source() const { return rows_ && rows_->any_weighted(); }

  const ops::Matrices& matrices() const { return matrices_; }
  int microbatches() const { return microbatches_; }
  /// Whether a feature may be missing from the gradients that were last distributed.
  bool any_absent() const { return any_absent_; }

 private:
  void place_segments(const Pass& pass, bool by_presence, Stream stream);
  /// Moves a slice of every pooled matrix; the first slice takes all payloads along.
  void exchange(const Pass& pass, ops::Slice slice, Stream stream);
  void list_payloads(const Pass& pass, Hop hop);

  Context& context_;
  const Shards& shards_;
  const Deduplication& deduplication_;
  PooledExchange pooled_;
  std::optional<RowsExchange> rows_;
  ops::Matrices matrices_;
  /// By rank and feature: whether it has a gradient.
  std::uint8_t* present_ = nullptr;
  bool any_absent_ = false;
  // The same on all ranks, so that all make the same exchanges.
  bool exchanges_;
  int microbatches_;
};

}  // namespace rowstow::runtime
