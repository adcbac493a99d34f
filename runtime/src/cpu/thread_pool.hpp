#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace rowstow::cpu {

/// Loops shared between the caller and some workers. One caller at a time; it never allocates.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int size() const { return static_cast<int>(workers_.size()) + 1; }

  /// Calls `body(begin, end)` on stretches of [0, count) that are at most `grain` long, unless
  /// there is only one thread. `body` must not throw.
  template <class Body>
  void for_ranges(std::int64_t count, std::int64_t grain, const Body& body) {
    if (count <= grain || workers_.empty()) return body(0, count);
    run({count, grain, &body, [](const void* erased, std::int64_t begin, std::int64_t end) {
           (*static_cast<const Body*>(erased))(begin, end);
         }});
  }

 private:
  struct Loop {
    std::int64_t count, grain;
    const void* body;
    void (*call)(const void* body, std::int64_t begin, std::int64_t end);
  };

  void run(const Loop& loop);
  void take_ranges();
  void work();

  Loop loop_{};
  std::atomic<std::int64_t> next_ = 0;
  /// Odd while workers may join a loop. The caller waits only for those that did, so a worker
  /// that has lost its core delays nobody.
  std::atomic<std::uint32_t> round_ = 0;
  std::atomic<int> joined_ = 0;
  std::atomic<bool> stopping_ = false;
  std::vector<std::thread> workers_;
};

}  // namespace rowstow::cpu
