#pragma once

// Four neighbouring columns: what one lane of a GPU moves in one instruction.

#include "ops/numbers.hpp"

namespace rowstow::ops {

struct alignas(16) Quad {
  float at[4];
};
struct alignas(8) HalfQuad {
  uint16_t at[4];
};

ROWSTOW_SHARED Quad operator+(Quad a, Quad b) {
  return {{a.at[0] + b.at[0], a.at[1] + b.at[1], a.at[2] + b.at[2], a.at[3] + b.at[3]}};
}
ROWSTOW_SHARED Quad operator*(Quad a, Quad b) {
  return {{a.at[0] * b.at[0], a.at[1] * b.at[1], a.at[2] * b.at[2], a.at[3] * b.at[3]}};
}
ROWSTOW_SHARED Quad operator*(Quad a, float b) { return a * Quad{{b, b, b, b}}; }
ROWSTOW_SHARED float total(Quad a) { return (a.at[0] + a.at[2]) + (a.at[1] + a.at[3]); }

/// Whole quads at indices that are multiples of 4. No branch, so that loads can overlap.
template <DataType kType>
struct Packed {
  ROWSTOW_SHARED Quad load(const void* base, int64_t index, int = 4) const {
    if constexpr (kType == DataType::kFp32) {
      return *reinterpret_cast<const Quad*>(static_cast<const float*>(base) + index);
    } else {
      const HalfQuad bits =
          *reinterpret_cast<const HalfQuad*>(static_cast<const uint16_t*>(base) + index);
      return {{ops::load(bits.at, kType, 0), ops::load(bits.at, kType, 1),
               ops::load(bits.at, kType, 2), ops::load(bits.at, kType, 3)}};
    }
  }
};

/// Any index, with `left` columns to the end of the row; the others read as 0.
struct Loose {
  DataType type;

  ROWSTOW_SHARED Quad load(const void* base, int64_t index, int left) const {
    return {{ops::load(base, type, index), left > 1 ? ops::load(base, type, index + 1) : 0,
             left > 2 ? ops::load(base, type, index + 2) : 0,
             left > 3 ? ops::load(base, type, index + 3) : 0}};
  }
};

template <class Body>
ROWSTOW_SHARED Quad with_format(DataType type, bool packed, Body body) {
  if (!packed) return body(Loose{type});
  if (type == DataType::kFp32) return body(Packed<DataType::kFp32>{});
  if (type == DataType::kFp16) return body(Packed<DataType::kFp16>{});
  return body(Packed<DataType::kBf16>{});
}

ROWSTOW_SHARED bool is_packed(const void* base, DataType type, int64_t index, int left) {
  const auto size = static_cast<uint64_t>(size_of(type));
  return left >= 4 &&
         ((reinterpret_cast<std::uintptr_t>(base) + index * size) & (4 * size - 1)) == 0;
}

ROWSTOW_SHARED Quad load_quad(const void* base, DataType type, int64_t index, int left) {
  return with_format(type, is_packed(base, type, index, left),
                     [&](auto format) { return format.load(base, index, left); });
}

template <class Element, class Four>
ROWSTOW_SHARED void store_four(Element* to, Four values, int left) {
  if (left >= 4 && reinterpret_cast<std::uintptr_t>(to) % sizeof(Four) == 0) {
    *reinterpret_cast<Four*>(to) = values;
    return;
  }
  to[0] = values.at[0];
  if (left > 1) to[1] = values.at[1];
  if (left > 2) to[2] = values.at[2];
  if (left > 3) to[3] = values.at[3];
}

/// Rounds to the nearest.
ROWSTOW_SHARED void store_quad(void* base, DataType type, int64_t index, int left, Quad values) {
  if (type == DataType::kFp32) return store_four(static_cast<float*>(base) + index, values, left);
  HalfQuad bits;
  for (int i = 0; i < 4; ++i) {
    bits.at[i] = type == DataType::kFp16 ? to_fp16(values.at[i]) : to_bf16(values.at[i]);
  }
  store_four(static_cast<uint16_t*>(base) + index, bits, left);
}

}  // namespace rowstow::ops
