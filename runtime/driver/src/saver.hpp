#pragma once

#include "feed.hpp"

namespace rowstow::driver {

/// One rank's part in a run's checkpoints. All ranks make the same calls.
class Saver {
 public:
  /// Throws what a save would be refused for. `loaded` is the metadata that is carried over.
  Saver(Runtime& runtime, const RunOptions& options, const Feed& feed, Metadata loaded);

  /// Saves the present step, if the run saves and the step is new. If another run has taken the
  /// folder meanwhile, it saves beside it and throws InputError.
  void save();
  /// Saves, and throws the error again with word of that.
  [[noreturn]] void save_and_throw(const std::exception_ptr& failure);
  /// Whether this run has saved.
  bool has_saved() const { return saved_step_ != first_step_; }

 private:
  void save_into(const std::filesystem::path& folder);

  Runtime& runtime_;
  const RunOptions& options_;
  const Feed& feed_;
  Metadata loaded_;
  std::int64_t first_step_, saved_step_;
};

}  // namespace rowstow::driver
