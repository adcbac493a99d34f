// Finding the rows of keys. Whether a key is at home, and whether the batch has met it yet, are too
// random for branches, and each read may miss the caches. So a block of ids goes through several
// passes: each prefetches for the next, and lists the ids that need it.
// Highway includes it once for each instruction set, so its guard toggles.

#if defined(ROWSTOW_SIMD_KEYS_HPP) == defined(HWY_TARGET_TOGGLE)
#ifdef ROWSTOW_SIMD_KEYS_HPP
#undef ROWSTOW_SIMD_KEYS_HPP
#else
#define ROWSTOW_SIMD_KEYS_HPP
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <bit>

#include "ops/keys.hpp"

HWY_BEFORE_NAMESPACE();
namespace rowstow::cpu::HWY_NAMESPACE {

// NOLINTBEGIN(misc-definitions-in-headers): only simd.cpp includes it

/// Up to `kIds` neighbouring ids of one hashed shard.
class KeyBlock {
 public:
  static constexpr uint32_t kIds = 512;

  KeyBlock(const ops::FindKeys& op, int s, uint32_t first, uint32_t count)
      : batch_(op.batch),
        table_(op.batch.shards[s].owners),
        shard_(op.batch.lookups.shards[s]),
        given_(op.given + first),
        s_(s),
        first_(first),
        count_(count) {}

  void run() {
    find_homes();
    try_homes();
    search_tags();
    try_tagged();
    if (batch_.sights(s_)) sight();
  }

 private:
  void find_homes() {
    const ops::KeyTable table = table_;
    for (uint32_t i = 0, count = count_; i < count; ++i) {
      const ops::KeyPlace place = table.place_of(given_[i]);
      // A key of another shard is not at home here either, and ends up with `look_up`.
      rows_[i] = table.holds(place) ? place.home : 0;
      hashes_[i] = place.hash;
      __builtin_prefetch(table.entries + rows_[i]);
    }
  }

  /// Gives the id its row of `rows_`, and returns whether that is its key's.
  class Trial {
   public:
    explicit Trial(KeyBlock& block) : block_(block), unseen_(block.unseen_count_) {}
    Trial(const Trial&) = delete;
    Trial& operator=(const Trial&) = delete;
    ~Trial() { block_.unseen_count_ = unseen_; }

    HWY_INLINE bool operator()(uint32_t i) {
      const int64_t row = block_.rows_[i];
      const ops::Sightings seen{ops::load_shared(&entries_[row].seen.word)};
      const bool found =
          static_cast<int>(entries_[row].key == given_[i]) & (seen.word != 0 ? 1 : 0);
      keys_[i] = first_key_ + row;
      addresses_[i] = weights_ + row * row_bytes_;
      block_.unseen_[unseen_] = static_cast<uint16_t>(i);
      unseen_ += static_cast<int>(found) & (seen.last() != now_ ? 1 : 0);
      return found;
    }

   private:
    // Copies, which the stores cannot alias.
    KeyBlock& block_;
    uint32_t unseen_;
    const ops::KeyEntry* entries_ = block_.table_.entries;
    const int64_t* given_ = block_.given_;
    uint64_t* keys_ = block_.batch_.keys.keys + block_.first_;
    const std::byte** addresses_ = block_.batch_.lookups.addresses + block_.first_;
    const std::byte* weights_ = block_.shard_.home.weights;
    int64_t first_key_ = block_.shard_.first_key, row_bytes_ = block_.shard_.row_bytes;
    uint32_t now_ = block_.batch_.now;
  };

  void try_homes() {
    Trial trial(*this);
    uint32_t away = 0;
    for (uint32_t i = 0, count = count_; i < count; ++i) {
      away_[away] = static_cast<uint16_t>(i);
      away += trial(i) ? 0 : 1;
    }
    away_count_ = away;
  }

  static HWY_INLINE uint64_t tagged(const uint8_t* set, uint8_t tag) {
    namespace hn = hwy::HWY_NAMESPACE;
    const hn::CappedTag<uint8_t, kKeyWays> d;
    uint64_t ways = 0;
    for (std::size_t way = 0; way < kKeyWays; way += hn::Lanes(d)) {
      uint64_t bits = 0;
      hn::StoreMaskBits(d, hn::Eq(hn::LoadU(d, set + way), hn::Set(d, tag)),
                        reinterpret_cast<uint8_t*>(&bits));
      ways |= bits << way;
    }
    return ways;
  }

  /// The first row of its two sets with the key's tag is nearly always the key's.
  void search_tags() {
    const ops::KeyTable table = table_;
    int64_t others[kIds];
    for (uint32_t a = 0, count = away_count_; a < count; ++a) {
      const ops::KeyPlace place{rows_[away_[a]], hashes_[away_[a]]};
      others[a] = table.other_set(place);
      __builtin_prefetch(table.tag_at(place.home_set()));
      __builtin_prefetch(table.tag_at(others[a]));
    }
    for (uint32_t a = 0, count = away_count_; a < count; ++a) {
      const ops::KeyPlace place{rows_[away_[a]], hashes_[away_[a]]};
      const int way = std::countr_zero(tagged(table.tag_at(place.home_set()), place.tag()) |
                                       tagged(table.tag_at(others[a]), place.tag()) << kKeyWays);
      const int64_t set = (way & kKeyWays) != 0 ? others[a] : place.home_set();
      rows_[away_[a]] = set + way % kKeyWays;
      __builtin_prefetch(table.entries + rows_[away_[a]]);
    }
  }

  void try_tagged() {
    uint32_t left = 0;
    {
      Trial trial(*this);
      for (uint32_t a = 0, count = away_count_; a < count; ++a) {
        const uint16_t i = away_[left] = away_[a];
        left += trial(i) ? 0 : 1;
      }
    }
    for (uint32_t a = 0; a < left; ++a) {
      const uint32_t id = first_ + away_[a];
      batch_.keys.set(batch_.lookups, id, shard_, batch_.look_up(s_, given_[away_[a]], id));
    }
  }

  void sight() {
    ops::Touch touches[kIds];
    uint32_t touched = 0;
    for (uint32_t u = 0, count = unseen_count_; u < count; ++u) {
      const int64_t row = rows_[unseen_[u]];
      const ops::Sightings before{ops::load_shared(&table_.entries[row].seen.word)};
      if (before.last() != batch_.now) touches[touched++] = batch_.count(s_, false, row, before);
    }
    std::copy_n(touches, touched,
                batch_.log.touches + ops::atomic_add(&batch_.log.totals->touches, touched));
  }

  const ops::KeyBatch& batch_;
  const ops::KeyTable& table_;
  const ops::ShardView& shard_;
  const int64_t* given_;
  int s_;
  uint32_t first_, count_, away_count_ = 0, unseen_count_ = 0;
  int64_t rows_[kIds];
  uint64_t hashes_[kIds];
  /// The ids that are not at home, and those whose entry the batch had not touched. A list is
  /// written one place beyond its end.
  uint16_t away_[kIds + 1], unseen_[kIds + 1];
};

void find_keys(const ops::FindKeys& op, int, int64_t begin, int64_t end) {
  const ops::Lookups& lookups = op.batch.lookups;
  const bool sound = op.batch.fault->kind == ops::FaultKind::kNone;
  for (auto first = static_cast<uint32_t>(begin); first < end;) {
    const ops::SegmentView& segment = op.segments[lookups.uses[first].segment];
    const auto stop = static_cast<uint32_t>(std::min<int64_t>(
        {end, first + KeyBlock::kIds, lookups.offsets[segment.first_bag + segment.samples]}));
    if (sound && lookups.shards[segment.shard].hashed) {
      KeyBlock(op, segment.shard, first, stop - first).run();
    } else {
      for (uint32_t i = first; i < stop; ++i) op(0, i, ops::OnlyLane{});
    }
    first = stop;
  }
}

// NOLINTEND(misc-definitions-in-headers)

}  // namespace rowstow::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
