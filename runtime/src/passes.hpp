#pragma once

#include "router.hpp"

namespace rowstow::runtime {

/// The forward and backward passes, on the caller's stream.
class Passes {
 public:
  Passes(Context& context, const Shards& shards, Router& router);

  void forward(const Slot& slot, void* output, Stream stream);
  /// `step` counts this update.
  void backward(const Slot& slot, const void* gradient, const StepOptions& options,
                std::int64_t step, Stream stream);

 private:
  enum class Direction { kForward, kBackward };

  void merge_bags(int first, int end, const Slot& slot, ops::Matrices matrices, ops::Slice slice,
                  Direction direction, Stream stream);
  void merge_sequences(const Slot& slot, ops::Matrices matrices, Direction direction,
                       Stream stream);
  /// Moves a slice of every pooled matrix; the first slice takes all sequence rows along.
  void exchange_rows(const Slot& slot, ops::Slice slice, Direction direction, Stream stream);
  void list_matrices(int hop, ops::Slice slice, Direction direction);
  void list_sequences(const Slot& slot, Direction direction);
  void list_rows(int peer, bool outgoing, std::int64_t offset, std::int64_t elements,
                 DataType type);

  void weigh_gradients(const Slot& slot, ops::Matrices gradients, float* result, Stream stream);
  void share_between_shards(const Slot& slot, Stream stream);
  ops::Grid received_ids(const Slot& slot) const;

  Context& context_;
  const Shards& shards_;
  Router& router_;
  std::byte* wire_;
  const ops::MergeView* merges_;
  const ops::Place* merge_inputs_;
  const int* sequence_tables_;
  ops::Rates* rates_;
  float *sent_weight_gradients_ = nullptr, *received_weight_gradients_ = nullptr;
  std::int64_t longest_sequence_ = 0;
  int merge_lanes_ = 1;
  // The same on all ranks, so that all make the same exchanges.
  bool exchanges_rows_, relays_, shares_;
  int microbatches_;
};

}  // namespace rowstow::runtime
