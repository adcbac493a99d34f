#pragma once

// All that the kernels ask of a GPU, beside atomics.

#include <cuda_runtime.h>

namespace rowstow::gpu {

inline constexpr int kBlockThreads = 256;

// Every lane of the warp takes part in these four.

/// The value of another lane, which is taken modulo 32.
template <class Value>
__device__ __forceinline__ Value shuffle(Value value, int lane) {
  static_assert(sizeof value % 4 == 0);
  unsigned words[sizeof value / 4];
  memcpy(words, &value, sizeof value);
#pragma unroll
  for (unsigned& word : words) word = __shfl_sync(0xFFFFFFFF, word, lane);
  memcpy(&value, words, sizeof value);
  return value;
}
__device__ __forceinline__ unsigned ballot(bool vote) { return __ballot_sync(0xFFFFFFFF, vote); }
/// The lanes that have the same key.
__device__ __forceinline__ unsigned match(int key) { return __match_any_sync(0xFFFFFFFF, key); }
/// Orders the lanes' loads and stores, which the others do not.
__device__ __forceinline__ void sync_warp() { __syncwarp(); }

/// A value for each lane, which the others can read. It lies in shared memory, which spares a
/// register. A thread has one of each `Name` at a time, and the whole warp calls `set`.
template <class Value, class Name>
class LaneValues {
 public:
  __device__ __forceinline__ void set(Value value) {
    __syncwarp();
    values()[threadIdx.x] = value;
    __syncwarp();
  }
  __device__ __forceinline__ const Value& own() const { return values()[threadIdx.x]; }
  /// For a value that no other lane reads.
  __device__ __forceinline__ Value& own() { return values()[threadIdx.x]; }
  __device__ __forceinline__ Value of(int lane) const {
    return values()[(threadIdx.x & ~31U) | (lane & 31)];
  }

 private:
  __device__ __forceinline__ static Value* values() {
    __shared__ Value all[kBlockThreads];
    return all;
  }
};

__device__ __forceinline__ int count_bits(unsigned bits) { return __popc(bits); }
__device__ __forceinline__ int lowest_bit(unsigned bits) {
  return __ffs(static_cast<int>(bits)) - 1;
}

// One instruction each, at an address that is aligned to its size.

struct Words {
  unsigned at[4];
};

__device__ __forceinline__ Words load_16_bytes(const void* from) {
  const uint4 words = *static_cast<const uint4*>(from);
  return {{words.x, words.y, words.z, words.w}};
}
__device__ __forceinline__ Words load_8_bytes(const void* from) {
  const uint2 words = *static_cast<const uint2*>(from);
  return {{words.x, words.y}};
}
__device__ __forceinline__ void store_16_bytes(void* to, Words words) {
  *static_cast<uint4*>(to) = {words.at[0], words.at[1], words.at[2], words.at[3]};
}
__device__ __forceinline__ void store_8_bytes(void* to, Words words) {
  *static_cast<uint2*>(to) = {words.at[0], words.at[1]};
}

template <class... Parameters, class... Arguments>
void launch_kernel(void (*kernel)(Parameters...), dim3 blocks, cudaStream_t stream,
                   const Arguments&... arguments) {
  kernel<<<blocks, kBlockThreads, 0, stream>>>(arguments...);
}

}  // namespace rowstow::gpu
