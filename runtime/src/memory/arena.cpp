#include "memory/arena.hpp"

#include <fmt/format.h>

#include <stdexcept>

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(data, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(data, bytes)
#endif

namespace rowstow::runtime {
namespace {

constexpr std::array<Item, 2> kTableItems{&TierBytes::weights, &TierBytes::optimizer_state};
constexpr std::array<Item, 7> kOtherItems{
    &TierBytes::cache_lines, &TierBytes::cache_metadata, &TierBytes::pipeline, &TierBytes::exchange,
    &TierBytes::workspace,   &TierBytes::pruning,        &TierBytes::keys};
constexpr Bytes kItemAlignment = 256;

Bytes table_bytes(const TierBytes& tier) { return tier.weights + tier.optimizer_state; }

}  // namespace

Arena::Arena(Allocator& allocator, const MemoryBytes& planned, bool host_only, bool managed_tables)
    : host_only_(host_only), hbm_{planned.hbm}, host_{planned.host} {
  const MemoryKind tables = managed_tables ? MemoryKind::kManaged : MemoryKind::kPinned;
  buffers_[0] = Buffer(allocator, planned.hbm.total(), MemoryKind::kDevice);
  buffers_[1] = Buffer(allocator, table_bytes(planned.host), tables);
  buffers_[2] =
      Buffer(allocator, planned.host.total() - table_bytes(planned.host), MemoryKind::kPinned);
  hbm_.tables = static_cast<std::byte*>(buffers_[0].data());
  hbm_.base = hbm_.tables + table_bytes(planned.hbm);
  host_.tables = static_cast<std::byte*>(buffers_[1].data());
  host_.base = static_cast<std::byte*>(buffers_[2].data());

  for (Tier* tier : {&hbm_, &host_}) {
    tier->start.optimizer_state = tier->planned.weights;
    Bytes start = 0;
    for (Item item : kOtherItems) {
      tier->start.*item = start;
      start += tier->planned.*item / kItemAlignment * kItemAlignment;
    }
    // Under AddressSanitizer, everything but the arrays themselves is out of bounds.
    ASAN_POISON_MEMORY_REGION(tier->base, tier->planned.total() - table_bytes(tier->planned));
  }
}

Arena::~Arena() {
  for ([[maybe_unused]] const Buffer& buffer : buffers_) {
    ASAN_UNPOISON_MEMORY_REGION(buffer.data(), buffer.size());
  }
}

void* Arena::carve(Tier& tier, Item item, Bytes bytes) {
  if (bytes == 0) return nullptr;
  const Bytes offset = tier.start.*item + tier.used.*item;
  tier.used.*item += padded_bytes(bytes);
  if (tier.used.*item > tier.planned.*item) {
    throw std::logic_error(fmt::format("the layout gives an item {} bytes, and it needs {}",
                                       tier.planned.*item, tier.used.*item));
  }
  const bool table = item == kTableItems[0] || item == kTableItems[1];
  std::byte* data = (table ? tier.tables : tier.base) + offset;
  if (!table) ASAN_UNPOISON_MEMORY_REGION(data, bytes);
  ASAN_POISON_MEMORY_REGION(data + bytes, padded_bytes(bytes) - bytes);
  return data;
}

}  // namespace rowstow::runtime
