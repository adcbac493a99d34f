#pragma once

#include <functional>

#include "cuda_runtime.h"

namespace emulator {

/// Two warps, so that small tests still have several blocks.
inline constexpr int kBlockThreads = 64;

float shuffle_xor(float value, int lane_mask);
void enqueue_kernel(dim3 blocks, cudaStream_t stream, std::function<void()> thread);

template <class... Parameters, class... Arguments>
void launch_kernel(void (*kernel)(Parameters...), dim3 blocks, cudaStream_t stream,
                   const Arguments&... arguments) {
  enqueue_kernel(blocks, stream, [=] { kernel(arguments...); });
}

}  // namespace emulator
