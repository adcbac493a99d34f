#include "boundary.hpp"

#include <algorithm>
#include <cstdlib>
#include <map>

namespace rowstow::internal {

Boundary find_boundary(std::int64_t easiest, std::int64_t present, std::int64_t hardest,
                       int look_past, const std::function<Verdict(std::int64_t)>& verdict_of) {
  const int harder = hardest > easiest ? 1 : -1;
  const auto is_easier = [&](std::int64_t a, std::int64_t b) { return harder * a < harder * b; };
  std::map<std::int64_t, Verdict, decltype(is_easier)> tried(is_easier);
  const auto stride = [](std::int64_t from, std::int64_t end) -> std::optional<std::int64_t> {
    if (from == end) return std::nullopt;
    return end > from ? std::min(end, std::max<std::int64_t>(4 * from, 1))
                      : std::max(end, from / 4);
  };
  const auto next_value = [&](const Boundary& known) -> std::optional<std::int64_t> {
    if (!known.passes) return stride(known.fails.value_or(easiest), easiest);
    if (!known.fails) return stride(*known.passes, hardest);
    if (std::abs(*known.passes - *known.fails) > 1) return (*known.passes + *known.fails) / 2;
    std::int64_t value = *known.fails;
    for (int i = 0; i < look_past && value != hardest && value != known.impossible; ++i) {
      value += harder;
      if (!tried.contains(value)) return value;
    }
    return std::nullopt;
  };

  Boundary known;
  std::optional<std::int64_t> next = std::clamp(present, easiest, hardest, is_easier);
  for (; next; next = next_value(known)) {
    tried[*next] = verdict_of(*next);
    for (known = {}; const auto& [value, verdict] : tried) {
      if (verdict == Verdict::kPasses) {
        known = {.passes = value};
        continue;
      }
      if (!known.fails) known.fails = value;
      if (!known.impossible && verdict == Verdict::kImpossible) known.impossible = value;
    }
  }
  return known;
}

}  // namespace rowstow::internal
