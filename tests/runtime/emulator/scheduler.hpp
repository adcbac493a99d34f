#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <map>
#include <mutex>

#include "emulator.hpp"
#include "warps.hpp"

namespace emulator {

/// A point in a stream that others can wait for.
struct Signal {
  bool fired = false;
};

/// One entry of a stream. Its parts happen in this order.
struct Task {
  std::shared_ptr<Signal> awaited;
  std::function<void()> work;
  /// If not 0, `work` is a kernel's thread.
  int block_threads = 0;
  dim3 blocks;
  std::shared_ptr<Signal> fires;
  const char* name = nullptr;
};

struct StreamQueue {
  std::list<Task> tasks;
  std::uint64_t priority = 0;
  /// To CUDA it is only a hint, so the order of work ignores it.
  int asked_priority = 0;
  bool destroyed = false, capturing = false;
  /// The stream's thread, to ThreadSanitizer. Its kernels have threads of their own.
  Fiber fiber;
  std::shared_ptr<Warps> warps;
  std::uint64_t started = 0, ended = 0;
};

/// The whole machine. Work runs on whichever host thread is inside it.
class Scheduler {
 public:
  /// Exclusive use of the scheduler.
  class Access {
   public:
    Access();
    Scheduler* operator->() const { return scheduler_; }
    /// Runs work until the signal has fired.
    void await(const Signal& signal);
    /// Lets a little work run; all that can, if this thread keeps asking.
    bool poll(const Signal& signal);

   private:
    Unobserved unobserved_;
    Scheduler* scheduler_;
    std::unique_lock<std::mutex> lock_;
  };

  void configure(const Settings& chosen);
  StreamQueue* create_stream();
  /// Null is the current device's default stream.
  void enqueue(StreamQueue* stream, Task task);
  void fire(Signal& signal);
  /// Runs whatever can run.
  void drain();
  /// Counts a CUDA call, and says whether it is the one that fails.
  bool fails_now();

  Settings settings;
  bool failed = false;
  Observations observations;
  /// By address: the size, and whether it is guarded.
  std::map<void*, std::pair<std::size_t, bool>> device_memory;

 private:
  bool run_one();
  void run_front(StreamQueue& stream);
  void protect(int access);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<StreamQueue> streams_;
  std::map<int, StreamQueue*> default_streams_;
  std::shared_ptr<Warps> shared_warps_;
  std::mt19937_64 random_;
  /// Out of 8: the chance that work runs when more is enqueued, and not only when it is awaited.
  unsigned eagerness_ = 0;
};

}  // namespace emulator
