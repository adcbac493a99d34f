#pragma once

#include <cstdint>
#include <functional>
#include <optional>

namespace rowstow::internal {

/// A value is missed if the search found no plan that passes, but one may exist.
enum class Verdict { kPasses, kMissed, kImpossible };

/// Among the values that were tried.
struct Boundary {
  /// The hardest that passes.
  std::optional<std::int64_t> passes;
  /// Its harder neighbour; if none passes, the easiest.
  std::optional<std::int64_t> fails;
  /// The first from there on that is impossible.
  std::optional<std::int64_t> impossible;
};

/// Bisects, starting from `present`, and tries no value twice. Near a limit the search finds or
/// misses a plan by chance, so a miss counts only if the next `look_past` values fail too.
Boundary find_boundary(std::int64_t easiest, std::int64_t present, std::int64_t hardest,
                       int look_past, const std::function<Verdict(std::int64_t)>& verdict_of);

}  // namespace rowstow::internal
