#pragma once

#include <string>
#include <string_view>

#include "rowstow/spec/units.hpp"

namespace rowstow::internal {

/// Four significant digits and the unit.
std::string format_ms(double ms);
/// "950", "12.3 K", "4.56 M".
std::string format_count(double count);
/// "$3.50"; small amounts get three significant digits.
std::string format_usd(double usd);
/// A whole percentage; 0% of nothing.
std::string percent(double part, double whole);
/// "3.00 GiB of 8.00 GiB".
std::string usage(Bytes used, Bytes capacity);
/// With spaces for underscores.
std::string spaced(std::string_view name);

/// The word in single quotes, if a shell would not take it as it is.
std::string shell_quoted(const std::string& word);

enum class Tone { kStrong, kGood, kBad };
/// In ANSI colour if `color` is set.
std::string toned(std::string_view text, Tone tone, bool color);

}  // namespace rowstow::internal
