#pragma once

#include "step/pooled_exchange.hpp"

namespace rowstow::runtime {

/// The output side of the `rows` and `host_rows` exchanges: each requested row arrives once, and
/// the source pools or expands it. Backward, it adds up each row's gradients before they travel.
class RowsExchange {
 public:
  RowsExchange(Context& context, const RowRequests& requests);

  /// On the source, once the rows have arrived: writes the caller's outputs.
  void pool(const Pass& pass, Stream stream);
  /// On the source: writes each row's summed gradient into its payload.
  void sum_gradients(const Pass& pass, bool any_absent, Stream stream);
  /// Whether any table has relays. The same on all ranks. `relay` comes between the two hops.
  bool relays() const { return requests_.tier(1).shard_count > 0; }
  void relay(const Pass& pass, bool any_absent, Stream stream);
  /// After the gradients are distributed: writes the gradient of each id's weight. It reads the
  /// rows that `pool` has kept.
  void weigh_gradients(const Pass& pass, float* result, Stream stream);
  bool any_weighted() const { return weight_gradients_ != nullptr; }

 private:
  /// Enqueues the placing of a tier's segments, and returns where these will be.
  ops::Matrices place(const Pass& pass, int tier, Stream stream);
  ops::Matrices matrices_of(const Pass& pass, int tier) const;
  ops::Grid ids_of(const Slot& slot, int tier, int lanes) const;
  ops::Grid runs_of(const Slot& slot, int tier) const;
  void send_gradients(const Pass& pass, int tier, bool any_absent, Stream stream);

  Context& context_;
  const RowRequests& requests_;
  ops::Rows* segments_[2]{};
  float* weight_gradients_ = nullptr;
  /// Three arrays by table, for MeasureSendSplits.
  std::uint32_t* measures_ = nullptr;
  int lanes_ = 1;
  bool any_scaled_ = false;
};

}  // namespace rowstow::runtime
