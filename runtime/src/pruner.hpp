#pragma once

#include <optional>

#include "score_ring.hpp"
#include "slot.hpp"

namespace rowstow::runtime {

/// Keeps the ledgers, on a stream of its own. The host decides what is due from its step count,
/// and reads nothing back.
///
/// A batch is added up only once it has trained, and is mapped to rows only once no earlier batch
/// can cause a reassignment. So the ledgers always belong to the same step as the weights, and no
/// batch in flight ever holds a row that changes hands.
///
///     ledger stream   add up(b), reassign, list scores
///     fetch stream    after update(b): drop lines, renew rows
///     input stream    after reassign: map(b + 1)
class Pruner {
 public:
  /// Does nothing on a rank without pruned shards.
  Pruner(Context& context, const Shards& shards, const Ledgers& ledgers);
  ~Pruner();

  /// Whether any of the steps in (from, to] ends with a reassignment.
  bool reassigns_within(std::int64_t from, std::int64_t to) const;

  /// Keeps the input stream from overwriting a slot that is still to be added up.
  void before_reuse(const Slot& slot);
  /// `step` counts this update, and the slot's `finished` is recorded.
  void after_update(const Slot& slot, std::int64_t step);
  /// Makes the caller's stream see the rows that were renewed.
  void before_lookup(Stream stream);

  void take_scores(const std::function<void(const ScoreBlock&)>& visit);
  /// Waits for its streams.
  void finish();

 private:
  void reassign(const Slot& slot, std::int64_t step);
  void renew(const Slot& slot, const ops::Upkeep& upkeep);

  Context& context_;
  const Shards& shards_;
  const Ledgers& ledgers_;
  OwnedStream stream_;
  OwnedEvent reassigned_, renewed_;
  bool awaits_renewal_ = false;
  bool keeps_scores_ = false;
  /// Of any pruned shard.
  std::int64_t most_buckets_ = 0, most_rows_ = 0, most_lines_ = 0;
  std::optional<ScoreRing> ring_;
};

}  // namespace rowstow::runtime
