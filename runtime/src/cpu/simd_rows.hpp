// Sums and conversions of rows, which both passes use.
// Highway includes it once for each instruction set, so its guard toggles.

#if defined(ROWSTOW_SIMD_ROWS_HPP) == defined(HWY_TARGET_TOGGLE)
#ifdef ROWSTOW_SIMD_ROWS_HPP
#undef ROWSTOW_SIMD_ROWS_HPP
#else
#define ROWSTOW_SIMD_ROWS_HPP
#endif

#include <hwy/highway.h>

#include <algorithm>

#include "ops/rows_exchange.hpp"

HWY_BEFORE_NAMESPACE();
namespace rowstow::cpu::HWY_NAMESPACE {

// NOLINTBEGIN(misc-definitions-in-headers): only simd.cpp includes it

namespace hn = hwy::HWY_NAMESPACE;
using enum DataType;
using std::int64_t;
using std::uint32_t;

/// Rows are worked on in pieces of this many columns, which stay in the first cache.
constexpr int kBlock = 512;
constexpr int kCacheLine = 64;
/// Where Highway converts halves in hardware. Its software conversion loses infinities.
constexpr bool kConvertsHalves = HWY_TARGET <= HWY_AVX2 || HWY_TARGET == HWY_NEON;

HWY_INLINE void prefetch(const void* data, int bytes) {
  for (int offset = 0; offset < bytes; offset += kCacheLine) {
    __builtin_prefetch(static_cast<const char*>(data) + offset);
  }
}

/// How much of a row is asked for early; the hardware follows the rest.
HWY_INLINE int leading_bytes(int bytes) { return std::min(bytes, 16 * kCacheLine); }

struct Term {
  const void* row;
  float scale;
};

/// The table rows of received ids.
struct Rows {
  Rows(const ops::Lookups& lookups, int row_bytes, uint32_t end)
      : addresses(lookups.addresses),
        uses(lookups.uses),
        bytes(leading_bytes(row_bytes)),
        ahead(bytes > 256 ? 12 : 32),
        last(end - 1) {}

  HWY_INLINE Term operator[](uint32_t i) const { return {addresses[i], uses[i].scale}; }
  HWY_INLINE void expect(uint32_t i) const {
    prefetch(addresses[std::min(i + ahead, last)], bytes);
  }

  const std::byte* const* addresses;
  const ops::Use* uses;
  int bytes;
  uint32_t ahead, last;
};

/// The gradient rows of sorted positions.
struct Gradients {
  Gradients(const ops::Lookups& lookups, const ops::ShardView& shard, ops::Matrices matrices)
      : segments(matrices.segments),
        uses(lookups.uses),
        order(lookups.order),
        bytes(leading_bytes(shard.columns * size_of(shard.gradient_type))) {
    const ops::ShardCounters& counts = lookups.counters[&shard - lookups.shards];
    last = counts.first_position + counts.lookups - 1;
  }

  HWY_INLINE Term operator[](uint32_t position) const {
    const ops::Use& use = uses[order[position]];
    return {segments[use.segment][use.row], use.scale};
  }
  HWY_INLINE void expect(uint32_t position) const { expect(position, 0, bytes); }
  HWY_INLINE void expect(uint32_t position, int offset, int length) const {
    __builtin_prefetch(&uses[order[std::min(position + 32, last)]]);
    prefetch(static_cast<const std::byte*>((*this)[std::min(position + 12, last)].row) + offset,
             length);
  }

  const ops::Rows* segments;
  const ops::Use* uses;
  const uint32_t* order;
  int bytes;
  uint32_t last;
};

template <DataType kType, class D>
HWY_INLINE hn::Vec<D> load(D d, const void* row, int column) {
  if constexpr (hn::MaxLanes(D{}) == 1) {
    return hn::Set(d, ops::load(row, kType, column));
  } else if constexpr (kType == kFp32) {
    return hn::LoadU(d, static_cast<const float*>(row) + column);
  } else if constexpr (kType == kFp16) {
    return hn::PromoteTo(d, hn::LoadU(hn::Rebind<hwy::float16_t, D>{},
                                      static_cast<const hwy::float16_t*>(row) + column));
  } else {
    static_assert(kType == kBf16);
    const auto bits =
        hn::LoadU(hn::Rebind<uint16_t, D>{}, static_cast<const uint16_t*>(row) + column);
    return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(hn::Rebind<uint32_t, D>{}, bits)));
  }
}

/// Sums the terms over as many tiles of kVectors vectors as fit before `stop`.
template <int kVectors, DataType kType, class D, class Terms>
HWY_INLINE void sum_tiles(D d, const Terms& terms, uint32_t begin, uint32_t end, int& column,
                          int stop, float*& sums) {
  constexpr int kLanes = static_cast<int>(hn::MaxLanes(D{}));
  for (; column + kVectors * kLanes <= stop; column += kVectors * kLanes) {
    hn::Vec<D> tile[kVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) tile[v] = hn::Zero(d);
    for (uint32_t i = begin; i < end; ++i) {
      if (column == 0) terms.expect(i);
      const Term term = terms[i];
      const hn::Vec<D> scale = hn::Set(d, term.scale);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        tile[v] = hn::Add(tile[v], hn::Mul(load<kType>(d, term.row, column + v * kLanes), scale));
      }
    }
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v, sums += kLanes) hn::StoreU(tile[v], d, sums);
  }
}

template <DataType kType, class Terms>
HWY_INLINE void sum_as(const Terms& terms, uint32_t begin, uint32_t end, int column, int stop,
                       float* sums) {
  if constexpr (kType != kFp16 || kConvertsHalves) {
    const hn::ScalableTag<float> d;
    sum_tiles<8, kType>(d, terms, begin, end, column, stop, sums);
    if (column == stop) return;
    sum_tiles<4, kType>(d, terms, begin, end, column, stop, sums);
    sum_tiles<2, kType>(d, terms, begin, end, column, stop, sums);
    if (column == stop) return;
    sum_tiles<1, kType>(d, terms, begin, end, column, stop, sums);
    sum_tiles<1, kType>(hn::CappedTag<float, 4>{}, terms, begin, end, column, stop, sums);
  }
  sum_tiles<1, kType>(hn::CappedTag<float, 1>{}, terms, begin, end, column, stop, sums);
}

/// Σ scale × row over the terms [begin, end), for the columns [first, stop).
template <class Terms>
HWY_NOINLINE void sum(DataType type, const Terms& shared, uint32_t begin, uint32_t end, int first,
                      int stop, float* sums) {
  const Terms terms = shared;  // a copy, which the stores cannot alias
  ops::with_type(type, [&](auto format) HWY_ATTR {
    sum_as<decltype(format)::kType>(terms, begin, end, first, stop, sums);
  });
}

/// Adds some columns of a long bag's or run's rest to the sums of its first group.
HWY_INLINE void add_rest(const float* HWY_RESTRICT rest, int count, float* HWY_RESTRICT sums) {
  for (int i = 0; i < count; ++i) sums[i] += rest[i];
}

/// One level of the trees of ops/groups.hpp. `sum_terms(node, shard)` adds a node of level 0.
template <class Op, class SumTerms>
HWY_INLINE void sum_level(const Op& op, const ops::ShardView* shards, int64_t begin, int64_t end,
                          SumTerms sum_terms) {
  for (int64_t window = op.is_needed() ? begin : end; window < end; ++window) {
    const ops::Node node = op.node(window);
    if (node.sum == nullptr) continue;
    const ops::ShardView& shard = shards[node.terms.shard];
    if (op.level == 0) sum_terms(node, shard);
    for (uint32_t child = 1; op.level > 0 && child < node.terms.end; ++child) {
      add_rest(node.sum + child * node.stride, shard.columns, node.sum);
    }
  }
}

// The loops below are left to the compiler's vectoriser, so that they can use the same element
// functions as the GPU.

HWY_NOINLINE void widen(const void* row, DataType type, int count, float* HWY_RESTRICT values) {
  ops::with_type(type, [=](auto format) HWY_ATTR {
    const auto* HWY_RESTRICT bits = static_cast<const typename decltype(format)::Bits*>(row);
    for (int i = 0; i < count; ++i) values[i] = format.widen(bits[i]);
  });
}

HWY_NOINLINE void narrow(const float* HWY_RESTRICT values, DataType type, int count, void* row) {
  ops::with_type(type, [=](auto format) HWY_ATTR {
    auto* HWY_RESTRICT bits = static_cast<typename decltype(format)::Bits*>(row);
    for (int i = 0; i < count; ++i) bits[i] = format.narrow(values[i]);
  });
}

HWY_NOINLINE void narrow_at_random(const float* HWY_RESTRICT values, DataType type, int count,
                                   std::uint64_t key, int first, void* row) {
  ops::with_type(type, [=](auto format) HWY_ATTR {
    auto* HWY_RESTRICT bits = static_cast<typename decltype(format)::Bits*>(row);
    for (int i = 0; i < count; ++i) bits[i] = format.narrow(values[i], ops::noise(key, first + i));
  });
}

// NOLINTEND(misc-definitions-in-headers)

}  // namespace rowstow::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
