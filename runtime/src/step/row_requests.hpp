#pragma once

#include "step/deduplication.hpp"

namespace rowstow::runtime {

/// The input side of the `rows` and `host_rows` exchanges, on the input stream. ops/requests.hpp
/// introduces the terms. The input dist has one only if the plan uses these exchanges.
class RowRequests {
 public:
  RowRequests(Context& context, const Deduplication& deduplication);

  /// After the offsets are checked: de-duplicates the ids, and writes how many requests each shard
  /// gets into the sent `lengths`.
  void collect(Slot& slot, ops::ErrorFlags* errors, std::uint32_t* lengths);
  /// After the send splits are measured.
  void write(const Slot& slot, ops::SentIds sent);
  /// After the payloads have their room: lists the IdCounts, and tells each id where its row will
  /// be.
  void receive(const Slot& slot);

  /// The batch as the first tier sees it: each de-duplicated table is a replica of its own.
  ops::Inputs own_inputs(const Slot& slot) const;
  /// What lookups and gradients need to know of a tier.
  struct TierViews {
    const ops::ShardView* shards = nullptr;
    const ops::SegmentView* segments = nullptr;
    int shard_count = 0, segment_count = 0, pooled_segments = 0;
    std::uint64_t keys = 0;
    bool hashed = false;
  };
  const TierViews& tier(int index) const { return tiers_[index]; }

 private:
  void describe_first_tier();
  void describe_second_tier();
  ops::ShardView shard_of(int index, int tier, std::int64_t ids);
  void relay(Slot& slot);
  /// Gives the ids of hashed tables their sort keys.
  void number_keys(const Slot& slot, int tier);
  void deduplicate(const Slot& slot, int tier);
  ops::RowKeys keys_of(int tier) const;

  Context& context_;
  const Deduplication& deduplication_;
  const RowRoutes& routes_;
  const ops::RowsView* views_;
  const ops::CountedSplit* counted_;
  TierViews tiers_[2];
  /// The fields of `own_inputs` that differ from the batch's.
  ops::Inputs own_{};
  std::uint32_t* own_lengths_;
  ops::SentIds own_ids_{};
  /// Says that nothing is wrong: the batch's own verdict comes later.
  const ops::Fault* no_fault_;
  ops::Deduplicate sort_{};
  ops::Lists lists_{};
  const std::uint8_t* near_ = nullptr;
  std::uint32_t* first_runs_;
  int max_blocks_ = 1;
};

/// Calls `visit(link, first, end)` for each stretch of equal links.
template <class Visit>
void for_messages(const std::vector<Link>& links, Visit visit) {
  for (std::size_t first = 0, end = 0; first < links.size(); first = end) {
    while (end < links.size() && links[end] == links[first]) ++end;
    visit(links[first], first, end);
  }
}

}  // namespace rowstow::runtime
