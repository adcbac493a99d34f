#pragma once

// On the owner: one de-duplication per batch, which the cache and the update both use.

#include "ops/views.hpp"

namespace rowstow::ops {

/// Device memory for CUB.
struct SortWorkspace {
  void* data;
  Bytes bytes;
};

/// `count` offsets from `count` lengths, starting at 0 and modulo 2^32. Each device has its own.
struct Scan {
  const uint32_t* lengths;
  uint32_t* offsets;
  int64_t count;
  SortWorkspace workspace;
};

/// What the de-duplication sorts.
struct RowKeys {
  uint64_t* keys;
  /// The key and the address of an id that is skipped or refused, whose row is -1.
  uint64_t no_key;
  const std::byte* zero_row;

  ROWSTOW_HOST_DEVICE void set(const Lookups& lookups, uint32_t i, const ShardView& shard,
                               int64_t row) const {
    keys[i] = row < 0 ? no_key : shard.first_key + row;
    lookups.addresses[i] = row < 0 ? zero_row : shard.weights_in(shard.home, row);
  }
};

/// By segment and sample: each received id's key, use and address in its home.
struct DescribeIds {
  Grid grid;
  Lookups lookups;
  const SegmentView* segments;
  const int64_t* rows;
  const float* weights;
  const Fault* fault;
  RowKeys keys;
  /// On a rank with pruned or hashed shards, keeps the ids for its IdMap instead.
  int64_t* positions;
  /// The first received bag from each source; null if the ids have not travelled.
  const uint32_t* received_bags;
  /// That of group 0, and a bound on all ids.
  int first_segment;
  int64_t max_ids;

  /// What all ids of a segment share.
  struct Shared {
    SegmentView segment;
    int index;
    uint32_t first_id, gap;
    uint64_t limit;
  };
  ROWSTOW_HOST_DEVICE Shared shared(int group) const {
    const SegmentView segment = segments[first_segment + group];
    const ShardView& shard = lookups.shards[segment.shard];
    const uint32_t earlier =
        received_bags != nullptr ? lookups.offsets[received_bags[segment.source]] : 0;
    // A sequence's rows count from its feature's first id, or on the wire from its split's. After
    // an aborted exchange `rows` holds whatever was there before.
    return {segment, first_segment + group,
            lookups.offsets[shard.direct ? segment.first_bag : segment.split_first_bag],
            message_start(earlier, segment.source) - earlier,
            static_cast<uint64_t>(fault->kind != FaultKind::kNone ? 0 : shard.positions)};
  }

  /// Describes the ids [first, end) of a bag.
  ROWSTOW_HOST_DEVICE void describe(const Shared& in, uint32_t sample, uint32_t first,
                                    uint32_t end) const {
    const SegmentView& segment = in.segment;
    const ShardView& shard = lookups.shards[segment.shard];
    const uint32_t begin = lookups.offsets[segment.first_bag + sample];
    const uint32_t length = lookups.offsets[segment.first_bag + sample + 1] - begin;
    const float share = segment.mean && length > 0 ? 1.0F / static_cast<float>(length) : 1.0F;
    if (first == begin && !segment.sequence && length > kGradientGroup)
      atomic_max(&lookups.longest->bag, length);
    for (uint32_t i = first; i < end; ++i) {
      const int64_t given = in.limit > 0 ? rows[i + in.gap] : -1;
      const int64_t row = static_cast<uint64_t>(given) < in.limit ? given : -1;
      if (positions != nullptr) {
        positions[i] = shard.hashed ? given : row;
      } else {
        keys.set(lookups, i, shard, row);
      }
      lookups.uses[i] = {segment.sequence ? i - in.first_id : sample, in.index,
                         weights != nullptr ? weights[i + in.gap] * share : share, segment.shard};
    }
  }

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int group, int64_t sample, Lane) const {
    const Shared in = shared(group);
    if (sample >= in.segment.samples) return;
    const uint32_t* bounds = lookups.offsets + in.segment.first_bag + sample;
    describe(in, static_cast<uint32_t>(sample), bounds[0], bounds[1]);
  }
};

/// Fills in `order`, `runs` with an end marker, `run_of`, `window_runs` and `totals->runs`, leaving
/// out ids that have no key, and zeroes the other totals. Each device has its own.
struct Deduplicate {
  Lookups lookups;
  /// The number of ids, and what the host knows it to be at most.
  const uint32_t* count;
  int64_t max_count;
  /// Keys are at most `no_key`, and those of cached shards below `cached_keys`.
  uint64_t no_key, cached_keys;
  /// The keys are in the first; all four are overwritten.
  uint64_t* keys[2];
  uint32_t* positions[2];
  SortWorkspace workspace;
  /// The number of shards if the ids come shard by shard, as from a lone source; else 0.
  int shards_in_order;
};

/// By shard: where its runs lie.
struct CountRuns {
  Grid grid;
  Lookups lookups;
  int cached_shards;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t s, Lane) const {
    const Run* runs = lookups.runs;
    const uint32_t all = lookups.totals->runs;
    const uint32_t first = partition_point(all, [&](uint32_t run) { return runs[run].shard < s; });
    const uint32_t end = partition_point(all, [&](uint32_t run) { return runs[run].shard <= s; });
    lookups.counters[s] = {first, runs[first].begin, runs[end].begin - runs[first].begin,
                           end - first};
    if (s + 1 != cached_shards) return;
    lookups.totals->cached_runs = end;
    lookups.totals->cached_ids = runs[end].begin;
  }
};

/// By run: counts the ranks and the link domains that use its row. Its uses are in the order of
/// their sources, so a search skips all those of one source.
struct CountSources {
  Grid grid;
  Lookups lookups;
  /// The first received bag from each source, and the number of bags.
  const uint32_t* received_bags;
  int ranks, domain_size;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t r, Lane) const {
    const uint32_t end = lookups.runs[r + 1].begin;
    uint32_t position = lookups.runs[r].begin;
    if (end - position == 1) return;
    uint32_t sources = 0, domains = 0;
    for (int domain = -1; position < end; ++sources) {
      const uint32_t* order = lookups.order + position;
      const auto end_of = [&](uint32_t source) {
        return lookups.offsets[received_bags[source + 1]];
      };
      const uint32_t source =
          partition_point(ranks - 1, [&](uint32_t s) { return end_of(s) <= order[0]; });
      const uint32_t last = end_of(source);
      position += partition_point(end - position, [&](uint32_t i) { return order[i] < last; });
      domains += static_cast<int>(source) / domain_size != domain;
      domain = static_cast<int>(source) / domain_size;
    }
    ShardCounters& counts = lookups.counters[lookups.runs[r].shard];
    if (sources > 1) atomic_add(&counts.extra_sources, sources - 1);
    if (domains > 1) atomic_add(&counts.extra_domains, domains - 1);
  }
};

}  // namespace rowstow::ops
