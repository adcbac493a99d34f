#include "reuse_counter.hpp"

#include <algorithm>
#include <array>
#include <bit>

namespace rowstow::profiler {

void ReuseCounter::add(std::span<const std::int64_t> rows) {
  // The table is far larger than the processor's caches, so each slot is fetched this far ahead.
  constexpr std::size_t kAhead = 16;
  std::array<std::uint64_t, kAhead> hashes{};
  for (std::size_t i = 0; i < rows.size() + kAhead; ++i) {
    std::uint64_t& hash = hashes[i % kAhead];
    if (i >= kAhead) visit(hash);
    if (i >= rows.size()) continue;
    hash = hash_of(rows[i]);
    table_.prefetch(hash);
  }
}

[[gnu::always_inline]] inline void ReuseCounter::visit(std::uint64_t hash) {
  Group& batch = groups_.back();
  if (std::countr_zero(hash) < batch.level) return;
  const auto current = static_cast<std::uint32_t>(groups_.size() - 1);
  RowTable::Slot& slot = table_.find(hash);
  if (slot.value == current) return;
  batch.rows += std::int64_t{1} << batch.level;
  if (slot.value != RowTable::kEmpty) {
    Group& last_use = groups_[slot.value];
    if (last_use.reused == 0) reused_groups_.push_back(std::uint32_t{slot.value});
    last_use.reused += std::int64_t{1} << last_use.level;
    slot.value = current;
    return;
  }
  table_.insert(slot, hash, current);
  if (table_.size() > max_rows_) {
    raise_levels();
    sweep();
  }
}

void ReuseCounter::end_batch() {
  if (groups_.back().rows == 0 && reused_groups_.empty()) return;
  // Every distance is taken before any row moves.
  for (const std::uint32_t index : reused_groups_) {
    const Group& group = groups_[index];
    histogram_.add(group.reused, older_.total() - older_.sum(index + 1), group.rows);
  }
  for (const std::uint32_t index : reused_groups_) {
    Group& group = groups_[index];
    reuses_ += group.reused;
    older_.add(index, -group.reused);
    group.rows -= group.reused;
    group.reused = 0;
  }
  reused_groups_.clear();
  lookups_ += groups_.back().rows;
  older_.push_back(groups_.back().rows);
  groups_.emplace_back();

  const std::size_t full_sizes = SizeGrid::index_of(older_.total()) + 1;
  if (full_sizes > totals_when_full_.size()) totals_when_full_.resize(full_sizes, totals());
  if (groups_.size() > sweep_at_groups_) sweep();
}

int ReuseCounter::level_at(std::int64_t depth, const Group& group) const {
  constexpr int kMaxLevel = 40;  // one row of the largest table
  const auto steps = static_cast<std::uint64_t>(std::max<std::int64_t>(0, depth - 1)) / level_rows_;
  return std::clamp(static_cast<int>(std::bit_width(steps)), group.level, kMaxLevel);
}

/// Picks levels that should keep a third of the limit, so that sweeps are rare.
void ReuseCounter::raise_levels() {
  const auto newest_first = [&](auto use) {
    std::int64_t depth = 0;
    for (auto group = groups_.rbegin(); group != groups_.rend(); ++group) {
      const std::int64_t rows = group->rows - group->reused;
      depth += rows;
      use(*group, rows, level_at(depth, *group));
    }
  };
  for (; level_rows_ > 1; level_rows_ = level_rows_ * 3 / 4) {
    double kept = 0;
    newest_first([&](const Group&, std::int64_t rows, int level) {
      kept += static_cast<double>(rows) / static_cast<double>(std::int64_t{1} << level);
    });
    if (3 * kept <= static_cast<double>(max_rows_)) break;
  }
  newest_first([](Group& group, std::int64_t, int level) { group.level = level; });
  exact_ = false;
}

/// Drops the rows below their group's level, and the groups that have no rows. May run in the
/// middle of a batch.
void ReuseCounter::sweep() {
  std::vector<std::uint32_t> new_index(groups_.size());
  std::uint32_t kept = 0;
  for (std::size_t i = 0; i < groups_.size(); ++i) {
    if (groups_[i].rows == 0 && i + 1 < groups_.size()) continue;
    groups_[i].rows = groups_[i].reused;
    groups_[kept] = groups_[i];
    new_index[i] = kept++;
  }
  groups_.resize(kept);
  for (std::uint32_t& index : reused_groups_) index = new_index[index];

  table_.rewrite([&](std::uint64_t hash, std::uint32_t index) {
    Group& group = groups_[new_index[index]];
    const bool stays = std::countr_zero(hash) >= group.level;
    group.rows += std::int64_t{stays} << group.level;
    return new_index[index] | (RowTable::kEmpty * !stays);
  });

  older_.clear();
  for (std::size_t i = 0; i + 1 < groups_.size(); ++i) older_.push_back(groups_[i].rows);
  // A sweep costs a pass over the table, which this many new batches pay for.
  sweep_at_groups_ = groups_.size() + table_.slots() / 4;
}

}  // namespace rowstow::profiler
