#include "rowstow/runtime/internal/hash.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace rowstow::runtime {

std::uint64_t hash_of(const void* data, std::size_t bytes, std::uint64_t seed) {
  return XXH64(data, bytes, seed);
}

}  // namespace rowstow::runtime
