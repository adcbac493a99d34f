#include "row_table.hpp"

#include <sys/mman.h>

#include <memory>

namespace rowstow::profiler {
namespace {

/// With small pages, nearly every lookup in a large table also misses the TLB. This is only advice,
/// and must come before the memory is touched.
void prefer_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  if (std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes - bytes % kHugePage, MADV_HUGEPAGE);
  }
#endif
}

}  // namespace

void RowTable::grow() {
  std::vector<Slot> larger;
  larger.reserve(2 * slots_.size());
  prefer_huge_pages(larger.data(), larger.capacity() * sizeof(Slot));
  larger.resize(2 * slots_.size());
  --shift_;
  for (const Slot& slot : std::exchange(slots_, std::move(larger))) {
    if (slot.value != kEmpty) find(slot.hash) = slot;
  }
}

}  // namespace rowstow::profiler
