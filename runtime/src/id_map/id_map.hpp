#pragma once

#include "step/slot.hpp"

namespace rowstow::runtime {

/// How an owner turns the ids that it receives into rows of its shards. The pipeline calls these
/// hooks and knows nothing else of the map. In this base class every id is its own row.
class IdMap {
 public:
  virtual ~IdMap() = default;

  /// Whether any of the steps in (from, to] ends by giving rows to other ids. A batch is not mapped
  /// until all such steps before it are enqueued.
  virtual bool changes_within(std::int64_t /*from*/, std::int64_t /*to*/) const { return false; }

  // In the order in which a batch meets them.

  /// Keeps the input stream from overwriting a slot that the map still reads.
  virtual void before_reuse(const Slot&) {}
  /// On the input stream: gives each of the slot's `positions` the key and address of its row.
  virtual void map(const Slot&, const ops::RowKeys&) {}
  /// On the input stream, once the rows are de-duplicated: adds to the slot's counters.
  virtual void count(const Slot&) {}
  /// Makes the caller's stream see the rows that changed hands.
  virtual void before_lookup(Stream) {}
  /// `step` counts this update, and the slot's `finished` is recorded.
  virtual void after_update(const Slot&, std::int64_t /*step*/) {}

  virtual void take_scores(const std::function<void(const ScoreBlock&)>&) {}
  /// Waits for its streams.
  virtual void finish() {}
};

/// Pruning's map on a rank with pruned shards, and else the identity.
std::unique_ptr<IdMap> make_id_map(Context& context, const Shards& shards,
                                   const RemapTables& remaps);

}  // namespace rowstow::runtime
