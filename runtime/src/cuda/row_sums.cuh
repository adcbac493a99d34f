#pragma once

// How a warp adds up the rows of a tile's items, such as bags, with all of its lanes loading.
//
// Each lane first finds the terms of one item, so that those dependent loads are made 32 at a time.
// The warp then takes the items in *rounds*. Rows of 16 columns need 4 lanes, so a round has 8
// items, each with a *team* of 4 lanes. Whichever items the round's terms belong to, the teams load
// them 8 at a time, and each team picks up its own by shuffles, in order. So a long item beside
// short ones leaves no lane idle, and every sum has the order of ops/groups.hpp.

#include "cuda/launch.cuh"

namespace rowstow::ROWSTOW_GPU {

/// Some columns of the rows of one shard, as a lane sees them.
struct Columns {
  DataType type;
  /// Whether its four columns are whole and aligned.
  bool packed;
  int first;
  /// To the end of the row; 0 or less if the lane has none.
  int left;

  /// Only asks for them, so that several loads can be under way.
  __device__ Words load(const void* row) const {
    Words words{};
    if (row == nullptr || left <= 0) return words;
    const std::byte* from = static_cast<const std::byte*>(row) + first * size_of(type);
    if (packed) return size_of(type) == 4 ? load_16_bytes(from) : load_8_bytes(from);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i >= left) continue;
      if (size_of(type) == 4) {
        words.at[i] = ops::same_bits<uint32_t>(reinterpret_cast<const float*>(from)[i]);
      } else {
        words.at[i / 2] |= uint32_t{reinterpret_cast<const std::uint16_t*>(from)[i]}
                           << (i % 2 * 16);
      }
    }
    return words;
  }

  __device__ ops::Vec4 widen(Words words) const {
    return ops::with_type(type, [&](auto format) {
      using Bits = typename decltype(format)::Bits;
      ops::Vec4 values;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (sizeof(Bits) == 4) {
          values.at[i] = format.widen(ops::same_bits<Bits>(words.at[i]));
        } else {
          values.at[i] = format.widen(static_cast<Bits>(words.at[i / 2] >> (i % 2 * 16)));
        }
      }
      return values;
    });
  }

  /// `narrow(format, i)` gives the bits of column i.
  template <class Narrow>
  __device__ void store_as(void* row, Narrow narrow) const {
    if (row == nullptr || left <= 0) return;
    ops::with_type(type, [&](auto format) {
      using Bits = typename decltype(format)::Bits;
      Bits* to = static_cast<Bits*>(row) + first;
      ops::Stored4<decltype(format)> bits;
#pragma unroll
      for (int i = 0; i < 4; ++i) bits.at[i] = narrow(format, i);
      if (left < 4 || reinterpret_cast<std::uintptr_t>(to) % sizeof bits != 0)
        return ops::store_four(to, bits, left);
      Words words{};
      memcpy(&words, &bits, sizeof bits);
      sizeof(Bits) == 4 ? store_16_bytes(to, words) : store_8_bytes(to, words);
    });
  }
  __device__ void store(void* row, ops::Vec4 values) const {
    store_as(row, [&](auto format, int i) { return format.narrow(values.at[i]); });
  }

  __device__ Columns as(DataType other, bool is_packed) const {
    return {other, is_packed, first, left};
  }
};

/// The lanes of a warp, in teams for rows of one width.
struct Teams {
  int bits;

  __device__ int count() const { return kWarp >> bits; }
  __device__ int own() const { return lane_in_warp() >> bits; }
  __device__ WarpLane lane() const { return {lane_in_warp() & ((1 << bits) - 1), 1 << bits}; }
  /// The columns that a team covers at once.
  __device__ int stride() const { return 4 << bits; }
  __device__ Columns columns(DataType type, bool packed, int start, int end) const {
    const int first = start + 4 * lane().index;
    return {type, packed, first, end - first};
  }
};

/// The items of a tile from `first`, one for each team, as far as `end`.
struct Round {
  Teams teams;
  int first, end;

  __device__ bool has_item() const { return first + teams.own() < end; }
  template <class Value, class Name>
  __device__ Value of_item(const LaneValues<Value, Name>& values) const {
    const Value found = values.of(first + teams.own());
    return has_item() ? found : Value{};
  }
};

/// Calls `visit(shard, first, end)` for each stretch of lanes with one shard. Lanes without an item
/// have shard -1.
template <class Visit>
__device__ void for_shards(int own, Visit visit) {
  LaneValues<int, struct Shards> shards;
  shards.set(own);
  for (int end = 0;;) {
    const unsigned pending = ballot(shards.own() >= 0 && lane_in_warp() >= end);
    if (pending == 0) return;
    const int first = lowest_bit(pending);
    const int shard = shards.of(first);
    const unsigned others = ballot(shards.own() != shard) & pending;
    end = ops::bit_width(others != 0 ? pending & ((others & -others) - 1) : pending);
    visit(shard, first, end);
  }
}

struct alignas(16) Term {
  const std::byte* row;
  float scale;
};

/// Numbers the elements of the lanes' items through, as one stream.
class Elements {
 public:
  struct alignas(8) Span {
    uint32_t start, end;
  };

  __device__ explicit Elements(uint32_t count) {
    const uint32_t end = WarpLane{lane_in_warp(), kWarp}.running_sum(count);
    spans_.set({end - count, end});
  }
  __device__ Span span_of(int lane) const { return spans_.of(lane); }
  __device__ uint32_t size() const { return span_of(kWarp - 1).end; }
  /// The lane whose item holds this element.
  __device__ int lane_of(uint32_t element) const {
    int lane = 0;
#pragma unroll
    for (int step = kWarp / 2; step > 0; step /= 2)
      lane += span_of(lane + step - 1).end <= element ? step : 0;
    return lane;
  }

 private:
  LaneValues<Span, Elements> spans_;
};

/// `TermOf` gives the Term at a position, and is told the lane of its item. The whole warp calls
/// it, with `wanted` false where there is none. `kDepth` loads are under way at once.
template <class TermOf, int kDepth = 4>
class RowSums {
 public:
  /// This lane's item has `count` terms from position `begin`.
  __device__ RowSums(uint32_t begin, uint32_t count, TermOf term_of)
      : elements_(count), term_of_(term_of) {
    begins_.set(begin);
  }

  /// Over the terms of this team's item.
  __device__ ops::Vec4 sum(Round round, Columns columns) {
    const int teams = round.teams.count();
    const uint32_t end = elements_.span_of(ops::min(round.first + teams, round.end) - 1).end;
    const uint32_t step = ops::min(teams * kDepth, kWarp);
    ops::Vec4 total{};
    for (uint32_t at = elements_.span_of(round.first).start; at < end; at += step) {
      const uint32_t count = ops::min(end - at, step);
      if (at < base_ || at + count > base_ + kWarp) find_terms(at);
      const auto lane = static_cast<int>(at - base_) + round.teams.own();
      Words loaded[kDepth];
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const std::byte* row = terms_.of(lane + i * teams).row;
        loaded[i] = columns.load(
            static_cast<uint32_t>(i * teams + round.teams.own()) < count ? row : nullptr);
      }
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        if (static_cast<uint32_t>(i * teams) >= count) break;
        add(total, columns.widen(loaded[i]) * terms_.of(lane + i * teams).scale, round,
            at + i * teams);
      }
    }
    return total;
  }

 private:
  __device__ void find_terms(uint32_t first) {
    base_ = first;
    const uint32_t element = first + lane_in_warp();
    const int item = elements_.lane_of(element);
    const uint32_t position = begins_.of(item) + (element - elements_.span_of(item).start);
    terms_.set(term_of_(position, item, element < elements_.size()));
  }

  /// Team k holds element `first + k`.
  __device__ void add(ops::Vec4& total, ops::Vec4 held, Round round, uint32_t first) const {
    const Teams teams = round.teams;
    if (teams.count() == 1) {
      total = total + held;
      return;
    }
    const Elements::Span own = elements_.span_of(round.first + teams.own());
    const uint32_t stop = round.has_item() ? ops::min(own.end, first + teams.count()) : 0;
    for (uint32_t element = ops::max(own.start, first); ballot(element < stop) != 0; ++element) {
      const ops::Vec4 term =
          shuffle(held, static_cast<int>((element - first) << teams.bits) | teams.lane().index);
      if (element < stop) total = total + term;
    }
  }

  Elements elements_;
  LaneValues<uint32_t, struct Begins> begins_;
  TermOf term_of_;
  /// The terms of the 32 elements from `base_`.
  LaneValues<Term, struct Terms> terms_;
  uint32_t base_ = ~0U / 2;
};

/// A first group's sum plus the rest, where the item has one.
__device__ inline ops::Vec4 with_rest(ops::Vec4 sum, const float* rest, Columns columns) {
  const Columns floats = columns.as(
      DataType::kFp32, columns.first % 4 == 0 && (columns.first + columns.left) % 4 == 0);
  return rest != nullptr ? sum + floats.widen(floats.load(rest)) : sum;
}

/// One level of the trees of ops/groups.hpp. At level 0 a window has many terms, and is a tile by
/// itself; above it, few windows have any. `Leaves` gives the terms and the format of level 0.
template <class Op, class Leaves>
struct GroupTiles {
  Op op;

  __device__ int windows() const { return op.level == 0 ? 1 : kWarp; }
  __device__ int64_t tiles(int) const {
    return op.is_needed() ? divide_up(op.grid.items, windows()) : 0;
  }

  __device__ void operator()(int, uint32_t tile) const {
    const bool leaves = op.level == 0;
    ops::Node node = op.node(leaves ? tile : tile * kWarp + lane_in_warp());
    if (leaves && lane_in_warp() > 0) node = {};
    if (ballot(node.sum != nullptr) == 0) return;
    const Leaves terms{op};
    LaneValues<float*, struct Targets> targets;
    LaneValues<int64_t, struct Strides> strides;
    targets.set(node.sum);
    strides.set(node.stride);
    RowSums sums(node.terms.begin, node.terms.end - node.terms.begin,
                 [&](uint32_t position, int item, bool wanted) {
                   if (leaves) return terms(position, item, wanted);
                   const float* child =
                       targets.of(item) + strides.of(item) * (wanted ? position : 0);
                   return Term{reinterpret_cast<const std::byte*>(child), 1};
                 });
    for_shards(node.sum != nullptr ? node.terms.shard : -1, [&](int s, int first, int end) {
      const ops::ShardView& shard = terms.shard(s);
      const int width = shard.columns;
      const Teams teams{ops::lane_bits_for(width)};
      const DataType type = leaves ? terms.type(shard) : DataType::kFp32;
      const bool packed = leaves ? terms.packed(shard) : width % 4 == 0;
      for (Round round{teams, first, end}; round.first < end; round.first += teams.count()) {
        for (int start = 0; start < width; start += teams.stride()) {
          const Columns columns = teams.columns(type, packed, start, width);
          const ops::Vec4 sum = sums.sum(round, columns);
          if (!leaves) sync_warp();  // the sum replaces its first child, which another team read
          columns.as(DataType::kFp32, true).store(round.of_item(targets), sum);
        }
      }
    });
  }
};

}  // namespace rowstow::ROWSTOW_GPU
