#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace rowstow::runtime {

/// XXH64, which is the same on every machine. The seed chains one hash to the next.
std::uint64_t hash_of(const void* data, std::size_t bytes, std::uint64_t seed = 0);
inline std::uint64_t hash_of(std::string_view text) { return hash_of(text.data(), text.size()); }

}  // namespace rowstow::runtime
