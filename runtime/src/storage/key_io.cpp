#include "storage/key_io.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace rowstow::runtime {

using std::int64_t;

InputError no_room_for_keys(const std::string& source, const TableGrid& grid) {
  return InputError(fmt::format("{}: the {} rows of table {} have no room for some of the keys",
                                source, grid.table->num_embeddings, grid.name),
                    "raise its num_embeddings until the keys fill at most four fifths of it, in "
                    "whole buckets of at least 1024 rows");
}

std::vector<StoredKey> KeyIo::read(int shard, int64_t first, int64_t count, bool waits) {
  std::vector<ops::KeyEntry> entries(count);
  context_.copy_array(entries.data(), keys_[shard].table(waits).entries + first, count,
                      context_.input_stream);
  context_.exchanger.finish(context_.input_stream);
  std::vector<StoredKey> stored(count);
  std::ranges::transform(entries, stored.begin(), [&](ops::KeyEntry entry) {
    if (entry.seen.word == 0) return StoredKey{};
    return StoredKey{entry.key, keys_.now - entry.seen.last(), entry.seen.count()};
  });
  return stored;
}

KeyWindow KeyIo::window(int shard, int64_t first) const {
  const ops::ShardView& view = shards_[shard];
  return {*shards_.table_of(shard).table, view.first_row + first,
          std::min(kWindowRows, view.rows - first)};
}

void KeyIo::write(int shard, const KeyWindow& window, bool waits, bool renews) {
  const ops::KeyTable& from = window.view();
  const ops::KeyTable& to = keys_[shard].table(waits);
  const int64_t first = from.first_row - to.first_row;
  std::vector<ops::KeyEntry> entries(from.rows);
  for (int64_t row = 0; row < from.rows; ++row) {
    const StoredKey owner = window[row];
    if (owner.count == 0) continue;
    entries[row] = {owner.key, ops::Sightings::of(owner.count, keys_.now - owner.age)};
  }
  Stream stream = context_.input_stream;
  context_.copy_array(to.entries + first, entries.data(), from.rows, stream);
  context_.copy_array(to.tags + tag_words(first), from.tags, tag_words(from.rows), stream);
  if (renews) {
    context_.launch(ops::StartKeyRows{{from.rows, 1, shards_[shard].columns},
                                      shards_.on_device() + shard,
                                      keys_.on_device() + shard,
                                      first},
                    stream);
  }
  // Even a row that keeps its weights may now be another key's, which a delta must tell.
  std::vector<std::uint32_t> marks;
  if (std::uint32_t* changed = shards_[shard].changed; changed != nullptr && !waits && !renews) {
    marks.assign((from.rows + 31) / 32, ~0U);
    context_.copy_array(changed + first / 32, marks.data(), std::ssize(marks), stream);
  }
  context_.exchanger.finish(stream);
}

void KeyIo::find(int shard, std::span<int64_t> listed) {
  context_.launch(ops::FindKeyRows{{std::ssize(listed)}, keys_[shard].owners, listed.data()},
                  context_.input_stream);
  context_.exchanger.finish(context_.input_stream);
}

std::vector<int> KeyIo::shards_of(int table) const {
  const TableGrid& grid = context_.plan.tables[table];
  if (!grid.table->hashing) {
    throw InputError(fmt::format("table {} has no keys, since it is not hashed", grid.name));
  }
  std::vector<int> held;
  for (int shard = 0; shard < shards_.count(); ++shard) {
    if (shards_[shard].table == table) held.push_back(shard);
  }
  return held;
}

std::vector<int64_t> KeyIo::keys_of(int table) {
  std::vector<int64_t> keys;
  for (const int shard : shards_of(table)) {
    const int64_t rows = shards_[shard].rows;
    for (int64_t first = 0; first < rows; first += kWindowRows) {
      for (const StoredKey owner : read(shard, first, std::min(kWindowRows, rows - first))) {
        if (owner.count > 0) keys.push_back(owner.key);
      }
    }
  }
  std::ranges::sort(keys);
  // Column shards have the same keys.
  keys.erase(std::unique(keys.begin(), keys.end()), keys.end());
  return keys;
}

void KeyIo::place(int table, std::span<const int64_t> keys, bool apply) {
  const TableGrid& grid = context_.plan.tables[table];
  for (const int shard : shards_of(table)) {
    const ops::KeyTable& owners = keys_[shard].owners;
    std::vector<std::vector<int64_t>> by_window((owners.rows - 1) / kWindowRows + 1);
    for (const int64_t key : keys) {
      const ops::KeyPlace place = owners.place_of(key);
      if (owners.holds(place)) by_window[place.home / kWindowRows].push_back(key);
    }
    for (int64_t first = 0; first < owners.rows; first += kWindowRows) {
      KeyWindow placed = window(shard, first);
      if (apply && grid.table->hashing->has_candidates()) write(shard, placed, true, false);
      for (const int64_t key : by_window[first / kWindowRows]) {
        if (key == grid.table->padding_idx || placed.row_of(key) >= 0) {
          throw InputError(fmt::format("key {} of table {} {}", key, grid.name,
                                       key == grid.table->padding_idx
                                           ? "is its padding, which has no row"
                                           : "is given twice"));
        }
        if (!placed.insert({key, 0, 1}))
          throw no_room_for_keys(fmt::format("{} keys", keys.size()), grid);
      }
      if (apply) write(shard, placed, false, true);
    }
  }
}

}  // namespace rowstow::runtime
