#pragma once

// Four neighbouring columns: what one lane of a GPU moves in one instruction.

#include "rowstow/runtime/internal/numbers.hpp"

namespace rowstow::ops {

struct alignas(16) Vec4 {
  float at[4];
};
/// As they are stored.
template <class Format>
struct alignas(4 * sizeof(typename Format::Bits)) Stored4 {
  typename Format::Bits at[4];
};

ROWSTOW_HOST_DEVICE Vec4 operator+(Vec4 a, Vec4 b) {
  return {{a.at[0] + b.at[0], a.at[1] + b.at[1], a.at[2] + b.at[2], a.at[3] + b.at[3]}};
}
ROWSTOW_HOST_DEVICE Vec4 operator*(Vec4 a, Vec4 b) {
  return {{a.at[0] * b.at[0], a.at[1] * b.at[1], a.at[2] * b.at[2], a.at[3] * b.at[3]}};
}
ROWSTOW_HOST_DEVICE Vec4 operator*(Vec4 a, float b) { return a * Vec4{{b, b, b, b}}; }
ROWSTOW_HOST_DEVICE float total(Vec4 a) { return (a.at[0] + a.at[2]) + (a.at[1] + a.at[3]); }

/// Whole quads at indices that are multiples of 4. No branch, so that loads can overlap.
template <class Format>
struct Packed {
  ROWSTOW_HOST_DEVICE Vec4 load(const void* base, int64_t index, int = 4) const {
    const auto bits = *reinterpret_cast<const Stored4<Format>*>(
        static_cast<const typename Format::Bits*>(base) + index);
    return {{Format::widen(bits.at[0]), Format::widen(bits.at[1]), Format::widen(bits.at[2]),
             Format::widen(bits.at[3])}};
  }
};

/// Any index, with `left` columns to the end of the row; the others read as 0.
struct Loose {
  DataType type;

  ROWSTOW_HOST_DEVICE Vec4 load(const void* base, int64_t index, int left) const {
    return {{ops::load(base, type, index), left > 1 ? ops::load(base, type, index + 1) : 0,
             left > 2 ? ops::load(base, type, index + 2) : 0,
             left > 3 ? ops::load(base, type, index + 3) : 0}};
  }
};

template <class Body>
ROWSTOW_HOST_DEVICE Vec4 with_format(DataType type, bool packed, Body body) {
  if (!packed) return body(Loose{type});
  return with_type(type, [&](auto format) { return body(Packed<decltype(format)>{}); });
}

ROWSTOW_HOST_DEVICE bool is_packed(const void* base, DataType type, int64_t index, int left) {
  const auto size = static_cast<uint64_t>(size_of(type));
  return left >= 4 &&
         ((reinterpret_cast<std::uintptr_t>(base) + index * size) & (4 * size - 1)) == 0;
}

ROWSTOW_HOST_DEVICE Vec4 load_vec4(const void* base, DataType type, int64_t index, int left) {
  return with_format(type, is_packed(base, type, index, left),
                     [&](auto format) { return format.load(base, index, left); });
}

template <class Element, class Four>
ROWSTOW_HOST_DEVICE void store_four(Element* to, Four values, int left) {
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
ROWSTOW_HOST_DEVICE void store_vec4(void* base, DataType type, int64_t index, int left,
                                    Vec4 values) {
  with_type(type, [&](auto format) {
    Stored4<decltype(format)> bits;
    for (int i = 0; i < 4; ++i) bits.at[i] = format.narrow(values.at[i]);
    store_four(static_cast<typename decltype(format)::Bits*>(base) + index, bits, left);
  });
}

}  // namespace rowstow::ops
