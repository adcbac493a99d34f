#pragma once

#include <optional>
#include <vector>

#include "step/side_lane.hpp"

namespace rowstow::runtime {

/// The unrolled step: decides when each stage of each batch is enqueued, and what it waits for.
/// That depends only on the order of calls, so all ranks and all devices decide alike.
///
///     input stream    route(b + lookahead), index(b + lookahead)
///     fetch stream    mark_lookahead(b + lookahead), fetch(b + depth)
///     caller's        forward(b), backward(b)
///
/// To *route* a batch is to check it and split its ids by shard; to *index* it is to de-duplicate
/// the ids that arrived; to *fetch* it is to bring its rows into the caches.
///
/// A prepended batch goes through the side lane, between two batches of the queue. Nothing else is
/// fetched until it is finished.
class Pipeline {
 public:
  Pipeline(Context& context, const Shards& shards, const RemapTables& remaps, KeyTables& keys);
  ~Pipeline();

  void prefetch(const Batch& batch, Stream stream);
  void prepend(const Batch& batch, Stream stream);
  void forward(const CallerRows& outputs, Stream stream);
  void weigh_gradients(const CallerRows& gradients, float* result, Stream stream);
  void backward(const CallerRows& gradients, const StepOptions& options, Stream stream);
  void skip(Stream stream);

  void synchronize();
  void poll();
  void recover();
  /// Waits for all enqueued work, after which a row's line, if it has one, is its true copy. Hashed
  /// tables then hold no key of a batch that is yet to be looked up.
  void settle();
  /// Adds the batches that the device has finished to the counters.
  void collect_finished();

  /// Once it has settled, and before the shards' views change.
  void drop_side_lane();
  /// The side lane's views of the shards, or null.
  Shards* side_shards() { return side_.buffers() != nullptr ? &side_.buffers()->shards : nullptr; }

  int in_flight() const { return queued() + (prepended_ != Prepended::kNo); }
  bool awaits_gradient() const { return started_ > finished_ || prepended_ != Prepended::kNo; }
  std::int64_t step() const { return step_; }
  /// Of the steps; it must have settled.
  std::int64_t skipped_steps();
  /// After a load: sets the counts, and maps the batches in flight by the loaded remap tables.
  void resume_at(std::int64_t step, std::int64_t skipped_steps);
  void take_scores(const std::function<void(const ScoreBlock&)>& visit) {
    id_map_->take_scores(visit);
  }

 private:
  Slot& slot(std::int64_t batch) { return slots_[batch % std::ssize(slots_)]; }
  int queued() const { return static_cast<int>(submitted_ - finished_); }
  /// The batch that the next pass is for, and its lane's stages.
  Slot& current() { return prepended_ != Prepended::kNo ? side_.buffers()->slot : slot(finished_); }
  Stages& stages() { return prepended_ != Prepended::kNo ? side_.buffers()->stages : stages_; }
  bool has_started() const { return started_ > finished_ || prepended_ == Prepended::kStarted; }
  void check_rows(const CallerRows& rows, const char* name);
  void distribute(const char* call, const CallerRows& gradients, bool weighs, Stream stream);
  /// Routes a batch through the side lane, which grows until it takes it or finds it unsound.
  void route_aside(const Batch& batch, Stream stream);

  /// Enqueues every batch before `end` that has not had the stage.
  void receive_before(std::int64_t end, bool current_step);
  void index_due();
  /// Takes the batches that have not been looked up out of a map that runs ahead. They are indexed
  /// again once no batch waits for its gradient. The streams must be idle.
  void unmap_queue();
  /// Whether a batch that goes ahead of the queue may find other rows than the queue was given.
  bool upsets_queue(const Slot& ahead);
  void fetch_due();
  /// Makes the oldest batch readable on the stream.
  void start(const char* call, Stream stream);
  void follow_last_call(Stream stream);
  void finish_current(Stream stream);
  void end_call(Stream stream, bool finishes);
  void wait_for_streams();
  void await(Event event, bool current_step);
  void collect_side(bool wait);

  /// Reads the verdicts on the batches before `end`: all of them, or those that have arrived.
  enum class Wait { kNo, kEarlierStep, kCurrentStep };
  void inspect_before(std::int64_t end, Wait wait);
  /// Throws if a batch before `end` is known to be refused, or if that has been thrown before.
  void refuse_before(std::int64_t end);

  Context& context_;
  const Shards& shards_;
  const RemapTables& remaps_;
  std::unique_ptr<IdMap> id_map_;
  Stages stages_{context_, shards_, *id_map_};
  std::vector<Slot> slots_;
  SideLane side_{stages_, remaps_};
  enum class Prepended { kNo, kWaiting, kStarted } prepended_ = Prepended::kNo;
  /// Whether the indexed batches that have not started are unmapped.
  bool unmapped_ = false;
  /// Whether the side lane's last batch is finished, and not yet counted.
  bool side_uncounted_ = false;
  ops::Skips* skips_;

  // How many batches have reached each point.
  std::int64_t submitted_ = 0, inspected_ = 0, received_ = 0, indexed_ = 0, fetched_ = 0,
               started_ = 0, finished_ = 0, collected_ = 0;
  std::int64_t step_ = 0;
  /// Prepended batches that were fetched. The caches number them together with the queue's.
  std::int64_t extra_turns_ = 0;
  /// Skipped steps that the counters do not cover, since they were loaded.
  std::int64_t earlier_skips_ = 0;

  /// The caller may bring a different stream to each call.
  OwnedEvent last_call_;

  struct Refusal {
    std::int64_t batch;
    int rank;
    ops::Fault fault;
    bool thrown;
  };
  std::optional<Refusal> refusal_;
};

}  // namespace rowstow::runtime
