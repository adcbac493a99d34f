// Compiled without ThreadSanitizer's instrumentation, which must not follow the switches.

#include "fiber.hpp"

#include <sys/mman.h>

#include <boost/context/detail/fcontext.hpp>
#include <new>

#if defined(EMULATOR_TSAN)
#include <sanitizer/tsan_interface.h>
extern "C" {
void AnnotateIgnoreWritesBegin(const char* file, int line);
void AnnotateIgnoreWritesEnd(const char* file, int line);
}
#define UNDER_TSAN(...) __VA_ARGS__
#else
#define UNDER_TSAN(...)
#endif

#if defined(EMULATOR_ASAN)
#include <sanitizer/asan_interface.h>
#define UNDER_ASAN(...) __VA_ARGS__
#else
#define UNDER_ASAN(...)
#endif

namespace emulator {
namespace {

namespace context = boost::context::detail;

constexpr std::size_t kStackBytes = 256 << 10, kGuardBytes = 64 << 10;
Fiber* running = nullptr;

}  // namespace

struct FiberEntry {
  [[noreturn]] static void run(context::transfer_t from) {
    Fiber& fiber = *running;
    fiber.caller_ = from.fctx;
    UNDER_ASAN(
        __sanitizer_finish_switch_fiber(nullptr, &fiber.caller_stack_, &fiber.caller_stack_bytes_));
    while (true) {
      fiber.body_(fiber.argument_);
      fiber.body_ = nullptr;
      Fiber::yield();
    }
  }
};

Fiber::Fiber()
    : stack_(mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
  if (stack_ == MAP_FAILED) throw std::bad_alloc();
  mprotect(stack_, kGuardBytes, PROT_NONE);
  context_ = context::make_fcontext(static_cast<char*>(stack_) + kStackBytes, kStackBytes,
                                    FiberEntry::run);
  UNDER_TSAN(thread_ = __tsan_create_fiber(0));
}

Fiber::~Fiber() {
  UNDER_TSAN(__tsan_destroy_fiber(thread_));
  UNDER_ASAN(ASAN_UNPOISON_MEMORY_REGION(stack_, kStackBytes));
  munmap(stack_, kStackBytes);
}

void Fiber::start(void (*body)(const void*), const void* argument) {
  body_ = body;
  argument_ = argument;
  resume();
}

void Fiber::resume() {
  running = this;
  UNDER_ASAN(void* frames = nullptr; __sanitizer_start_switch_fiber(&frames, stack_, kStackBytes));
  UNDER_TSAN(caller_thread_ = __tsan_get_current_fiber();
             __tsan_switch_to_fiber(thread_, __tsan_switch_to_fiber_no_sync));
  context_ = context::jump_fcontext(context_, nullptr).fctx;
  UNDER_ASAN(__sanitizer_finish_switch_fiber(frames, nullptr, nullptr));
}

void Fiber::yield() {
  Fiber& fiber = *running;
  UNDER_ASAN(void* frames = nullptr; __sanitizer_start_switch_fiber(&frames, fiber.caller_stack_,
                                                                    fiber.caller_stack_bytes_));
  UNDER_TSAN(__tsan_switch_to_fiber(fiber.caller_thread_, __tsan_switch_to_fiber_no_sync));
  fiber.caller_ = context::jump_fcontext(fiber.caller_, nullptr).fctx;
  UNDER_ASAN(
      __sanitizer_finish_switch_fiber(frames, &fiber.caller_stack_, &fiber.caller_stack_bytes_));
}

void release([[maybe_unused]] const void* token) {
  UNDER_TSAN(__tsan_release(const_cast<void*>(token)));
}

void acquire([[maybe_unused]] const void* token) {
  UNDER_TSAN(__tsan_acquire(const_cast<void*>(token)));
}

// This annotation hides reads too.
Unobserved::Unobserved() { UNDER_TSAN(AnnotateIgnoreWritesBegin(__FILE__, __LINE__)); }
Unobserved::~Unobserved() { UNDER_TSAN(AnnotateIgnoreWritesEnd(__FILE__, __LINE__)); }

bool checks_races() {
  bool checks = false;
  UNDER_TSAN(checks = true);
  return checks;
}

}  // namespace emulator
