// Compiled without ThreadSanitizer's instrumentation: a shuffle goes through registers, and
// neither races nor orders anything.

#include "warps.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>

#include "warp.cuh"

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
  unsigned char values[2][kWarp][kMaxShuffledBytes];
  int sizes[kWarp];
  int turn;
} shuffles;

/// What the running warp's lanes meet at, in each turn. Its own, so that other warps still race.
const void* meetings[2];

/// A tracer needs the lanes in step more often, to tell which accesses are one request.
bool traced = false;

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

int running_lane() { return static_cast<int>(threadIdx.x % kWarp); }

void hold(bool* by_lane, bool held) {
  if (held && by_lane[running_lane()]) {
    std::fputs("emulator: a lane has two LaneValues of one type and name\n", stderr);
    std::abort();
  }
  by_lane[running_lane()] = held;
}

namespace {

/// Without memcpy, which ThreadSanitizer would see.
void copy_unseen(void* to, const void* from, int bytes) {
  for (int i = 0; i < bytes; i += 4) {
    using Word [[gnu::may_alias]] = unsigned;
    static_cast<volatile Word*>(to)[i / 4] = static_cast<const Word*>(from)[i / 4];
  }
}

/// Returns the set that holds every lane's value.
auto& show(const void* value, int bytes) {
  auto& values = shuffles.values[shuffles.turn];
  copy_unseen(values[running_lane()], value, bytes);
  shuffles.sizes[running_lane()] = bytes;
  Fiber::yield();
  return values;
}

}  // namespace

void shuffle_bytes(void* value, int bytes, int lane) {
  copy_unseen(value, show(value, bytes)[lane & (kWarp - 1)], bytes);
}

void share(void* place, const void* value, int bytes) {
  show(nullptr, 0);
  copy_unseen(place, value, bytes);
  show(nullptr, 0);
}

void read_shared(void* value, const void* place, int bytes) {
  if (traced) show(nullptr, 0);
  copy_unseen(value, place, bytes);
}

unsigned match(int key) {
  const auto& keys = show(&key, sizeof key);
  unsigned same = 0;
  for (int lane = 0; lane < kWarp; ++lane) {
    int other = 0;
    copy_unseen(&other, keys[lane], sizeof other);
    same |= static_cast<unsigned>(other == key) << lane;
  }
  return same;
}

void sync_warp() {
  const void* meeting = meetings[shuffles.turn];
  release(meeting);
  show(nullptr, 0);
  acquire(meeting);
}

Warps::Warps(int fibers) : fibers_(fibers) {}

void Warps::run(dim3 blocks, int block_threads, const std::function<void()>& thread,
                const void* started, const void* ended, std::mt19937_64& random, Tracer* tracer) {
  const Launch launch{&thread, started, ended};
  const unsigned block_warps = block_threads / kWarp;
  std::vector<unsigned> warps(std::size_t{blocks.x} * blocks.y * block_warps);
  std::iota(warps.begin(), warps.end(), 0);
  std::shuffle(warps.begin(), warps.end(), random);
  gridDim = blocks;
  traced = tracer != nullptr;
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
    meetings[0] = lanes[0];
    meetings[1] = lanes[1];
    for (bool first = true;; first = false, shuffles.turn ^= 1) {
      int finished = 0;
      for (unsigned i = 0; i < kWarp; ++i) {
        threadIdx = dim3(first_thread + (i ^ order));
        first ? lanes[i]->start(run_thread, &launch) : lanes[i]->resume();
        finished += lanes[i]->finished() ? 1 : 0;
      }
      if (tracer != nullptr) tracer->converge(finished == kWarp);
      if (finished == kWarp) break;
      if (finished > 0) diverged();
      for (const int size : shuffles.sizes) {
        if (size != shuffles.sizes[0]) diverged();
      }
    }
  }
}

}  // namespace emulator
