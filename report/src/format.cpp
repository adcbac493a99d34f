#include "rowstow/report/internal/format.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace rowstow::internal {
namespace {

int decimals_for(double value, int digits) {
  if (!(value > 0) || !std::isfinite(value)) return 0;
  return std::clamp(digits - 1 - static_cast<int>(std::floor(std::log10(value))), 0, 9);
}

}  // namespace

std::string format_ms(double ms) { return fmt::format("{:.{}f} ms", ms, decimals_for(ms, 4)); }

std::string format_count(double count) {
  if (count < 999.5) return fmt::format("{:.3g}", count);
  for (const char* unit : {"K", "M", "B"}) {
    count /= 1e3;
    if (count < 999.5) return fmt::format("{:.{}f} {}", count, decimals_for(count, 3), unit);
  }
  return fmt::format("{:.{}f} T", count / 1e3, decimals_for(count / 1e3, 3));
}

std::string format_usd(double usd) {
  return fmt::format("${:.{}f}", usd, std::max(2, decimals_for(usd, 3)));
}

std::string percent(double part, double whole) {
  return fmt::format("{:.0f}%", whole > 0 ? 100 * part / whole : 0);
}

std::string usage(Bytes used, Bytes capacity) {
  return fmt::format("{} of {}", format_bytes(used), format_bytes(capacity));
}

std::string spaced(std::string_view name) {
  std::string text(name);
  std::ranges::replace(text, '_', ' ');
  return text;
}

std::string shell_quoted(const std::string& word) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view("_-=.,/+:%").find(static_cast<char>(c)) != std::string_view::npos;
  };
  if (!word.empty() && std::ranges::all_of(word, is_plain)) return word;
  std::string quoted = "'";
  for (char letter : word) quoted += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
  return quoted + "'";
}

std::string toned(std::string_view text, Tone tone, bool color) {
  if (!color) return std::string(text);
  const char* code = tone == Tone::kGood ? "1;32" : tone == Tone::kBad ? "1;31" : "1";
  return fmt::format("\x1b[{}m{}\x1b[0m", code, text);
}

}  // namespace rowstow::internal
