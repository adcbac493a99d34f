#pragma once

// All that the kernels ask of a GPU, beside atomics.

#include <cuda_runtime.h>

namespace rowstow::gpu {

inline constexpr int kBlockThreads = 256;

/// Every lane of the warp takes part.
__device__ __forceinline__ float shuffle_xor(float value, int lane_mask) {
  return __shfl_xor_sync(0xFFFFFFFF, value, lane_mask);
}

template <class... Parameters, class... Arguments>
void launch_kernel(void (*kernel)(Parameters...), dim3 blocks, cudaStream_t stream,
                   const Arguments&... arguments) {
  kernel<<<blocks, kBlockThreads, 0, stream>>>(arguments...);
}

}  // namespace rowstow::gpu
