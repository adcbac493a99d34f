#include "cpu/thread_pool.hpp"

#include <algorithm>
#include <chrono>

namespace rowstow::cpu {

ThreadPool::ThreadPool(int threads) {
  for (int i = 1; i < threads; ++i) workers_.emplace_back([this] { work(); });
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  round_ += 2;
  round_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(const Loop& loop) {
  loop_ = loop;
  next_ = 0;
  ++round_;
  round_.notify_all();
  take_ranges();
  ++round_;
  while (joined_ > 0) std::this_thread::yield();
}

void ThreadPool::take_ranges() {
  while (true) {
    const std::int64_t begin = next_.fetch_add(loop_.grain, std::memory_order_relaxed);
    if (begin >= loop_.count) return;
    loop_.call(loop_.body, begin, std::min(begin + loop_.grain, loop_.count));
  }
}

void ThreadPool::work() {
  // A step's loops follow each other closely, and waking a thread takes longer than the gap.
  constexpr std::chrono::microseconds kSpin(200);
  for (std::uint32_t seen = 0;;) {
    const auto idle_since = std::chrono::steady_clock::now();
    while (round_ == seen && std::chrono::steady_clock::now() - idle_since < kSpin) {
      std::this_thread::yield();
    }
    round_.wait(seen);
    seen = round_;
    if (stopping_) return;
    if (seen % 2 == 0) continue;
    ++joined_;
    if (round_ == seen) take_ranges();
    --joined_;
  }
}

}  // namespace rowstow::cpu
