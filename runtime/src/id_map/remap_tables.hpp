#pragma once

#include <vector>

#include "storage/shards.hpp"

namespace rowstow::runtime {

/// The maps, utilities and scores of one rank, by local shard. Those of unpruned shards are empty.
class RemapTables {
 public:
  /// Enqueues the first maps on the input stream.
  RemapTables(Context& context, const Shards& shards);

  /// The shards of pruned tables.
  const std::vector<int>& pruned() const { return pruned_; }
  bool any() const { return !pruned_.empty(); }

  // Only if there are any.

  /// The host's copy; its pointers are to device memory.
  const ops::RemapTable& operator[](int shard) const { return views_[shard]; }
  const ops::RemapTable* on_device() const { return device_views_; }
  const int* pruned_on_device() const { return device_pruned_; }
  /// By shard, in device memory: reassigned rows that no batch's counters has taken over yet.
  std::uint32_t* reassigned() const { return reassigned_; }

 private:
  std::vector<ops::RemapTable> views_;
  std::vector<int> pruned_;
  const ops::RemapTable* device_views_ = nullptr;
  const int* device_pruned_ = nullptr;
  std::uint32_t* reassigned_ = nullptr;
};

}  // namespace rowstow::runtime
