#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace rowstow {

using Bytes = std::int64_t;
using BytesPerSecond = double;

inline constexpr Bytes kKiB = Bytes{1} << 10;
inline constexpr Bytes kMiB = Bytes{1} << 20;
inline constexpr Bytes kGiB = Bytes{1} << 30;
inline constexpr Bytes kTiB = Bytes{1} << 40;

/// "80 GiB", "80GB" (10^9) or "4096". Throws InputError.
Bytes parse_bytes(std::string_view text);
/// "35 GB/s" or "400 Gb/s" (bits). Throws InputError.
BytesPerSecond parse_rate(std::string_view text);
/// "40M", "4e7" or "40000000". Throws InputError.
std::int64_t parse_count(std::string_view text);

/// For people, in binary units: "143.05 GiB".
std::string format_bytes(Bytes bytes);
/// For people: "35 GB/s".
std::string format_rate(BytesPerSecond rate);

}  // namespace rowstow
