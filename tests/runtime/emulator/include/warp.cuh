#pragma once

#include <functional>

#include "cuda_runtime.h"

namespace emulator {

/// Two warps, so that small tests still have several blocks.
inline constexpr int kBlockThreads = 64;

inline constexpr int kMaxShuffledBytes = 64;

void shuffle_bytes(void* value, int bytes, int lane);
unsigned match(int key);
void sync_warp();

template <class Value>
Value shuffle(Value value, int lane) {
  static_assert(sizeof value % 4 == 0 && sizeof value <= kMaxShuffledBytes);
  shuffle_bytes(&value, sizeof value, lane);
  return value;
}

/// Shared memory, which ThreadSanitizer does not see. The first waits for the warp before and
/// after.
void share(void* place, const void* value, int bytes);
void read_shared(void* value, const void* place, int bytes);
int running_lane();
/// Aborts if the running lane takes what it holds already.
void hold(bool* by_lane, bool held);

/// One warp runs at a time, so all use the same array.
template <class Value, class Name>
class LaneValues {
 public:
  // On a GPU, two of one type and name would overwrite each other.
  LaneValues() { hold(held, true); }
  LaneValues(const LaneValues&) = delete;
  LaneValues& operator=(const LaneValues&) = delete;
  ~LaneValues() { hold(held, false); }

  void set(Value value) {
    own_ = value;
    share(&shared[running_lane()], &value, sizeof value);
  }
  const Value& own() const { return own_; }
  Value& own() { return own_; }
  Value of(int lane) const {
    Value value;
    read_shared(&value, &shared[lane & 31], sizeof value);
    return value;
  }

 private:
  static_assert(sizeof(Value) % 4 == 0);
  static inline Value shared[32];
  static inline bool held[32];
  Value own_{};
};

inline unsigned ballot(bool vote) { return vote ? match(1) : ~match(0); }
inline int count_bits(unsigned bits) { return __builtin_popcount(bits); }
inline int lowest_bit(unsigned bits) { return __builtin_ctz(bits); }

// Volatile, so that the host compiler keeps each as the one instruction that it is on a GPU.

struct Words {
  unsigned at[4];
};
using Wide [[gnu::vector_size(16), gnu::may_alias]] = unsigned;
using Narrow [[gnu::may_alias]] = unsigned long long;

[[gnu::always_inline]] inline Words load_16_bytes(const void* from) {
  const Wide words = *static_cast<const volatile Wide*>(from);
  return {{words[0], words[1], words[2], words[3]}};
}
[[gnu::always_inline]] inline Words load_8_bytes(const void* from) {
  const Narrow words = *static_cast<const volatile Narrow*>(from);
  return {{static_cast<unsigned>(words), static_cast<unsigned>(words >> 32)}};
}
[[gnu::always_inline]] inline void store_16_bytes(void* to, Words words) {
  *static_cast<volatile Wide*>(to) = Wide{words.at[0], words.at[1], words.at[2], words.at[3]};
}
[[gnu::always_inline]] inline void store_8_bytes(void* to, Words words) {
  *static_cast<volatile Narrow*>(to) = words.at[0] | Narrow{words.at[1]} << 32;
}

void enqueue_kernel(dim3 blocks, cudaStream_t stream, std::function<void()> thread);

template <class... Parameters, class... Arguments>
void launch_kernel(void (*kernel)(Parameters...), dim3 blocks, cudaStream_t stream,
                   const Arguments&... arguments) {
  enqueue_kernel(blocks, stream, [=] { kernel(arguments...); });
}

}  // namespace emulator
