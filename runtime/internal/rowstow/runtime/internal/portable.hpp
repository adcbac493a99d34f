#pragma once

// What lets one source run as a CUDA kernel and as a loop on the CPU.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__CUDACC__)
#define ROWSTOW_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define ROWSTOW_HOST_DEVICE [[gnu::always_inline]] inline
#endif

namespace rowstow::ops {

using std::int32_t;
using std::int64_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

/// An operation is called as `(group, item, lane)` for every group and item, in any order.
struct Grid {
  int64_t items = 0;
  int groups = 1;
  /// How many threads could share an item. A GPU rounds it up to a power of two, at most a warp.
  int64_t lanes = 1;
  /// If set, a count in device memory that is at most `items`, and replaces it.
  const uint32_t* count = nullptr;
};

/// The one thread that works on an item on the CPU. A GPU's lane has the same members.
struct OnlyLane {
  static constexpr int index = 0;
  static constexpr int count = 1;
  /// The sum over the item's lanes. Operations that use it set `kWarpCooperative`, and are also
  /// called with item -1 in lanes that have no work, since the whole warp must take part.
  static float sum(float value) { return value; }
  /// The sum over the lanes up to and including this one.
  static int64_t running_sum(int64_t value) { return value; }
  /// The value of the item's last lane.
  static int64_t last(int64_t value) { return value; }
};

template <class Value>
ROWSTOW_HOST_DEVICE Value min(Value a, Value b) {
  return b < a ? b : a;
}

template <class Value>
ROWSTOW_HOST_DEVICE Value max(Value a, Value b) {
  return a < b ? b : a;
}

/// Of a value that is not 0.
ROWSTOW_HOST_DEVICE int bit_width(uint64_t value) {
#if defined(__CUDA_ARCH__)
  return 64 - __clzll(static_cast<long long>(value));
#else
  return 64 - __builtin_clzll(value);
#endif
}

ROWSTOW_HOST_DEVICE int set_bits(uint32_t bits) {
#if defined(__CUDA_ARCH__)
  return __popc(bits);
#else
  return __builtin_popcount(bits);
#endif
}

/// The index of the lowest set bit, of bits that are not all 0.
ROWSTOW_HOST_DEVICE int first_bit(uint32_t bits) { return bit_width(bits & (0U - bits)) - 1; }

/// The upper half of the product: a hash scaled to a range.
ROWSTOW_HOST_DEVICE uint64_t high_product(uint64_t a, uint64_t b) {
#if defined(__CUDA_ARCH__)
  return __umul64hi(a, b);
#else
  return static_cast<uint64_t>(static_cast<__uint128_t>(a) * b >> 64);
#endif
}

/// For a word that several threads may set to the same value.
template <class Word>
ROWSTOW_HOST_DEVICE Word load_shared(const Word* word) {
#if defined(__CUDA_ARCH__)
  return *word;
#else
  return __atomic_load_n(word, __ATOMIC_RELAXED);
#endif
}

template <class Word>
ROWSTOW_HOST_DEVICE void store_shared(Word* word, Word value) {
#if defined(__CUDA_ARCH__)
  *word = value;
#else
  __atomic_store_n(word, value, __ATOMIC_RELAXED);
#endif
}

// Relaxed atomics, which return the old value.

ROWSTOW_HOST_DEVICE uint32_t atomic_exchange(uint32_t* target, uint32_t value) {
#if defined(__CUDA_ARCH__)
  return atomicExch(target, value);
#else
  return __atomic_exchange_n(target, value, __ATOMIC_RELAXED);
#endif
}

/// Changes the target only if it is 0.
ROWSTOW_HOST_DEVICE uint32_t atomic_claim(uint32_t* target, uint32_t value) {
#if defined(__CUDA_ARCH__)
  return atomicCAS(target, 0U, value);
#else
  uint32_t seen = 0;
  __atomic_compare_exchange_n(target, &seen, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return seen;
#endif
}

ROWSTOW_HOST_DEVICE uint32_t atomic_add(uint32_t* target, uint32_t value) {
#if defined(__CUDA_ARCH__)
  return atomicAdd(target, value);
#else
  return __atomic_fetch_add(target, value, __ATOMIC_RELAXED);
#endif
}

ROWSTOW_HOST_DEVICE uint64_t atomic_add(uint64_t* target, uint64_t value) {
#if defined(__CUDA_ARCH__)
  return atomicAdd(reinterpret_cast<unsigned long long*>(target), value);
#else
  return __atomic_fetch_add(target, value, __ATOMIC_RELAXED);
#endif
}

ROWSTOW_HOST_DEVICE uint32_t atomic_or(uint32_t* target, uint32_t bits) {
#if defined(__CUDA_ARCH__)
  return atomicOr(target, bits);
#else
  return __atomic_fetch_or(target, bits, __ATOMIC_RELAXED);
#endif
}

template <class Unsigned>
ROWSTOW_HOST_DEVICE Unsigned atomic_max(Unsigned* target, Unsigned value) {
#if defined(__CUDA_ARCH__)
  using Native = std::conditional_t<sizeof(Unsigned) == 8, unsigned long long, unsigned>;
  return atomicMax(reinterpret_cast<Native*>(target), Native{value});
#else
  Unsigned seen = __atomic_load_n(target, __ATOMIC_RELAXED);
  while (seen < value && !__atomic_compare_exchange_n(target, &seen, value, true, __ATOMIC_RELAXED,
                                                      __ATOMIC_RELAXED)) {
  }
  return seen;
#endif
}

template <class Unsigned>
ROWSTOW_HOST_DEVICE Unsigned atomic_min(Unsigned* target, Unsigned value) {
#if defined(__CUDA_ARCH__)
  using Native = std::conditional_t<sizeof(Unsigned) == 8, unsigned long long, unsigned>;
  return atomicMin(reinterpret_cast<Native*>(target), Native{value});
#else
  Unsigned seen = __atomic_load_n(target, __ATOMIC_RELAXED);
  while (seen > value && !__atomic_compare_exchange_n(target, &seen, value, true, __ATOMIC_RELAXED,
                                                      __ATOMIC_RELAXED)) {
  }
  return seen;
#endif
}

/// Adds, but stops at `limit`, which the target must not have passed.
template <class Unsigned>
ROWSTOW_HOST_DEVICE void atomic_add_up_to(Unsigned* target, Unsigned value, Unsigned limit) {
  for (Unsigned seen = 0, guess = 1; seen != guess;) {
    guess = seen;
    const Unsigned sum = value < limit - guess ? guess + value : limit;
#if defined(__CUDA_ARCH__)
    using Native = std::conditional_t<sizeof(Unsigned) == 8, unsigned long long, unsigned>;
    seen = atomicCAS(reinterpret_cast<Native*>(target), Native{guess}, Native{sum});
#else
    __atomic_compare_exchange_n(target, &seen, sum, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
#endif
  }
}

template <class Word, class Lane>
ROWSTOW_HOST_DEVICE void copy_words(void* to, const void* from, int bytes, Lane lane) {
  const int words = bytes / static_cast<int>(sizeof(Word));
  for (int i = lane.index; i < words; i += lane.count) {
#if defined(__CUDA_ARCH__)
    static_cast<Word*>(to)[i] = static_cast<const Word*>(from)[i];
#else
    std::memcpy(static_cast<Word*>(to) + i, static_cast<const Word*>(from) + i, sizeof(Word));
#endif
  }
}

/// An even number of bytes, in the widest words that the addresses allow. Copies of rows of one
/// width give each lane the same bytes, so one may follow another without a barrier.
template <class Lane>
ROWSTOW_HOST_DEVICE void copy_bytes(void* to, const void* from, int bytes, Lane lane) {
  struct alignas(16) Wide {
    uint32_t words[4];
  };
  const auto bits = reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from) |
                    static_cast<std::uintptr_t>(bytes);
  if (bits % 16 == 0) {
    copy_words<Wide>(to, from, bytes, lane);
  } else if (bits % 4 == 0) {
    copy_words<uint32_t>(to, from, bytes, lane);
  } else {
    copy_words<uint16_t>(to, from, bytes, lane);
  }
}

ROWSTOW_HOST_DEVICE void copy_bytes(void* to, const void* from, int bytes, OnlyLane) {
#if !defined(__CUDA_ARCH__)
  if (bytes > 0) std::memcpy(to, from, bytes);
#endif
}

/// The first index in [0, size) that is not `before`, which must hold for a prefix.
template <class Predicate>
ROWSTOW_HOST_DEVICE uint32_t partition_point(uint32_t size, Predicate before) {
  uint32_t low = 0;
  while (low < size) {
    const uint32_t middle = low + (size - low) / 2;
    if (before(middle)) {
      low = middle + 1;
    } else {
      size = middle;
    }
  }
  return low;
}

}  // namespace rowstow::ops
