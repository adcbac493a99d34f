#pragma once

// Number formats and keyed randomness, with the same bits on every device.

#if defined(__CUDACC__)
#include <cuda_fp16.h>
#endif

#include "ops/portable.hpp"
#include "rowstow/spec/enums.hpp"

namespace rowstow::ops {

template <class To, class From>
ROWSTOW_SHARED To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

/// SplitMix64's finaliser.
ROWSTOW_SHARED uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

/// First values have step 0, or minus the step after which their row was reassigned.
ROWSTOW_SHARED uint64_t row_key(uint64_t table_key, int64_t id, int64_t step) {
  return mix(mix(table_key + static_cast<uint64_t>(id) * 0x9E3779B97F4A7C15) +
             static_cast<uint64_t>(step));
}

/// 32 random bits for one element, in 32-bit arithmetic so that it vectorises.
ROWSTOW_SHARED uint32_t noise(uint64_t key, int column) {
  uint32_t x = static_cast<uint32_t>(key) + static_cast<uint32_t>(column) * 0x9E3779B9U;
  x = (x ^ (x >> 16) ^ static_cast<uint32_t>(key >> 32)) * 0x85EBCA6BU;
  x = (x ^ (x >> 13)) * 0xC2B2AE35U;
  return x ^ (x >> 16);
}

ROWSTOW_SHARED float from_bf16(uint16_t bits) { return same_bits<float>(uint32_t{bits} << 16); }

ROWSTOW_SHARED float from_fp16(uint16_t bits) {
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

ROWSTOW_SHARED uint16_t to_bf16(float value, uint32_t random) {
  const auto bits = same_bits<uint32_t>(value);
  const bool is_nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
  return static_cast<uint16_t>(is_nan ? 0x7FC0U : (bits + (random >> 16)) >> 16);
}

ROWSTOW_SHARED uint16_t to_fp16(float value, uint32_t random) {
  constexpr uint32_t kSmallestNormal = 113U << 23;
  const auto bits = same_bits<uint32_t>(value);
  const uint32_t size = bits & 0x7FFFFFFFU;
  // Both in units of 2^-13 of the result's last place.
  const uint32_t normal = size - (112U << 23);
  const auto small = static_cast<uint32_t>(
      static_cast<int32_t>(same_bits<float>(smaller(size, kSmallestNormal)) * 0x1p37F));
  const uint32_t rounded = ((size < kSmallestNormal ? small : normal) + (random >> 19)) >> 13;
  const uint32_t result = size > 0x7F800000U ? 0x7E00U : smaller(rounded, 0x7C00U);
  return static_cast<uint16_t>(result | (bits >> 16 & 0x8000U));
}

// To the nearest, and to even on a tie.

ROWSTOW_SHARED uint16_t to_bf16(float value) {
  return to_bf16(value, (0x7FFFU + (same_bits<uint32_t>(value) >> 16 & 1)) << 16);
}

ROWSTOW_SHARED uint16_t to_fp16(float value) {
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

ROWSTOW_SHARED float load(const void* base, DataType type, int64_t index) {
  if (type == DataType::kFp32) return static_cast<const float*>(base)[index];
  const uint16_t bits = static_cast<const uint16_t*>(base)[index];
  return type == DataType::kFp16 ? from_fp16(bits) : from_bf16(bits);
}

ROWSTOW_SHARED void store(void* base, DataType type, int64_t index, float value) {
  if (type == DataType::kFp32) {
    static_cast<float*>(base)[index] = value;
  } else {
    static_cast<uint16_t*>(base)[index] = type == DataType::kFp16 ? to_fp16(value) : to_bf16(value);
  }
}

}  // namespace rowstow::ops
