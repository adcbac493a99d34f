#pragma once

// Number formats and keyed randomness, with the same bits on every device.

#if defined(__CUDACC__)
#include <cuda_fp16.h>
#endif

#include "rowstow/runtime/internal/portable.hpp"
#include "rowstow/spec/enums.hpp"

namespace rowstow::ops {

template <class To, class From>
ROWSTOW_HOST_DEVICE To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

/// SplitMix64's finaliser.
ROWSTOW_HOST_DEVICE uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

/// First values have step 0, or minus the step after which their row was reassigned.
ROWSTOW_HOST_DEVICE uint64_t row_key(uint64_t table_key, int64_t id, int64_t step) {
  return mix(mix(table_key + static_cast<uint64_t>(id) * 0x9E3779B97F4A7C15) +
             static_cast<uint64_t>(step));
}

/// 32 random bits for one element, in 32-bit arithmetic so that it vectorises.
ROWSTOW_HOST_DEVICE uint32_t noise(uint64_t key, int column) {
  uint32_t x = static_cast<uint32_t>(key) + static_cast<uint32_t>(column) * 0x9E3779B9U;
  x = (x ^ (x >> 16) ^ static_cast<uint32_t>(key >> 32)) * 0x85EBCA6BU;
  x = (x ^ (x >> 13)) * 0xC2B2AE35U;
  return x ^ (x >> 16);
}

ROWSTOW_HOST_DEVICE float from_bf16(uint16_t bits) {
  return same_bits<float>(uint32_t{bits} << 16);
}

ROWSTOW_HOST_DEVICE float from_fp16(uint16_t bits) {
#if defined(__CUDA_ARCH__)
  return __half2float(__ushort_as_half(bits));
#else
  const uint32_t size = bits & 0x7FFFU;
  const uint32_t normal = (size << 13) + (size >= 0x7C00U ? 224U << 23 : 112U << 23);
  const auto small = same_bits<uint32_t>(static_cast<float>(static_cast<int32_t>(size)) * 0x1p-24F);
  return same_bits<float>((size < 0x400U ? small : normal) | (bits & 0x8000U) << 16);
#endif
}

// Stochastic rounding: away from zero with the probability of the dropped fraction.

ROWSTOW_HOST_DEVICE uint16_t to_bf16(float value, uint32_t random) {
  const auto bits = same_bits<uint32_t>(value);
  const bool is_nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
  return static_cast<uint16_t>(is_nan ? 0x7FC0U : (bits + (random >> 16)) >> 16);
}

ROWSTOW_HOST_DEVICE uint16_t to_fp16(float value, uint32_t random) {
  constexpr uint32_t kSmallestNormal = 113U << 23;
  const auto bits = same_bits<uint32_t>(value);
  const uint32_t size = bits & 0x7FFFFFFFU;
  // Both in units of 2^-13 of the result's last place.
  const uint32_t normal = size - (112U << 23);
  const auto small = static_cast<uint32_t>(
      static_cast<int32_t>(same_bits<float>(min(size, kSmallestNormal)) * 0x1p37F));
  const uint32_t nearest = ((size < kSmallestNormal ? small : normal) + (random >> 19)) >> 13;
  const uint32_t result = size > 0x7F800000U ? 0x7E00U : min(nearest, 0x7C00U);
  return static_cast<uint16_t>(result | (bits >> 16 & 0x8000U));
}

// To the nearest, and to even on a tie.

ROWSTOW_HOST_DEVICE uint16_t to_bf16(float value) {
  return to_bf16(value, (0x7FFFU + (same_bits<uint32_t>(value) >> 16 & 1)) << 16);
}

ROWSTOW_HOST_DEVICE uint16_t to_fp16(float value) {
#if defined(__CUDA_ARCH__)
  return __half_as_ushort(__float2half_rn(value));
#else
  const auto bits = same_bits<uint32_t>(value);
  const uint32_t size = bits & 0x7FFFFFFFU;
  // Next to 0.5 a float's last place is that of a subnormal half, so the addition rounds.
  const uint32_t small = same_bits<uint32_t>(same_bits<float>(size) + 0.5F) - (126U << 23);
  return size < 113U << 23 ? static_cast<uint16_t>(small | (bits >> 16 & 0x8000U))
                           : to_fp16(value, (0xFFFU + (bits >> 13 & 1)) << 19);
#endif
}

// Each type's traits. With `random`, `narrow` rounds stochastically.

struct Fp32 {
  using Bits = float;
  static constexpr DataType kType = DataType::kFp32;
  static constexpr float kLargest = 0x1.FFFFFEp127F;
  ROWSTOW_HOST_DEVICE static float widen(Bits bits) { return bits; }
  ROWSTOW_HOST_DEVICE static Bits narrow(float value, uint32_t /*random*/ = 0) { return value; }
};
struct Fp16 {
  using Bits = uint16_t;
  static constexpr DataType kType = DataType::kFp16;
  static constexpr float kLargest = 65504;
  ROWSTOW_HOST_DEVICE static float widen(Bits bits) { return from_fp16(bits); }
  ROWSTOW_HOST_DEVICE static Bits narrow(float value, auto... random) {
    return to_fp16(value, random...);
  }
};
struct Bf16 {
  using Bits = uint16_t;
  static constexpr DataType kType = DataType::kBf16;
  static constexpr float kLargest = 0x1.FEp127F;
  ROWSTOW_HOST_DEVICE static float widen(Bits bits) { return from_bf16(bits); }
  ROWSTOW_HOST_DEVICE static Bits narrow(float value, auto... random) {
    return to_bf16(value, random...);
  }
};

/// Calls `body` with the type's traits. This is the runtime's one switch over types.
template <class Body>
ROWSTOW_HOST_DEVICE auto with_type(DataType type, Body body) {
  switch (type) {
    case DataType::kFp16: return body(Fp16{});
    case DataType::kBf16: return body(Bf16{});
    case DataType::kFp32: break;
  }
  return body(Fp32{});
}

ROWSTOW_HOST_DEVICE float load(const void* base, DataType type, int64_t index) {
  return with_type(type, [&](auto format) {
    return format.widen(static_cast<const typename decltype(format)::Bits*>(base)[index]);
  });
}

ROWSTOW_HOST_DEVICE void store(void* base, DataType type, int64_t index, float value) {
  with_type(type, [&](auto format) {
    static_cast<typename decltype(format)::Bits*>(base)[index] = format.narrow(value);
  });
}

/// The value as the type would store it.
ROWSTOW_HOST_DEVICE float rounded(float value, DataType type) {
  return with_type(type, [&](auto format) { return format.widen(format.narrow(value)); });
}

ROWSTOW_HOST_DEVICE float largest_of(DataType type) {
  return with_type(type, [](auto format) { return decltype(format)::kLargest; });
}

}  // namespace rowstow::ops
