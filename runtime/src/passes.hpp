#pragma once

#include "caller_rows.hpp"
#include "router.hpp"

namespace rowstow::runtime {

/// Whether a gradient that is not finite skips the whole step.
inline bool scales_loss(const StepOptions& options) {
  return options.loss_scale != 1 || options.device_loss_scale != nullptr ||
         options.found_overflow != nullptr;
}

/// The forward and backward passes, on the caller's stream.
class Passes {
 public:
  Passes(Context& context, const Shards& shards, Router& router);

  void forward(const Slot& slot, const CallerRows& outputs, Stream stream);
  /// Brings the gradients to the shards. The next two read them there.
  void distribute(const Slot& slot, const CallerRows& gradients, Stream stream);
  void weigh_gradients(const Slot& slot, float* result, Stream stream);
  /// `step` counts this update, and `skips` is device memory.
  void update(const Slot& slot, const StepOptions& options, std::int64_t step, ops::Skips* skips,
              Stream stream);

 private:
  enum class Direction { kForward, kBackward };

  void place_segments(const Slot& slot, Direction direction, bool by_presence, Stream stream);
  void merge_bags(int first, int end, const Slot& slot, ops::Slice slice, Direction direction,
                  Stream stream);
  void merge_sequences(const Slot& slot, Direction direction, Stream stream);
  /// Moves a slice of every pooled matrix; the first slice takes all sequence rows along.
  void exchange_rows(const Slot& slot, ops::Slice slice, Direction direction, Stream stream);
  void list_matrices(int hop, ops::Slice slice, Direction direction);
  void list_sequences(const Slot& slot, Direction direction);
  void list(int peer, bool outgoing, Bytes offset, Bytes bytes);
  /// Lists this rank's share of an array to every other rank, and theirs from them.
  void list_all_gather(void* array, Bytes share);

  void decide_skip(const Slot& slot, float* found, ops::Skips* skips, Stream stream);
  void prepare_rates(const StepOptions& options, std::int64_t step, const ops::Skips* skips,
                     Stream stream);
  void share_between_shards(const Slot& slot, Stream stream);
  ops::Grid received_ids(const Slot& slot) const;

  Context& context_;
  const Shards& shards_;
  Router& router_;
  ops::Matrices matrices_;
  const ops::MergeView* merges_;
  const ops::Place* merge_inputs_;
  const int* merged_sequences_;
  ops::Rates* rates_;
  /// By rank: whether it found an overflow, and whether each of its features has a gradient.
  std::int32_t* overflows_;
  std::uint8_t* present_ = nullptr;
  float *sent_weight_gradients_ = nullptr, *received_weight_gradients_ = nullptr;
  std::int64_t longest_sequence_ = 0;
  int merge_lanes_ = 1;
  /// Whether the gradients that were last distributed came by feature.
  bool any_absent_ = false;
  // The same on all ranks, so that all make the same exchanges.
  bool exchanges_rows_, relays_, shares_;
  int microbatches_;
};

}  // namespace rowstow::runtime
