// Compiled without ThreadSanitizer's instrumentation: a shuffle goes through registers, and
// neither races nor orders anything.

#include "warps.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>

namespace emulator {

dim3 threadIdx, blockIdx, gridDim;

namespace {

constexpr int kWarp = 32;

struct Launch {
  const std::function<void()>* thread;
  const void *started, *ended;
};

/// Two sets take turns, since a lane may reach the next shuffle before another has read this one.
struct Shuffles {
  float values[2][kWarp];
  int masks[kWarp];
  int turn;
} shuffles;

void run_thread(const void* argument) {
  const auto* launch = static_cast<const Launch*>(argument);
  acquire(launch->started);
  (*launch->thread)();
  release(launch->ended);
}

[[noreturn]] void diverged() {
  std::fputs("emulator: the lanes of a warp did not all reach the same shuffle\n", stderr);
  std::abort();
}

}  // namespace

float shuffle_xor(float value, int lane_mask) {
  const unsigned lane = threadIdx.x % kWarp;
  const int turn = shuffles.turn;
  shuffles.values[turn][lane] = value;
  shuffles.masks[lane] = lane_mask;
  Fiber::yield();
  return shuffles.values[turn][lane ^ lane_mask];
}

Warps::Warps(int fibers) : fibers_(fibers) {}

void Warps::run(dim3 blocks, int block_threads, const std::function<void()>& thread,
                const void* started, const void* ended, std::mt19937_64& random) {
  const Launch launch{&thread, started, ended};
  const unsigned block_warps = block_threads / kWarp;
  std::vector<unsigned> warps(std::size_t{blocks.x} * blocks.y * block_warps);
  std::iota(warps.begin(), warps.end(), 0);
  std::shuffle(warps.begin(), warps.end(), random);
  gridDim = blocks;
  for (const unsigned warp : warps) {
    blockIdx = dim3(warp / block_warps % blocks.x, warp / block_warps / blocks.x);
    const unsigned first_thread = warp % block_warps * kWarp;
    const unsigned order = random() % kWarp;
    Fiber* lanes[kWarp];
    for (Fiber*& lane : lanes) {
      std::unique_ptr<Fiber>& fiber = fibers_[next_++ % fibers_.size()];
      if (!fiber) fiber = std::make_unique<Fiber>();
      lane = fiber.get();
    }
    for (bool first = true;; first = false, shuffles.turn ^= 1) {
      int finished = 0;
      for (unsigned i = 0; i < kWarp; ++i) {
        threadIdx = dim3(first_thread + (i ^ order));
        first ? lanes[i]->start(run_thread, &launch) : lanes[i]->resume();
        finished += lanes[i]->finished() ? 1 : 0;
      }
      if (finished == kWarp) break;
      if (finished > 0) diverged();
      for (const int mask : shuffles.masks) {
        if (mask != shuffles.masks[0]) diverged();
      }
    }
  }
}

}  // namespace emulator
