#pragma once

#include <functional>
#include <memory>
#include <random>
#include <vector>

#include "cuda_runtime.h"
#include "emulator.hpp"
#include "fiber.hpp"

namespace emulator {

/// Runs a kernel's threads as fibers, a warp at a time, with warps and lanes in random order.
class Warps {
 public:
  /// Threads that share a fiber cannot be seen to race, so the number should vary between runs.
  explicit Warps(int fibers);

  /// Each thread follows a release of `started`, and releases `ended`.
  void run(dim3 blocks, int block_threads, const std::function<void()>& thread, const void* started,
           const void* ended, std::mt19937_64& random, Tracer* tracer);

 private:
  std::vector<std::unique_ptr<Fiber>> fibers_;
  std::size_t next_ = 0;
};

}  // namespace emulator
