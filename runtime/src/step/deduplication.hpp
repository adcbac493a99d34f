#pragma once

#include "id_map/id_map.hpp"

namespace rowstow::runtime {

/// Finds the distinct rows among the ids that an owner has received, on the input stream. Its keys
/// are not per batch, so each batch is indexed before the next is described, unless the slots keep
/// the ids for an IdMap.
class Deduplication {
 public:
  Deduplication(Context& context, const Shards& shards, IdMap& id_map);

  /// Notes which bag each received id belongs to.
  void describe(Slot& slot, const std::int64_t* rows, const float* weights);
  /// Maps the ids to rows, sorts these into runs and records `indexed`.
  void index(const Slot& slot);

  const ops::SegmentView* segments() const { return segments_; }
  /// Free between this class's calls, and large enough to scan a step's bags.
  ops::SortWorkspace workspace() const { return sort_.workspace; }
  /// Stands for an output or a gradient that the caller does not give.
  ops::Rows no_rows() const { return {const_cast<std::byte*>(keys_.zero_row), 0, 0}; }

 private:
  Context& context_;
  const Shards& shards_;
  IdMap& id_map_;
  const ops::SegmentView* segments_;
  const std::uint32_t* received_bags_ = nullptr;
  ops::RowKeys keys_{};
  ops::KeyScratch scratch_{};
  ops::Deduplicate sort_{};
};

}  // namespace rowstow::runtime
