#pragma once

#include <vector>

#include "storage/shards.hpp"

namespace rowstow::runtime {

/// The keys of one rank, by local shard. Those of shards that are not hashed are empty.
class KeyTables {
 public:
  KeyTables(Context& context, const Shards& shards);

  /// The host's copy; its pointers are to device memory.
  const ops::KeyShard& operator[](int shard) const { return views_[shard]; }
  const ops::KeyShard* on_device() const { return device_views_; }

  /// The number of the last batch whose sightings the keys have. Only differences of these count.
  std::uint32_t now = 0;

 private:
  std::vector<ops::KeyShard> views_;
  const ops::KeyShard* device_views_ = nullptr;
};

}  // namespace rowstow::runtime
