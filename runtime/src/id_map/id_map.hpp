#pragma once

#include "id_map/key_tables.hpp"
#include "step/slot.hpp"

namespace rowstow::runtime {

/// What mapping a batch needs of its lane.
struct MapBuffers {
  const Shards& shards;
  ops::RowKeys keys;
  ops::KeyScratch scratch;
};

/// How an owner turns the ids that it receives into rows of its shards. The pipeline calls these
/// hooks and knows nothing else of the map. In this base class every id is its own row.
class IdMap {
 public:
  virtual ~IdMap() = default;

  /// Whether any of the steps in (from, to] ends by giving rows to other ids. A batch is not mapped
  /// until all such steps before it are enqueued.
  virtual bool changes_within(std::int64_t /*from*/, std::int64_t /*to*/) const { return false; }
  /// Whether mapping a batch that `admits` changes the map. It is then ahead of the weights until
  /// the batch is looked up, or unmapped.
  virtual bool runs_ahead() const { return false; }

  // In the order in which a batch meets them.

  /// Keeps the input stream from overwriting a slot that the map still reads.
  virtual void before_reuse(const Slot&) {}
  /// On the input stream, once the ids have arrived. All ranks call it alike, and it may exchange.
  virtual void receive(const Slot&, const Shards&) {}
  /// On the input stream: gives each of the slot's `positions` the key and address of its row.
  virtual void map(const Slot&, const MapBuffers&) {}
  /// On the input stream: takes back what the last `map` that still stands has changed.
  virtual void unmap(const Slot&, const Shards&) {}
  /// On the input stream, once the rows are de-duplicated: adds to the slot's counters.
  virtual void count(const Slot&) {}
  /// Makes the caller's stream see the rows that changed hands.
  virtual void before_lookup(Stream) {}
  /// On the caller's stream, once the batch's rows are fetched: what `map` changed becomes final.
  virtual void admit(const Slot&, const Shards&, Stream) {}
  /// `step` counts this update, and the slot's `finished` is recorded.
  virtual void after_update(const Slot&, std::int64_t /*step*/) {}

  virtual void take_scores(const std::function<void(const ScoreBlock&)>&) {}
  /// Waits for its streams.
  virtual void finish() {}
};

/// Pruning's map on a rank with pruned shards, and else the identity.
std::unique_ptr<IdMap> make_pruner(Context& context, const Shards& shards,
                                   const RemapTables& remaps);
/// That, and hashing's on a rank with hashed shards.
std::unique_ptr<IdMap> make_id_map(Context& context, const Shards& shards,
                                   const RemapTables& remaps, KeyTables& keys);

}  // namespace rowstow::runtime
