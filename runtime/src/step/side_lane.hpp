#pragma once

#include <memory>

#include "step/stages.hpp"

namespace rowstow::runtime {

/// A second set of buffers over the same rows, for one batch of any size at a time. With batches 5
/// and 6 prefetched, an evaluation batch passes through here and is looked up before 5, so that the
/// queue need not be emptied. It grows when
/// a batch needs that, and is given up when it has long been much too large. All ranks decide
/// alike, so they make the same exchanges.
class SideLane {
 public:
  struct Buffers {
    Buffers(const Stages& base, const Spec& larger, const RemapTables& remaps);

    Context context;
    Shards shards;
    Stages stages;
    Slot slot;
  };

  SideLane(const Stages& base, const RemapTables& remaps) : base_(base), remaps_(remaps) {}

  /// Null if there are none now.
  Buffers* buffers() const { return buffers_.get(); }

  /// Agrees with the other ranks on the sizes that their batches need. Returns whether the buffers
  /// have them.
  bool holds(const Batch& batch);
  /// Notes that a shard of the table may get every id that the ranks have.
  void expect_worst(int table) { worst_case_[table] = true; }
  /// Notes an update through either lane. Returns whether to give the buffers up.
  bool is_wasteful();

  // No enqueued work may use the buffers.

  void rebuild();
  void drop();

 private:
  const Stages& base_;
  Context& context_ = base_.context;
  const RemapTables& remaps_;
  std::unique_ptr<Buffers> buffers_;
  /// The samples of each feature and then the ids of each table: what the buffers have room for,
  /// what the last batch needs, and the most that any has needed lately.
  std::vector<std::int64_t> room_, needed_, lately_;
  std::vector<bool> worst_case_ = std::vector<bool>(context_.plan.tables.size());
  int updates_ = 0;
};

}  // namespace rowstow::runtime
