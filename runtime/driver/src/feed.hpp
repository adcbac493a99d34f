#pragma once

#include <mutex>

#include "bookmark.hpp"
#include "resumption.hpp"

namespace rowstow::driver {

/// Steps that the ranks run without a pause. Their batches are made beforehand, so that the time
/// this takes is in no step's.
struct Round {
  /// Counted from the first step of this run. No steps at all end the run.
  std::int64_t first = 0, end = 0;
  /// From step `first` on; with the later ones that keep the pipeline full.
  std::vector<PlacedBatches> batches;
  /// If the run is verified: the last step's output, by rank.
  std::vector<std::vector<Reference::Expected>> expected;
  std::optional<double> share_done;
  /// What keeps the source from giving more than `batches`.
  std::exception_ptr failure;
};

/// Makes rounds for all ranks of this process, and keeps the reference in step with them. Of the
/// ranks that make a call, the first does the work.
class Feed {
 public:
  /// The spec and the options must outlive it.
  Feed(const Spec& spec, const RunOptions& options);

  /// Before the first round: takes the source and the reference to the checkpoint, if one was
  /// loaded. A failure is the first round's.
  void start(const std::optional<CheckpointInfo>& loaded);
  /// The round from step `first`. All ranks must have finished the one before. With `stop`, no
  /// more batches are made, and those that are in the pipeline end the run.
  const Round& round(std::int64_t first, bool stop);
  /// Whether a checkpoint is due after this many steps of the run, beside the one at its end.
  bool saves_after(std::int64_t steps) const;
  /// For a checkpoint after this many steps, which end within the present round.
  Bookmark bookmark(std::int64_t steps) const;
  /// After the last round, so that a save can remove the loaded checkpoint's files.
  void finish();

  HostMatrix gradient(int rank) const;
  /// Null unless the run is verified.
  const Reference* reference() const { return reference_ ? &*reference_ : nullptr; }
  std::vector<std::string> notes() const;
  /// In the measured steps so far, on all ranks.
  std::int64_t samples() const { return samples_; }

 private:
  void make_round(std::int64_t first);
  bool read_ahead(std::int64_t step);
  void follow(const std::vector<HostBatch>& batches);
  std::int64_t batches_made() const { return round_.first + std::ssize(round_.batches); }

  const Spec& spec_;
  const RunOptions& options_;
  const BatchLayout layout_;
  std::optional<BatchSource> source_;
  std::optional<Reference> reference_;
  std::vector<HostMatrix> gradients_;
  /// The checkpoint's step, and this run's last.
  std::int64_t steps_before_ = 0, last_;
  std::int64_t samples_ = 0;
  std::once_flag started_, finished_;
  std::string resume_note_;

  std::mutex mutex_;
  bool has_round_ = false;
  Round round_;
  /// Before the round's first batch.
  SourcePlace round_start_;
};

}  // namespace rowstow::driver
