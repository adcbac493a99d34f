#include <algorithm>
#include <utility>

#include "id_map/id_map.hpp"

namespace rowstow::runtime {
namespace {

/// Gives rows to the keys of hashed shards, and leaves the other shards to another map. The host
/// only numbers the batches, and reads nothing back.
///
///     input stream    map(b + 1): find, admit, evict
///     caller's        admit(b): first values for the new owners; lookup(b), update(b)
class Hasher final : public IdMap {
 public:
  Hasher(Context& context, KeyTables& keys, std::unique_ptr<IdMap> others, bool maps_all)
      : context_(context), keys_(keys), others_(std::move(others)), maps_all_(maps_all) {}

  bool runs_ahead() const override { return true; }
  void receive(const Slot& slot, const Shards& shards) override;
  void map(const Slot& slot, const MapBuffers& buffers) override;
  void unmap(const Slot& slot, const Shards& shards) override;
  void admit(const Slot& slot, const Shards& shards, Stream stream) override;

  bool changes_within(std::int64_t from, std::int64_t to) const override {
    return others_->changes_within(from, to);
  }
  void before_reuse(const Slot& slot) override { others_->before_reuse(slot); }
  void count(const Slot& slot) override { others_->count(slot); }
  void before_lookup(Stream stream) override { others_->before_lookup(stream); }
  void after_update(const Slot& slot, std::int64_t step) override {
    others_->after_update(slot, step);
  }
  void take_scores(const std::function<void(const ScoreBlock&)>& visit) override {
    others_->take_scores(visit);
  }
  void finish() override { others_->finish(); }

 private:
  /// For at most one item for each key that the shards hear of.
  static ops::Grid by_key(const Slot& slot, const Shards& shards, const std::uint32_t* count) {
    const Shards::Hashed& hashed = shards.hashed();
    const std::int64_t most =
        hashed.replicas.count > 0 ? hashed.id_capacity : std::min(slot.max_ids, hashed.id_capacity);
    return {most, 1, 1, count};
  }

  Context& context_;
  KeyTables& keys_;
  std::unique_ptr<IdMap> others_;
  bool maps_all_;
};

void Hasher::receive(const Slot& slot, const Shards& shards) {
  const Shards::Hashed& hashed = shards.hashed();
  if (hashed.replicas.count == 0) return;
  Stream stream = context_.input_stream;
  context_.launch(ops::ShareKeys{{hashed.max_replica_ids, hashed.replicas.count},
                                 hashed.replicas,
                                 slot.lookups,
                                 slot.positions,
                                 slot.key_log.shared},
                  stream);
  context_.exchanger.list_all_gather(slot.key_log.shared, 8 * hashed.replicas.share);
  context_.exchanger.exchange(stream);
  context_.end_stage(Stage::kExchange, stream);
}

void Hasher::map(const Slot& slot, const MapBuffers& buffers) {
  others_->map(slot, buffers);
  Stream stream = context_.input_stream;
  const Shards& shards = buffers.shards;
  const ops::KeyLog& log = slot.key_log;
  keys_.now += slot.admits;
  const ops::KeyBatch batch{slot.lookups, keys_.on_device(), log,       buffers.scratch,
                            buffers.keys, slot.inputs.fault, keys_.now, slot.admits};
  context_.device.zero_async(log.counts, shards.count() * Bytes{sizeof *log.counts}, stream);
  context_.device.zero_async(log.totals, sizeof *log.totals, stream);
  context_.launch(
      ops::FindKeys{
          {slot.max_ids, 1, 1, slot.received_ids}, batch, slot.segments, slot.positions, maps_all_},
      stream);
  const ops::KeyReplicas& replicas = shards.hashed().replicas;
  const ops::Grid shared{shards.hashed().max_replica_ids,
                         replicas.count * context_.plan.world_size};
  context_.launch(ops::FindSharedKeys{shared, batch, replicas}, stream);

  const ops::Grid misses = by_key(slot, shards, &log.totals->misses);
  context_.launch(ops::ListNewKeys{misses, batch}, stream);
  if (slot.admits) context_.launch(ops::AdmitKeys{misses, batch}, stream);
  context_.launch(ops::MapNewKeys{misses, batch}, stream);
}

void Hasher::unmap(const Slot& slot, const Shards& shards) {
  if (!slot.admits) return;
  --keys_.now;
  Stream stream = context_.input_stream;
  const ops::KeyLog& log = slot.key_log;
  const ops::KeyShard* keys = keys_.on_device();
  context_.launch(
      ops::UndoKeyChanges{by_key(slot, shards, &log.totals->changes), keys, log.changes}, stream);
  context_.launch(ops::UndoTouches{by_key(slot, shards, &log.totals->touches), keys, log.touches},
                  stream);
}

void Hasher::admit(const Slot& slot, const Shards& shards, Stream stream) {
  if (!slot.admits) return;
  ops::Grid changes = by_key(slot, shards, &slot.key_log.totals->changes);
  changes.lanes = 4 * shards.summary().lanes;
  context_.launch(ops::RenewKeyRows{changes, slot.lookups, keys_.on_device(), slot.key_log.changes},
                  stream);
  context_.end_stage(Stage::kRoute, stream);
}

}  // namespace

std::unique_ptr<IdMap> make_id_map(Context& context, const Shards& shards,
                                   const RemapTables& remaps, KeyTables& keys) {
  std::unique_ptr<IdMap> others = make_pruner(context, shards, remaps);
  if (shards.hashed().count == 0) return others;
  return std::make_unique<Hasher>(context, keys, std::move(others), !remaps.any());
}

}  // namespace rowstow::runtime
