#include "rowstow/proposers/internal/parallel.hpp"

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

#include "rowstow/base/internal/cores.hpp"

namespace rowstow::internal {

int thread_count(int threads) { return threads > 0 ? threads : usable_cores(); }

void parallel_for(int count, int threads, const std::function<void(int)>& work) {
  // The caller starts with item 0, so that work which reports progress can be put there.
  std::atomic<int> next = 1;
  const auto drain = [&](int first) {
    try {
      for (int i = first; i < count; i = next++) work(i);
    } catch (...) {
      next = count;
      throw;
    }
  };
  std::vector<std::future<void>> helpers;
  for (int i = 1; i < std::min(count, thread_count(threads)); ++i) {
    helpers.push_back(std::async(std::launch::async, [&] { drain(next++); }));
  }
  drain(0);
  for (auto& helper : helpers) helper.get();
}

}  // namespace rowstow::internal
