#pragma once

// A GPU's form of the operations in ops/cache.hpp. A set has a way for each lane of a warp.

#include "cuda/row_sums.cuh"

namespace rowstow::ROWSTOW_GPU {

static_assert(kCacheWays == kWarp);

/// Each lane has a run. The warp reads one run's set in each request.
template <class Op>
struct SearchTiles {
  static constexpr int kDepth = 8;
  Op op;

  __device__ int64_t tiles(int) const { return divide_up(items_of(op.grid), kWarp); }

  __device__ void operator()(int, uint32_t tile) const {
    const int64_t r = tile * kWarp + lane_in_warp();
    const bool has_run = r < items_of(op.grid);
    const auto run =
        ops::same_bits<ops::Run>(load_16_bytes(op.lookups.runs + (has_run ? r : tile * kWarp)));
    const ops::ShardView& shard = op.lookups.shards[run.shard];
    const ops::CacheKey key = ops::cache_key(shard, run.row);
    const uint32_t* own_set = shard.tags + key.set * kCacheWays;
    unsigned found = 0;
    for (int first = 0; first < kWarp; first += kDepth) {
      uint32_t tags[kDepth];
#pragma unroll
      for (int i = 0; i < kDepth; ++i) tags[i] = shuffle(own_set, first + i)[lane_in_warp()];
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const unsigned ways = ballot(tags[i] == shuffle(key.tag, first + i));
        if (lane_in_warp() == first + i) found = ways;
      }
    }
    if (has_run)
      op.visit(shard, r, key.set, found != 0 ? key.set * kCacheWays + lowest_bit(found) : -1);
  }
};

/// Each lane has a run. For each that leads, the lanes become the ways of its set, and the way with
/// the k-th highest score takes the k-th miss.
struct ReserveTiles {
  ops::Reserve op;

  __device__ int64_t tiles(int) const { return divide_up(items_of(op.grid), kWarp); }

  __device__ void operator()(int, uint32_t tile) const {
    const int64_t r = tile * kWarp + lane_in_warp();
    const bool leads = r < items_of(op.grid) && op.leads[r];
    struct Set {
      int64_t index;
      int shard;
      uint32_t maybe_in_use;
    } own{};
    if (leads) {
      const ops::Run run = op.lookups.runs[r];
      const ops::ShardView& shard = op.lookups.shards[run.shard];
      const int64_t index = ops::cache_key(shard, run.row).set;
      own = {index, run.shard, op.start_period(shard.sets[index])};
    }
    for (unsigned pending = ballot(leads); pending != 0; pending &= pending - 1) {
      const Set set = shuffle(own, lowest_bit(pending));
      reserve(set.shard, set.index * kCacheWays + lane_in_warp(), set.maybe_in_use);
    }
  }

 private:
  __device__ void reserve(int s, int64_t line, uint32_t maybe_in_use) const {
    const ops::ShardView& shard = op.lookups.shards[s];
    const uint32_t miss = shard.misses[line];
    const uint32_t tag = shard.tags[line];
    const ops::LineUse use = shard.line_uses[line];
    if (miss != 0) shard.misses[line] = 0;
    const uint64_t score = op.eviction_score(tag, use, lane_in_warp());
    int place = 0;
    for (int way = 0; way < kCacheWays; ++way) place += shuffle(score, way) > score ? 1 : 0;
    const uint32_t taken = shuffle(miss, place);
    const bool takes = score != 0 && taken != 0;
    const ops::Move move =
        takes ? op.take(shard, line, tag, use, ~taken, maybe_in_use) : ops::Move{-1};

    const uint32_t moves = count_bits(ballot(takes));
    const uint32_t evictions = count_bits(ballot(takes && tag != 0));
    const uint32_t write_backs = count_bits(ballot(move.victim >= 0));
    const uint32_t first =
        shuffle(lane_in_warp() == 0 ? op.count(s, moves, evictions, write_backs) : 0, 0);
    if (takes) op.moves[first + place] = move;
  }
};

/// The host link bounds the copying of lines, and this many warps keep it busy: 32 blocks. The rest
/// of the GPU is the step's.
inline constexpr int64_t kMoverWarps = 256;

/// Each lane has a line. The warp copies their words as one stream, so narrow rows fill its lanes
/// too, and row-wise state takes one trip over the host link for 32 lines.
template <class Op>
struct MoverTiles {
  static constexpr int kDepth = 2;
  Op op;

  __device__ int64_t tiles(int) const { return divide_up(items_of(op.grid), kWarp); }

  __device__ void operator()(int, uint32_t tile) const {
    const int64_t i = tile * kWarp + lane_in_warp();
    for (int part = 0; part < 2; ++part) {
      Line own{};
      uint32_t bytes = 0;
      if (i < items_of(op.grid)) {
        const ops::LineCopy copy = op.copy_of(i);
        const ops::ShardView& shard = op.lookups.shards[copy.shard];
        const auto at = [&](ops::RowStorage store, int64_t index) -> std::byte* {
          if (index < 0) return nullptr;
          return part == 0 ? shard.weights_in(store, index)
                           : reinterpret_cast<std::byte*>(shard.state_in(store, index));
        };
        own = {at(shard.cache, copy.line), at(shard.home, copy.to_row),
               at(shard.home, copy.from_row)};
        bytes = part == 0 ? shard.row_bytes : 4 * shard.state_floats;
      }
      // Arrays are aligned, so a row is as aligned as its size.
      copy(own, bytes, ballot(bytes % 16 != 0) == 0 ? 16 : ballot(bytes % 4 != 0) == 0 ? 4 : 2);
    }
  }

 private:
  struct Line {
    std::byte *cached, *to, *from;
  };

  __device__ static Words load(const std::byte* from, int size) {
    if (size == 16) return load_16_bytes(from);
    return {{size == 4 ? ops::same_bits<uint32_t>(*reinterpret_cast<const float*>(from))
                       : *reinterpret_cast<const std::uint16_t*>(from)}};
  }
  __device__ static void store(std::byte* to, int size, Words words) {
    if (size == 16) return store_16_bytes(to, words);
    if (size == 4) {
      *reinterpret_cast<float*>(to) = ops::same_bits<float>(words.at[0]);
    } else {
      *reinterpret_cast<std::uint16_t*>(to) = static_cast<std::uint16_t>(words.at[0]);
    }
  }

  /// A lane makes all of its loads before its first store.
  __device__ static void copy(Line own, uint32_t bytes, int size) {
    const Elements elements(bytes / size);
    const uint32_t words = elements.size();
    for (uint32_t first = 0; first < words; first += kDepth * kWarp) {
      Words old[kDepth], fresh[kDepth];
      std::byte *cached[kDepth], *home[kDepth];
#pragma unroll
      for (int k = 0; k < kDepth; ++k) {
        const uint32_t word = first + k * kWarp + lane_in_warp();
        const int item = elements.lane_of(word);
        const Line line = shuffle(own, item);
        const uint32_t offset = (word - elements.span_of(item).start) * size;
        cached[k] = word < words && line.from != nullptr ? line.cached + offset : nullptr;
        home[k] = word < words && line.to != nullptr ? line.to + offset : nullptr;
        if (cached[k] != nullptr) fresh[k] = load(line.from + offset, size);
        if (home[k] != nullptr) old[k] = load(line.cached + offset, size);
      }
#pragma unroll
      for (int k = 0; k < kDepth; ++k) {
        if (home[k] != nullptr) store(home[k], size, old[k]);
        if (cached[k] != nullptr) store(cached[k], size, fresh[k]);
      }
    }
  }
};

template <class Kernel>
void run_by_lane(const Kernel& kernel, Queue queue, int64_t max_warps = INT64_MAX) {
  run_tiles(kernel, std::min(divide_up(kernel.op.grid.items, kWarp), max_warps), 1, queue);
}

inline void run(const ops::MarkLookahead& op, Queue queue) {
  run_by_lane(SearchTiles<ops::MarkLookahead>{op}, queue);
}
inline void run(const ops::Probe& op, Queue queue) {
  run_by_lane(SearchTiles<ops::Probe>{op}, queue);
}
inline void run(const ops::FindLines& op, Queue queue) {
  run_by_lane(SearchTiles<ops::FindLines>{op}, queue);
}
inline void run(const ops::Reserve& op, Queue queue) { run_by_lane(ReserveTiles{op}, queue); }
inline void run(const ops::MoveLines& op, Queue queue) {
  run_by_lane(MoverTiles<ops::MoveLines>{op}, queue, kMoverWarps);
}
inline void run(const ops::FillLate& op, Queue queue) {
  run_by_lane(MoverTiles<ops::FillLate>{op}, queue, kMoverWarps);
}

}  // namespace rowstow::ROWSTOW_GPU
