#pragma once

#include <mutex>

#include "rowstow/driver/driver.hpp"

namespace rowstow::driver {

/// Steps that the ranks run without a pause. Their batches are made beforehand, so that the time
/// this takes is in no step's.
struct Round {
  /// Counted from the first step of this run. No steps at all end the run.
  std::int64_t first = 0, end = 0;
  /// From step `first` on, by rank; with the later ones that keep the pipeline full.
  std::vector<std::vector<HostBatch>> batches;
  /// If the run is verified: the last step's output, by rank.
  std::vector<std::vector<Reference::Expected>> expected;
  std::optional<double> share_done;
};

/// Makes rounds for all ranks of this process, and keeps the reference in step with them.
class Feed {
 public:
  /// The spec and the options must outlive it.
  Feed(const Spec& spec, const RunOptions& options);

  /// Before the first round: passes over the batches that a checkpoint has trained on, and takes
  /// the reference through them. The first rank to call does the work.
  void resume(std::int64_t steps, const Metadata& saved);
  /// What `resume` needs, after the last round.
  Metadata metadata() const;

  /// The round from step `first`, which the first rank to ask makes. All must have finished the
  /// one before.
  const Round& round(std::int64_t first);

  HostMatrix gradient(int rank) const;
  /// Null unless the run is verified.
  const Reference* reference() const { return reference_ ? &*reference_ : nullptr; }
  std::vector<std::string> notes() const;
  /// In the measured steps so far, on all ranks.
  std::int64_t samples() const { return samples_; }

 private:
  /// Returns where the traces now stand, in words.
  std::string resume_traces(const Metadata& saved);
  /// False if the traces do not start with the samples that led there.
  bool skip_to(TracePosition position);
  void make_round(std::int64_t first);
  bool read_ahead(std::int64_t step);
  void follow(const std::vector<HostBatch>& batches);

  const Spec& spec_;
  const RunOptions& options_;
  const BatchLayout layout_;
  std::optional<BatchSource> source_;
  std::optional<Reference> reference_;
  std::vector<HostMatrix> gradients_;
  std::int64_t last_, samples_ = 0;
  bool resumed_ = false;
  std::string resume_note_;

  std::mutex mutex_;
  Round round_{.first = -1};
  std::exception_ptr failure_;
};

}  // namespace rowstow::driver
