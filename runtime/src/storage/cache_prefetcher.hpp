#pragma once

#include "step/slot.hpp"

namespace rowstow::runtime {

/// The stages on the fetch stream, which bring a batch's rows into the caches. The rules are in
/// ops/cache.hpp.
class CachePrefetcher {
 public:
  CachePrefetcher(Context& context, const Shards& shards);

  /// Marks the cached rows of an indexed batch that is too far ahead to be fetched.
  void mark_lookahead(const Slot& slot, std::int64_t batch);
  /// `unpinned` is the batch `depth + 1` earlier, if there is one; its end must be enqueued.
  void fetch(const Slot& slot, std::int64_t batch, const Slot* unpinned);
  /// Instead, for a batch that goes ahead of fetched ones: finds the rows that are cached already.
  void find(const Slot& slot);
  /// Makes the batch's rows readable on a stream that follows all earlier updates.
  void hand_over(const Slot& slot, Stream stream);
  /// After a prepended batch has updated lines that were handed over early, makes the homes of
  /// their rows true again.
  void take_back(const Slot& slot, Stream stream);

 private:
  ops::Grid grid(const Slot& slot, const std::uint32_t* count, int lanes = 1) const;
  void fill_late(const Slot& slot, bool back, Stream stream);

  Context& context_;
  const Shards& shards_;
  bool any_cache_;
  bool* leads_;
  ops::Move* moves_;
};

}  // namespace rowstow::runtime
