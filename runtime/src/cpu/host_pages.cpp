#include "cpu/host_pages.hpp"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "cpu/thread_pool.hpp"
#include "rowstow/base/internal/cores.hpp"
#include "rowstow/runtime/device.hpp"

namespace rowstow::cpu {
namespace {

/// Only a preference, so that a full node spills over to the others. A container may forbid the
/// call, which costs only speed.
void prefer_node(void* data, Bytes bytes, int node) {
  constexpr int kWordBits = 64;
  std::vector<std::uint64_t> nodes(node / kWordBits + 1);
  nodes.back() = std::uint64_t{1} << node % kWordBits;
  // The kernel reads one bit fewer than it is told.
  syscall(SYS_mbind, data, bytes, MPOL_PREFERRED, nodes.data(), nodes.size() * kWordBits + 1, 0);
}

}  // namespace

void* map_pages(Bytes bytes) {
  // The kernel would promise more than it has, and kill the process when it is touched.
  if (bytes > 16 * kMiB && bytes > available_host_memory()) return nullptr;
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return nullptr;
  // Random rows miss the TLB as often as the cache.
  if (bytes > 4 * kMiB) madvise(data, bytes, MADV_HUGEPAGE);
  return data;
}

void unmap_pages(void* data, Bytes bytes) noexcept { munmap(data, bytes); }

void populate_pages(void* data, Bytes bytes, int node) {
  // A fork, as for a data loader's worker, would copy every pinned page at once.
  madvise(data, bytes, MADV_DONTFORK);
  if (node >= 0) prefer_node(data, bytes, node);

  constexpr Bytes kStretch = 64 * kMiB;
  const Bytes page = sysconf(_SC_PAGESIZE);
  ThreadPool pool(
      static_cast<int>(std::min<Bytes>(internal::usable_cores(), bytes / kStretch + 1)));
  pool.for_ranges(bytes, kStretch, [&](Bytes begin, Bytes end) {
    for (Bytes at = begin; at < end; at += page) static_cast<volatile char*>(data)[at] = 0;
  });
}

}  // namespace rowstow::cpu
