#pragma once

#include <bitset>
#include <span>

#include "ops/ledger.hpp"

namespace rowstow::runtime {

/// Follows a shard's map in order. Kernels trust it, and a checksum does not show who wrote it.
class MapCheck {
 public:
  explicit MapCheck(const ops::Ledger& ledger) : ledger_(ledger) {}

  /// Whether each row so far has had exactly one owner.
  bool accepts(const std::uint8_t* map, std::int64_t count) {
    for (const std::uint8_t entry : std::span(map, count)) {
      if (position_ == bucket_end_) {
        keep_ = ledger_.buckets.own_rows(ledger_.first_bucket + bucket_);
        bucket_end_ = ledger_.start_of(++bucket_);
        owned_.reset();
      }
      if (entry > keep_ || owned_[entry]) return false;
      owned_[entry] = entry < keep_;
      if (++position_ == bucket_end_ && static_cast<int>(owned_.count()) != keep_) return false;
    }
    return true;
  }

 private:
  const ops::Ledger& ledger_;
  std::int64_t position_ = 0, bucket_ = 0, bucket_end_ = 0;
  int keep_ = 0;
  std::bitset<256> owned_;
};

}  // namespace rowstow::runtime
