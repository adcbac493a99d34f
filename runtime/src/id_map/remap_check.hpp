#pragma once

#include <bitset>
#include <span>

#include "ops/remap.hpp"

namespace rowstow::runtime {

/// Follows a shard's map in order. Kernels trust it, and a checksum does not show who wrote it.
class RemapCheck {
 public:
  explicit RemapCheck(const ops::RemapTable& remap) : remap_(remap) {}

  /// Whether each row so far has had exactly one owner.
  bool accepts(const std::uint8_t* map, std::int64_t count) {
    for (const std::uint8_t entry : std::span(map, count)) {
      if (position_ == bucket_end_) {
        keep_ = remap_.buckets.own_rows(remap_.first_bucket + bucket_);
        bucket_end_ = remap_.start_of(++bucket_);
        owned_.reset();
      }
      if (entry > keep_ || owned_[entry]) return false;
      owned_[entry] = entry < keep_;
      if (++position_ == bucket_end_ && static_cast<int>(owned_.count()) != keep_) return false;
    }
    return true;
  }

 private:
  const ops::RemapTable& remap_;
  std::int64_t position_ = 0, bucket_ = 0, bucket_end_ = 0;
  int keep_ = 0;
  std::bitset<256> owned_;
};

}  // namespace rowstow::runtime
