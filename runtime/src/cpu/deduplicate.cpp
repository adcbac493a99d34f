#include "cpu/deduplicate.hpp"

#include <algorithm>
#include <bit>
#include <numeric>
#include <tuple>
#include <utility>

namespace rowstow::cpu {
namespace {

using std::uint32_t;
using std::uint64_t;

constexpr int kMaxDigitBits = 12;
constexpr uint32_t kMaxDigits = 1 << kMaxDigitBits;
constexpr uint32_t kIdsPerPart = 16384;

struct Entry {
  uint64_t key;
  uint32_t position;
};

uint32_t first_id_of(const ops::Deduplicate& op, std::int64_t shard) {
  return ops::partition_point(*op.count,
                              [&](uint32_t i) { return op.lookups.uses[i].shard < shard; });
}

/// Packs and sorts one shard's keys in place, by their rows alone. These have fewer bits than keys,
/// and fit a nearer cache than all ids do. Returns false if an id has no key, and so is misplaced.
bool sort_shard(const ops::Deduplicate& op, std::int64_t s, int position_bits) {
  const uint32_t begin = first_id_of(op, s);
  const uint32_t end = first_id_of(op, s + 1);
  const ops::ShardView& shard = op.lookups.shards[s];
  const uint64_t first_word = static_cast<uint64_t>(shard.first_key) << position_bits;
  const int row_bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(shard.rows)));
  const int pairs = (row_bits + 2 * kMaxDigitBits - 1) / (2 * kMaxDigitBits);
  const int digit_bits = (row_bits + 2 * pairs - 1) / (2 * pairs);
  const uint32_t mask = (1U << digit_bits) - 1;

  uint64_t* const words = op.keys[0];
  uint64_t* const spare = op.keys[1];
  uint64_t largest = 0;
  // Two digits at a time: one pass counts both, and the words end where they began.
  for (int pair = 0; pair < pairs; ++pair) {
    const int shift = position_bits + 2 * pair * digit_bits;
    const auto low = [=](uint64_t word) { return (word - first_word) >> shift & mask; };
    const auto high = [=](uint64_t word) {
      return (word - first_word) >> shift >> digit_bits & mask;
    };
    uint32_t lows[kMaxDigits], highs[kMaxDigits];
    for (uint32_t* counts : {lows, highs}) std::fill_n(counts, mask + 1, 0);
    for (uint32_t i = begin; i < end; ++i) {
      const uint64_t word = words[i] = pair == 0 ? words[i] << position_bits | i : words[i];
      largest = std::max(largest, word);
      ++lows[low(word)];
      ++highs[high(word)];
    }
    for (uint32_t* counts : {lows, highs})
      std::exclusive_scan(counts, counts + mask + 1, counts, begin);
    for (uint32_t i = begin; i < end; ++i) spare[lows[low(words[i])]++] = words[i];
    for (uint32_t i = begin; i < end; ++i) words[highs[high(spare[i])]++] = spare[i];
  }
  return largest >> position_bits < op.no_key;
}

}  // namespace

Deduplicator::Deduplicator(ThreadPool& pool)
    : pool_(pool), counts_(static_cast<std::size_t>(pool.size()) * kMaxDigits) {}

template <class Body>
void Deduplicator::for_parts(uint32_t count, Body body) {
  pool_.for_ranges(parts_, 1, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t part = first; part < end; ++part) {
      body(part, static_cast<uint32_t>(count * part / parts_),
           static_cast<uint32_t>(count * (part + 1) / parts_));
    }
  });
}

const uint64_t* Deduplicator::sort(const ops::Deduplicate& op, int position_bits) {
  // Shard by shard if each pays for its histograms, and none keeps the other threads waiting.
  const uint32_t count = *op.count;
  const int shards = op.shards_in_order;
  bool apart = shards > 0 && count / shards >= kMaxDigits / 2;
  for (int s = 0; apart && s < shards; ++s) {
    apart = first_id_of(op, s + 1) - first_id_of(op, s) <= count / parts_;
  }
  if (!apart) return sort_together(op, position_bits, /*packed=*/false);
  std::atomic<bool> sorted = true;
  pool_.for_ranges(shards, 1, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t s = first; s < end; ++s) {
      if (!sort_shard(op, s, position_bits)) sorted = false;
    }
  });
  return sorted ? op.keys[0] : sort_together(op, position_bits, /*packed=*/true);
}

const uint64_t* Deduplicator::sort_together(const ops::Deduplicate& op, int position_bits,
                                            bool packed) {
  const uint32_t count = *op.count;
  const int key_bits = static_cast<int>(std::bit_width(op.no_key | 1));
  // Few ids would not pay for clearing a large histogram.
  const int max_bits = std::clamp(position_bits - 2, 6, kMaxDigitBits);
  const int passes = (key_bits + max_bits - 1) / max_bits;
  const int digit_bits = (key_bits + passes - 1) / passes;
  const uint32_t mask = (1U << digit_bits) - 1;

  uint64_t* from = op.keys[0];
  uint64_t* to = op.keys[1];
  for (int pass = 0; pass < passes; ++pass, std::swap(from, to)) {
    const int shift = position_bits + pass * digit_bits;
    for_parts(count, [=, this](std::int64_t part, uint32_t begin, uint32_t end) {
      uint32_t* counts = &counts_[part * kMaxDigits];
      std::fill_n(counts, mask + 1, 0);
      for (uint32_t i = begin; pass == 0 && !packed && i < end; ++i) {
        from[i] = from[i] << position_bits | i;
      }
      for (uint32_t i = begin; i < end; ++i) ++counts[from[i] >> shift & mask];
    });
    uint32_t start = 0;
    for (uint32_t digit = 0; digit <= mask; ++digit) {
      for (int part = 0; part < parts_; ++part) {
        start += std::exchange(counts_[part * kMaxDigits + digit], start);
      }
    }
    for_parts(count, [=, this](std::int64_t part, uint32_t begin, uint32_t end) {
      uint32_t* next = &counts_[part * kMaxDigits];
      const int bits = shift;
      const uint32_t digits = mask;
      for (uint32_t i = begin; i < end; ++i) {
        const uint64_t word = from[i];
        to[next[word >> bits & digits]++] = word;
      }
    });
  }
  return from;
}

template <class Sorted>
void Deduplicator::write_runs(const ops::Deduplicate& op, Sorted sorted) {
  const ops::Lookups lookups = op.lookups;
  const uint32_t count =
      ops::partition_point(*op.count, [&](uint32_t i) { return sorted(i).key < op.no_key; });
  const auto key_before = [=](uint32_t i) { return i == 0 ? ~uint64_t{0} : sorted(i - 1).key; };
  counts_[0] = 0;
  for_parts(count, [=, this](std::int64_t part, uint32_t begin, uint32_t end) {
    if (part + 1 == parts_) return;
    uint32_t heads = 0;
    for (uint32_t i = begin; i < end; ++i) heads += sorted(i).key != key_before(i);
    counts_[part + 1] = heads;
  });
  std::partial_sum(counts_.begin(), counts_.begin() + parts_, counts_.begin());

  for_parts(count, [=, this](std::int64_t part, uint32_t begin, uint32_t end) {
    uint32_t runs = counts_[part];
    uint64_t last = key_before(begin);
    for (uint32_t i = begin; i < end;) {
      const int s = lookups.uses[sorted(i).position].shard;
      const auto first_key = static_cast<uint64_t>(lookups.shards[s].first_key);
      const uint64_t end_key = first_key + lookups.shards[s].rows;
      const bool cached = first_key < op.cached_keys;
      // Whether a key is new is too random for a branch, so a repeat writes here instead.
      ops::Run ignored;
      ops::Run* const targets[2] = {&ignored, lookups.runs};
      for (; i < end && sorted(i).key < end_key; ++i) {
        const Entry entry = sorted(i);
        const uint32_t head = entry.key != last;
        targets[head][runs * head] = {static_cast<std::int64_t>(entry.key - first_key), i, s};
        runs += head;
        last = entry.key;
        lookups.order[i] = entry.position;
        if (cached) lookups.run_of[i] = runs - 1;
      }
    }
    if (part + 1 < parts_) return;
    lookups.runs[runs] = {0, count, -1};
    *lookups.totals = {runs};
  });
  // A window has at most kGradientGroup runs, so each search starts near its answer.
  for (uint32_t window = 0, run = 0; window * kGradientGroup < count; ++window) {
    const uint32_t candidates = std::min<uint32_t>(lookups.totals->runs - run - 1, kGradientGroup);
    run += ops::partition_point(candidates, [&](uint32_t later) {
      return lookups.runs[run + later + 1].begin <= window * kGradientGroup;
    });
    lookups.window_runs[window] = run;
  }
}

void Deduplicator::run(const ops::Deduplicate& op) {
  const uint32_t count = *op.count;
  parts_ = static_cast<int>(std::clamp<uint32_t>(count / kIdsPerPart, 1, pool_.size()));
  const int position_bits = static_cast<int>(std::bit_width(count));
  if (static_cast<int>(std::bit_width(op.no_key)) + position_bits < 64) {
    const uint64_t* words = sort(op, position_bits);
    const uint64_t mask = (uint64_t{1} << position_bits) - 1;
    return write_runs(op, [=](uint32_t i) {
      return Entry{words[i] >> position_bits, static_cast<uint32_t>(words[i] & mask)};
    });
  }
  const uint64_t* keys = op.keys[0];
  uint32_t* positions = op.positions[0];
  std::iota(positions, positions + count, 0);
  std::sort(positions, positions + count,
            [=](uint32_t a, uint32_t b) { return std::tie(keys[a], a) < std::tie(keys[b], b); });
  write_runs(op, [=](uint32_t i) { return Entry{keys[positions[i]], positions[i]}; });
}

}  // namespace rowstow::cpu
