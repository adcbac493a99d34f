#include "rowstow/driver/reference_remap.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <set>

#include "rowstow/runtime/internal/numbers.hpp"

namespace rowstow::driver {

using std::int64_t;
using std::uint64_t;

ReferenceRemap::ReferenceRemap(const Table& table)
    : pruning_(*table.pruning),
      buckets_(table.num_embeddings, pruning_),
      order_(RowOrder::kScrambled, table.num_embeddings, qualified_name(table)) {}

std::vector<int64_t> ReferenceRemap::owners_of(int64_t bucket) const {
  if (owners_.contains(bucket)) return owners_.at(bucket);
  std::vector<int64_t> first(buckets_.own_rows(bucket));
  std::iota(first.begin(), first.end(), buckets_.first_position(bucket));
  return first;
}

int64_t ReferenceRemap::row_of(int64_t id) const {
  const int64_t position = order_.position_of(id);
  const int64_t bucket = buckets_.of_position(position);
  const std::vector<int64_t> owners = owners_of(bucket);
  // The shared row follows the owned ones.
  return buckets_.first_row(bucket) + (std::ranges::find(owners, position) - owners.begin());
}

RowScore ReferenceRemap::scores_of(int64_t row) const {
  if (buckets_.is_shared(row)) return {-1, 0, 0};
  const int64_t position = owners_of(buckets_.of_row(row))[row % pruning_.bucket_rows];
  const Sums sums = sums_.contains(position) ? sums_.at(position) : Sums{};
  return {order_.id_at(position), static_cast<float>(sums.score) * kScoreUnit,
          static_cast<float>(sums.utility) / 16};
}

void ReferenceRemap::restore(int64_t position, int row_in_bucket, uint64_t utility,
                             uint64_t score) {
  if (!pruning_.has_scores()) score = 0;
  if (utility > 0 || score > 0) sums_[position] = {utility, score};
  const int64_t bucket = buckets_.of_position(position);
  const bool as_at_first = position == buckets_.first_position(bucket) + row_in_bucket;
  if (as_at_first || row_in_bucket >= buckets_.own_rows(bucket)) return;
  if (!owners_.contains(bucket)) owners_.emplace(bucket, owners_of(bucket));
  owners_[bucket][row_in_bucket] = position;
}

void ReferenceRemap::add(int64_t id, double score, int64_t step) {
  Sums& sums = sums_[order_.position_of(id)];
  if ((ops::mix(step) >> 1) % pruning_.sample_interval == 0) {
    sums.utility = std::min(sums.utility + 16, uint64_t{1} << 31);
  }
  if (pruning_.has_scores()) {
    sums.score =
        std::min<uint64_t>(sums.score + std::llround(score / kScoreUnit), uint64_t{1} << 62);
  }
}

uint64_t ReferenceRemap::worth_of(int64_t position) const {
  const auto found = sums_.find(position);
  if (found == sums_.end()) return 0;
  const uint64_t sum =
      pruning_.evict_by == EvictBy::kScores ? found->second.score : found->second.utility;
  const uint64_t unit = std::max<uint64_t>(std::bit_floor(sum) / 4, 1);
  return sum / unit * unit;
}

void ReferenceRemap::reassign(int64_t bucket, std::vector<int64_t>& changed) {
  std::vector<int64_t>& owners = owners_[bucket] = owners_of(bucket);
  const std::set<int64_t> before(owners.begin(), owners.end());
  // Owners first, so that they win ties.
  std::vector<int64_t> ranked(before.begin(), before.end());
  const auto end = sums_.lower_bound(buckets_.first_position(bucket + 1));
  for (auto entry = sums_.lower_bound(buckets_.first_position(bucket)); entry != end; ++entry) {
    if (!before.contains(entry->first)) ranked.push_back(entry->first);
  }
  std::ranges::stable_sort(ranked, std::greater(), [&](int64_t at) { return worth_of(at); });
  const std::set<int64_t> after(ranked.begin(), ranked.begin() + std::ssize(owners));

  std::vector<int64_t> losers, winners;
  std::ranges::set_difference(before, after, std::back_inserter(losers));
  std::ranges::set_difference(after, before, std::back_inserter(winners));
  for (std::size_t i = 0; i < losers.size(); ++i) {
    const auto owner = std::ranges::find(owners, losers[i]);
    *owner = winners[i];
    changed.push_back(buckets_.first_row(bucket) + (owner - owners.begin()));
  }
}

std::vector<int64_t> ReferenceRemap::end_step(int64_t step) {
  std::vector<int64_t> changed;
  if (step % pruning_.interval != 0) return changed;
  std::set<int64_t> used;
  for (const auto& [position, sums] : sums_) used.insert(buckets_.of_position(position));
  for (const int64_t bucket : used) reassign(bucket, changed);
  const auto factor = static_cast<unsigned __int128>(std::llround(pruning_.decay * 65536));
  for (auto& [position, sums] : sums_) {
    sums = {static_cast<uint64_t>(sums.utility * factor / 65536),
            static_cast<uint64_t>(sums.score * factor / 65536)};
  }
  return changed;
}

}  // namespace rowstow::driver
