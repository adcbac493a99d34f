#include "rowstow/driver/reference_keys.hpp"

#include <algorithm>

namespace rowstow::driver {

using std::int64_t;

ReferenceKeys::Entry* ReferenceKeys::Entries::find(int64_t key) {
  return rows.contains(key) ? &by_row.at(rows.at(key)) : nullptr;
}

void ReferenceKeys::Entries::put(int64_t row, Entry entry) {
  if (by_row.contains(row)) erase(by_row.at(row).key);
  by_row[row] = entry;
  rows[entry.key] = row;
}

void ReferenceKeys::Entries::erase(int64_t key) {
  if (rows.contains(key)) by_row.erase(rows.at(key));
  rows.erase(key);
}

ReferenceKeys::ReferenceKeys(const Table& table)
    : table_(table),
      hashing_(*table.hashing),
      shape_(runtime::key_table_of(table, 0, table.num_embeddings)) {}

void ReferenceKeys::restore(const std::vector<runtime::StoredKey>& keys, bool waits,
                            bool keeps_rows) {
  if (waits && !hashing_.has_candidates()) return;
  runtime::KeyWindow window(table_, 0, table_.num_embeddings);
  for (int64_t row = 0; row < std::ssize(keys); ++row) {
    if (keeps_rows) window.put(row, keys[row]);
    if (!keeps_rows && keys[row].count > 0) window.insert(keys[row]);
  }
  for (int64_t row = 0; row < table_.num_embeddings; ++row) {
    const runtime::StoredKey owner = window[row];
    if (owner.count == 0) continue;
    (waits ? candidates_ : owners_).put(row, {owner.key, now_ - owner.age, owner.count});
  }
}

int64_t ReferenceKeys::frequency(const Entry& entry) const {
  return entry.count >> std::min<int64_t>((now_ - entry.last) / hashing_.half_life, 62);
}

std::optional<int64_t> ReferenceKeys::row_for(const Entries& entries, int64_t key,
                                              bool by_frequency) const {
  const ops::KeyPlace place = shape_.place_of(key);
  if (!entries.by_row.contains(place.home)) return place.home;
  std::vector<int64_t> free[2], evictable;
  for (const int choice : {0, 1}) {
    const int64_t set = choice == 0 ? place.home_set() : shape_.other_set(place);
    for (int64_t row = set; row < std::min(set + kKeyWays, shape_.rows); ++row) {
      if (!entries.by_row.contains(row)) {
        free[choice].push_back(row);
      } else if (entries.by_row.at(row).last != now_) {
        evictable.push_back(row);
      }
    }
  }
  if (free[1].size() > free[0].size()) return free[1][0];
  if (!free[0].empty()) return free[0][0];
  if (evictable.empty()) return std::nullopt;
  return std::ranges::min(evictable, {}, [&](int64_t row) {
    const Entry& entry = entries.by_row.at(row);
    return std::pair(by_frequency ? frequency(entry) : 0, entry.last);
  });
}

std::vector<int64_t> ReferenceKeys::sight(const std::set<int64_t>& keys) {
  ++now_;
  std::vector<int64_t> rowless, evicted;
  for (const int64_t key : keys) {
    if (Entry* owner = owners_.find(key)) {
      *owner = {key, now_, frequency(*owner) + 1};
      continue;
    }
    if (Entry* waiting = candidates_.find(key)) *waiting = {key, now_, waiting->count + 1};
    rowless.push_back(key);
  }
  for (const int64_t key : rowless) {
    const Entry* waiting = candidates_.find(key);
    const Entry entry{key, now_, waiting != nullptr ? waiting->count : 1};
    if (entry.count < hashing_.admit_after) {
      const auto row = waiting == nullptr ? row_for(candidates_, key, false) : std::nullopt;
      if (row) candidates_.put(*row, entry);
    } else if (const auto row =
                   row_for(owners_, key, hashing_.evict_by == KeyEviction::kFrequency)) {
      if (owners_.by_row.contains(*row)) evicted.push_back(owners_.by_row.at(*row).key);
      owners_.put(*row, entry);
      candidates_.erase(key);
    }
  }
  return evicted;
}

}  // namespace rowstow::driver
