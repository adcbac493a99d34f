#pragma once

// What it costs a shard to turn ids into rows, where that is not the identity.

#include "native_terms.hpp"

namespace rowstow::internal {

/// The launches that hashed tables add to a step, as a share of those that `step_us` covers.
inline constexpr double kHashingStepShare = 0.2;
/// A shard's keys and candidates are rounded up to whole sets, and their three arrays are padded.
inline constexpr Bytes kKeyRoundingBytes = Bytes{2} * kKeyWays * 17 + 3 * padded_bytes(256);

/// Device-memory bytes for one batch of a pruned table, and for its share of a reassignment.
double pruning_bytes(const Timing& timing, const TableFacts& table, const Pruning& pruning,
                     const Work& work);

/// Device-memory bytes for finding the rows of these ids of a hashed table, and for giving rows to
/// the `admitted` of their distinct keys.
double hashing_bytes(const Timing& timing, double ids, double distinct, double admitted);

}  // namespace rowstow::internal
