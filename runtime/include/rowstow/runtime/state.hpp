#pragma once

// A runtime's whole state as arrays that do not depend on the plan, for a trainer that keeps its
// own checkpoints.

#include <cstdint>

#include "rowstow/spec/enums.hpp"
#include "rowstow/spec/plan.hpp"
#include "rowstow/spec/spec.hpp"

namespace rowstow {

/// Each is a matrix of 32-bit words.
enum class TablePart {
  /// Floats: a row for each id, or for each physical row of a pruned or hashed table.
  kWeights,
  /// Floats, in the same rows. Adam's row is all first moments, and then all second.
  kOptimizerState,
  /// Of a pruned table, by position: its row in its bucket, its utility and its score's two halves.
  /// Of a hashed table, by row and then by candidate: the key's two halves, its age and its count.
  kLedger
};
constexpr auto names_of(TablePart) { return name_list("weight", "optimizer_state", "ledger"); }

/// Without columns if the table has no such part.
Extent extent_of(const Spec& spec, const Table& table, TablePart part);

struct TrainingProgress {
  std::int64_t step = 0;
  /// Those of the steps that loss scaling skipped, which Adam does not count.
  std::int64_t skipped_steps = 0;
  /// Keys the rounding and the renewed rows of later steps.
  std::uint64_t seed = 0;
};

}  // namespace rowstow
