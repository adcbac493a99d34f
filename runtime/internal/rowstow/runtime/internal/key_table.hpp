#pragma once

// Which key owns each row of a hashed table. Checkpoints depend on where a key may lie.
//
// Rows are cut into *buckets*, and buckets into *sets* of kKeyWays rows. A key's hash gives it a
// *home* row, and one other set of the same bucket. It lies in its home's set or in that other one.
// Shards are cut between buckets, so a key has the same row under every plan.

#include "rowstow/runtime/internal/numbers.hpp"
#include "rowstow/spec/capacity.hpp"

namespace rowstow::ops {

/// How a key has been sighted. One word, so that threads can read and write it whole.
struct Sightings {
  static constexpr uint32_t kMost = INT32_MAX;
  uint64_t word;

  ROWSTOW_HOST_DEVICE static Sightings of(uint32_t count, uint32_t last) {
    return {uint64_t{count} << 32 | last};
  }
  /// 0 if the row has no owner.
  ROWSTOW_HOST_DEVICE uint32_t count() const { return static_cast<uint32_t>(word >> 32); }
  /// The number of the last batch that held the key, modulo 2^32.
  ROWSTOW_HOST_DEVICE uint32_t last() const { return static_cast<uint32_t>(word); }
};

struct alignas(16) KeyEntry {
  int64_t key;
  Sightings seen;
};

/// Where a key may lie, in rows of a KeyTable.
struct KeyPlace {
  int64_t home;
  uint64_t hash;

  ROWSTOW_HOST_DEVICE int64_t home_set() const { return home & ~int64_t{kKeyWays - 1}; }
  /// Never 0, which marks a free row.
  ROWSTOW_HOST_DEVICE uint8_t tag() const { return max<uint8_t>(static_cast<uint8_t>(hash), 1); }
};

/// Some whole buckets of one table. A set is known by its first row.
struct KeyTable {
  KeyEntry* entries;
  /// A byte for each row, up to a whole set: a search reads only the entries with its key's tag.
  uint64_t* tags;
  int64_t first_row, rows, capacity;
  uint64_t salt;
  int64_t bucket_rows;

  ROWSTOW_HOST_DEVICE KeyPlace place_of(int64_t key) const {
    const uint64_t hash = hash_key(key, salt);
    return {static_cast<int64_t>(high_product(hash, capacity)) - first_row, hash};
  }
  ROWSTOW_HOST_DEVICE bool holds(KeyPlace place) const {
    return static_cast<uint64_t>(place.home) < static_cast<uint64_t>(rows);
  }
  /// The home's own, if its bucket has no other.
  ROWSTOW_HOST_DEVICE int64_t other_set(KeyPlace place) const {
    const int64_t bucket = place.home & -bucket_rows;
    const auto sets =
        static_cast<uint32_t>(min(bucket_rows, rows - bucket) + kKeyWays - 1) / kKeyWays;
    const uint32_t further = 1 + ((place.hash >> 8 & 0xFFFF) * (sets - 1) >> 16);
    const uint32_t set = static_cast<uint32_t>(place.home - bucket) / kKeyWays + further;
    return bucket + int64_t{set < sets ? set : set - sets} * kKeyWays;
  }

  /// A bit for each row of the set that has this tag.
  ROWSTOW_HOST_DEVICE uint32_t tagged(int64_t set, uint8_t tag) const {
    constexpr uint64_t kOnes = 0x0101010101010101, kLow = 0x7F * kOnes;
    uint32_t ways = 0;
    for (int word = 0; word < kKeyWays / 8; ++word) {
      const uint64_t differs = tags[set / 8 + word] ^ tag * kOnes;
      const uint64_t equal = ~(((differs & kLow) + kLow) | differs | kLow);
      // The product gathers the bytes' top bits in its last byte.
      ways |= static_cast<uint32_t>((equal >> 7) * 0x0102040810204080 >> 56) << 8 * word;
    }
    return ways;
  }
  ROWSTOW_HOST_DEVICE int ways_of(int64_t set) const {
    return static_cast<int>(min<int64_t>(kKeyWays, rows - set));
  }
  ROWSTOW_HOST_DEVICE uint32_t free_ways(int64_t set) const {
    return tagged(set, 0) & ~0U >> (kKeyWays - ways_of(set));
  }

  ROWSTOW_HOST_DEVICE bool is_at_home(int64_t key, KeyPlace place) const {
    const KeyEntry& entry = entries[place.home];
    return entry.key == key && load_shared(&entry.seen.word) != 0;
  }
  /// The key's row, or -1.
  ROWSTOW_HOST_DEVICE int64_t find(int64_t key, KeyPlace place) const {
    if (is_at_home(key, place)) return place.home;
    const int64_t row = find_in(place.home_set(), key, place.tag());
    return row >= 0 ? row : find_in(other_set(place), key, place.tag());
  }
  /// Its home if that is free; else the first free row of the set that has more; else -1.
  ROWSTOW_HOST_DEVICE int64_t free_row(KeyPlace place) const {
    const uint32_t own = free_ways(place.home_set());
    if ((own >> (place.home - place.home_set()) & 1) != 0) return place.home;
    const int64_t other = other_set(place);
    const uint32_t others = free_ways(other);
    if (set_bits(others) > set_bits(own)) return other + first_bit(others);
    return own != 0 ? place.home_set() + first_bit(own) : -1;
  }

  ROWSTOW_HOST_DEVICE void put(int64_t row, KeyEntry entry) const {
    entries[row] = entry;
    *tag_at(row) = entry.seen.word != 0 ? place_of(entry.key).tag() : 0;
  }
  ROWSTOW_HOST_DEVICE uint8_t* tag_at(int64_t row) const {
    return reinterpret_cast<uint8_t*>(tags) + row;
  }

 private:
  ROWSTOW_HOST_DEVICE int64_t find_in(int64_t set, int64_t key, uint8_t tag) const {
    for (uint32_t ways = tagged(set, tag); ways != 0; ways &= ways - 1) {
      if (entries[set + first_bit(ways)].key == key) return set + first_bit(ways);
    }
    return -1;
  }
};

}  // namespace rowstow::ops
