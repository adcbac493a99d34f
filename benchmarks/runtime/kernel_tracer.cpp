#include "kernel_tracer.hpp"

#include <algorithm>
#include <utility>

#include "scheduler.hpp"

namespace rowstow::benchmark {
namespace {

/// Set while this thread runs a kernel.
thread_local KernelTracer* tracing = nullptr;

}  // namespace

void KernelCounts::add(const KernelCounts& other, int times) {
  using Self = KernelCounts;
  for (auto count :
       {&Self::requests, &Self::lanes, &Self::lines, &Self::sectors, &Self::longest_warp}) {
    this->*count += times * other.*count;
  }
  launches += times * other.launches;
}

KernelTracer::KernelTracer(int extra_key_bits) : extra_key_bits_(extra_key_bits) {
  constexpr int kH100Multiprocessors = 132;
  emulator::configure({.multiprocessors = kH100Multiprocessors, .tracer = this});
}

KernelTracer::~KernelTracer() { emulator::configure({}); }

void KernelTracer::watch(const void* data, Bytes bytes) {
  // No kernel runs meanwhile, on any rank.
  const emulator::Scheduler::Access machine;
  const auto start = reinterpret_cast<std::uintptr_t>(data);
  blocks_[start] = start + bytes;
}

void KernelTracer::launch(const char* name, bool by_cub, int sorted_bits) {
  // CUB's scan is two kernels. Its radix sort is two, and one for each 8 bits of key.
  const int passes = sorted_bits > 0 ? (sorted_bits + extra_key_bits_ + 7) / 8 : 0;
  kernels[name].launches += by_cub ? 2 + passes : 1;
}

void KernelTracer::begin_kernel(const char* name) {
  running_ = &kernels[name];
  tracing = this;
}

void KernelTracer::access(const void* instruction, std::uintptr_t address, std::size_t bytes,
                          bool write) {
  const auto block = blocks_.lower_bound(address);
  if (block == blocks_.end() || address >= block->second) return;
  Instruction& seen = instructions_[instruction];
  if (const int lane = emulator::running_lane(); std::exchange(seen.lane, lane) != lane)
    seen.turn = 0;
  // A lane moves at most 16 bytes at a time.
  for (const std::uintptr_t end = address + bytes; address < end; address += 16) {
    if (seen.turn == seen.requests.size()) seen.requests.push_back({.first = address});
    Request& request = seen.requests[seen.turn++];
    ++request.lanes;
    request.alike = request.alike && !write && address == request.first;
    if (std::ranges::count(request.lines, address / 128) == 0)
      request.lines.push_back(address / 128);
    sectors_.insert(address / 32 * 2 + (write ? 1 : 0));
  }
}

void KernelTracer::converge(bool finished) {
  for (const auto& [address, instruction] : instructions_) {
    for (const Request& request : instruction.requests) {
      ++warp_;
      if (request.alike && request.lanes > 1) continue;
      running_->add(
          {1, static_cast<double>(request.lanes), static_cast<double>(request.lines.size())});
    }
  }
  if (!instructions_.empty()) instructions_.clear();
  if (finished) longest_ = std::max(longest_, std::exchange(warp_, 0));
}

void KernelTracer::end_kernel() {
  running_->add({.sectors = static_cast<double>(sectors_.size()),
                 .longest_warp = std::exchange(longest_, 0)});
  sectors_ = {};
  tracing = nullptr;
}

}  // namespace rowstow::benchmark

// What GCC calls from code that is compiled with -fsanitize=kernel-address.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
#define ROWSTOW_HOOK(name, parameters, bytes, write)                          \
  extern "C" void __asan_##name##_noabort parameters {                        \
    if (auto* tracer = std::exchange(rowstow::benchmark::tracing, nullptr)) { \
      tracer->access(__builtin_return_address(0), address, bytes, write);     \
      rowstow::benchmark::tracing = tracer;                                   \
    }                                                                         \
  }
#define ROWSTOW_HOOKS(size, parameters, bytes)       \
  ROWSTOW_HOOK(load##size, parameters, bytes, false) \
  ROWSTOW_HOOK(store##size, parameters, bytes, true)
ROWSTOW_HOOKS(1, (std::uintptr_t address), 1)
ROWSTOW_HOOKS(2, (std::uintptr_t address), 2)
ROWSTOW_HOOKS(4, (std::uintptr_t address), 4)
ROWSTOW_HOOKS(8, (std::uintptr_t address), 8)
ROWSTOW_HOOKS(16, (std::uintptr_t address), 16)
ROWSTOW_HOOKS(N, (std::uintptr_t address, std::size_t size), size)
extern "C" void __asan_handle_no_return() {}
extern "C" void __asan_before_dynamic_init(const char*) {}
extern "C" void __asan_after_dynamic_init() {}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
