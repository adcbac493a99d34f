#pragma once

#include <vector>

#include "cpu/thread_pool.hpp"
#include "ops/deduplicate.hpp"

namespace rowstow::cpu {

/// A parallel radix sort of (key, position) pairs packed into one word, and the runs of its keys.
class Deduplicator {
 public:
  explicit Deduplicator(ThreadPool& pool);

  void run(const ops::Deduplicate& op);

 private:
  /// Returns the buffer that holds the sorted words.
  const std::uint64_t* sort(const ops::Deduplicate& op, int position_bits);
  const std::uint64_t* sort_together(const ops::Deduplicate& op, int position_bits, bool packed);
  template <class Sorted>
  void write_runs(const ops::Deduplicate& op, Sorted sorted);
  /// Calls `body(part, begin, end)` for an even share of [0, count) each.
  template <class Body>
  void for_parts(std::uint32_t count, Body body);

  ThreadPool& pool_;
  int parts_ = 1;
  /// By part and digit.
  std::vector<std::uint32_t> counts_;
};

}  // namespace rowstow::cpu
