#pragma once

#include "step/input_dist.hpp"

namespace rowstow::runtime {

/// Outputs go from owners to sources, and gradients go back.
enum class Direction { kForward, kBackward };

/// One batch's way through the output dist in one direction.
struct Pass {
  const Slot& slot;
  const ops::Matrices& matrices;
  Direction direction;

  bool backward() const { return direction == Direction::kBackward; }
};

/// The `pooled` exchange: each shard sends a sum for every bag, or a row for every id of a
/// sequence, and the source adds these up and puts them in order. Backward, it copies instead.
class PooledExchange {
 public:
  PooledExchange(Context& context, const Shards& shards, InputDist& input_dist);

  /// On the source: between the wire and the caller's rows.
  void merge_bags(const Pass& pass, ops::Slice slice, Stream stream);
  void merge_sequences(const Pass& pass, Stream stream);
  /// Whether shards on one host add their sums before these cross the network. The same on all
  /// ranks. Forward, `relay` comes between the two hops.
  bool relays() const { return relays_; }
  void relay(const Pass& pass, ops::Slice slice, Stream stream);
  void list_sums(const Pass& pass, Hop hop, ops::Slice slice);
  /// After the gradients are distributed: writes the gradient of each id's weight.
  void weigh_gradients(const Pass& pass, float* result, Stream stream);

 private:
  void merge(int first, int end, const Pass& pass, ops::Slice slice, Stream stream);

  Context& context_;
  const Shards& shards_;
  InputDist& input_dist_;
  const ops::MergeView* merges_;
  const ops::Place* merge_inputs_;
  const int* merged_sequences_;
  float *sent_weight_gradients_ = nullptr, *received_weight_gradients_ = nullptr;
  std::int64_t longest_sequence_ = 0;
  int lanes_ = 1;
  bool relays_ = false, weighted_ = false;
};

}  // namespace rowstow::runtime
