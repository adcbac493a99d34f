#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "cuda/gpu.hpp"

namespace rowstow::ROWSTOW_GPU {

/// A thread that notices unfinished work on a GPU while the trainer waits outside the runtime.
class Watchdog {
 public:
  /// Several times in each `timeout`, while marked work is unfinished, calls `on_waiting` with
  /// `mutex` held and with how long it has seen that. An Error from there ends the watch.
  /// The GPU must be current.
  Watchdog(int gpu, std::mutex& mutex, Timeout timeout, std::function<void(Timeout)> on_waiting);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  /// `mutex` must not be held.
  ~Watchdog();

  /// Watches what the stream holds so far. `mutex` must be held.
  void mark(cudaStream_t stream);

 private:
  struct Destroy {
    void operator()(cudaEvent_t event) const { forget(cudaEventDestroy(event)); }
  };
  using Mark = std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, Destroy>;

  void watch(int gpu, Timeout period);

  std::mutex& mutex_;
  std::function<void(Timeout)> on_waiting_;
  /// The newest mark replaces those before it, and is timed once the watched one has passed.
  Mark watched_, newest_;
  bool has_newest_ = false, stopping_ = false;
  std::condition_variable stop_;
  std::thread thread_;
};

}  // namespace rowstow::ROWSTOW_GPU
