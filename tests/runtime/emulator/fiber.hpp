#pragma once

#include <cstddef>

namespace emulator {

/// A stack of its own, which ThreadSanitizer takes for a thread. Switching orders nothing: only
/// `release` and `acquire` do. Only one fiber runs at a time.
class Fiber {
 public:
  Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber();

  /// Runs `body(argument)` until it returns or yields. The last body must have returned.
  void start(void (*body)(const void*), const void* argument);
  void resume();
  bool finished() const { return body_ == nullptr; }

  /// From inside a fiber: back to whoever started or resumed it.
  static void yield();

 private:
  friend struct FiberEntry;

  void* stack_;
  void *context_ = nullptr, *caller_ = nullptr;
  void (*body_)(const void*) = nullptr;
  const void* argument_ = nullptr;
  // For the sanitizers.
  [[maybe_unused]] void *thread_ = nullptr, *caller_thread_ = nullptr;
  [[maybe_unused]] const void* caller_stack_ = nullptr;
  [[maybe_unused]] std::size_t caller_stack_bytes_ = 0;
};

/// What precedes a release of a token happens before what follows a later acquire of it.
void release(const void* token);
void acquire(const void* token);

/// Hides the emulator's own bookkeeping from ThreadSanitizer.
struct Unobserved {
  Unobserved();
  Unobserved(const Unobserved&) = delete;
  Unobserved& operator=(const Unobserved&) = delete;
  ~Unobserved();
};

bool checks_races();

}  // namespace emulator
