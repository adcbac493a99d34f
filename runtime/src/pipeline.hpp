#pragma once

#include <optional>
#include <vector>

#include "fetcher.hpp"
#include "passes.hpp"
#include "pruner.hpp"

namespace rowstow::runtime {

/// The unrolled step: decides when each stage of each batch is enqueued, and what it waits for.
/// That depends only on the order of calls, so all ranks and all devices decide alike.
///
///     input stream    route(b + lookahead), index(b + lookahead)
///     fetch stream    foresee(b + lookahead), fetch(b + depth)
///     caller's        forward(b), backward(b)
class Pipeline {
 public:
  Pipeline(Context& context, const Shards& shards, const Ledgers& ledgers);
  ~Pipeline();

  void prefetch(const Batch& batch, Stream stream);
  void forward(void* output, Stream stream);
  void backward(const void* gradient, const StepOptions& options, Stream stream);
  void skip(Stream stream);

  void synchronize();
  void poll();
  void recover();
  /// Waits for all enqueued work, after which a row's line, if it has one, is its true copy.
  void settle();
  /// Adds the batches that the device has finished to the counters.
  void collect_finished();

  int in_flight() const { return static_cast<int>(submitted_ - finished_); }
  bool awaits_gradient() const { return started_ > finished_; }
  std::int64_t step() const { return step_; }
  /// After a load: sets the step count, and maps the batches in flight by the loaded ledgers.
  void resume_at(std::int64_t step);
  void take_scores(const std::function<void(const ScoreBlock&)>& visit) {
    pruner_.take_scores(visit);
  }

 private:
  Slot& slot(std::int64_t batch) { return slots_[batch % std::ssize(slots_)]; }
  /// Enqueues every batch before `end` that has not had the stage.
  void receive_before(std::int64_t end, bool current_step);
  void index_due();
  void fetch_due();
  /// Makes the oldest batch readable on the stream.
  void start(const char* call, Stream stream);
  void follow_last_call(Stream stream);
  void end_call(Stream stream, bool finishes);
  void wait_for_streams();
  void await(Event event, bool current_step);
  void collect(const Slot& done);
  void note_peaks(const Slot& done);

  /// Reads the verdicts on the batches before `end`: all of them, or those that have arrived.
  enum class Wait { kNo, kEarlierStep, kCurrentStep };
  void inspect_before(std::int64_t end, Wait wait);
  /// Throws if a batch before `end` is known to be refused, or if that has been thrown before.
  void refuse_before(std::int64_t end);

  Context& context_;
  const Shards& shards_;
  const Ledgers& ledgers_;
  Router router_;
  Fetcher fetcher_;
  Passes passes_;
  Pruner pruner_;
  std::vector<Slot> slots_;

  // How many batches have reached each point.
  std::int64_t submitted_ = 0, inspected_ = 0, received_ = 0, indexed_ = 0, fetched_ = 0,
               started_ = 0, finished_ = 0, collected_ = 0;
  std::int64_t step_ = 0;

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
