#include "checkpoint/key_file.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace rowstow::runtime {
namespace {

using std::int64_t;
using std::uint32_t;

/// The saved rows whose keys may have their homes in the window.
std::pair<int64_t, int64_t> saved_rows_for(const ops::KeyTable& window, const SavedTable& saved) {
  // A home is a hash scaled to the capacity, so homes keep their order.
  const auto scaled = [&](int64_t row) {
    return static_cast<int64_t>(static_cast<__uint128_t>(row) * saved.size.rows / window.capacity);
  };
  const int64_t bucket = saved.hashing->bucket_rows;
  return {
      scaled(window.first_row) / bucket * bucket,
      std::min((scaled(window.first_row + window.rows) / bucket + 1) * bucket, saved.size.rows)};
}

}  // namespace

std::vector<StoredKey> read_keys(const std::filesystem::path& folder,
                                 const std::vector<SavedShard>& files, int64_t first, int64_t end) {
  std::vector<StoredKey> keys;
  for (const SavedShard& file : files) {
    int64_t row = std::max<int64_t>(first - file.offset.rows, 0);
    const int64_t stop = std::min(end - file.offset.rows, file.size.rows);
    if (row >= stop) continue;
    ShardReader reader(folder, kKeyTensors, file);
    for (Block bytes{}; row < stop; ++row) {
      const int64_t i = row % file.rows_per_block;
      if (i == 0 || bytes[0] == nullptr) bytes = reader.read(row / file.rows_per_block);
      keys.push_back({static_cast<const int64_t*>(bytes[0])[i],
                      static_cast<const uint32_t*>(bytes[1])[i],
                      static_cast<const uint32_t*>(bytes[2])[i]});
    }
  }
  return keys;
}

void save_keys(SettledRank rank, int shard, CollectiveSection& section,
               const std::filesystem::path& folder, bool waits, SavedShard& saved) {
  saved.rows_per_block = kRowStagingBytes / sizeof(StoredKey);
  ShardWriter writer(folder, kKeyTensors, saved);
  for (int64_t block = 0; block < writer.shape().blocks(); ++block) {
    std::vector<int64_t> keys;
    std::vector<uint32_t> ages, counts;
    for (const StoredKey owner : rank.rows.keys().read(shard, writer.shape().first_row(block),
                                                       writer.shape().rows_in(block), waits)) {
      keys.push_back(owner.key);
      ages.push_back(owner.age);
      counts.push_back(owner.count);
    }
    writer.write(block, {keys.data(), ages.data(), counts.data()});
    section.heartbeat();
  }
  writer.finish();
}

void load_keys(SettledRank rank, int shard, CollectiveSection& section,
               const std::filesystem::path& folder, const SavedTable& saved, bool apply,
               const std::function<void(const MovedRows&)>& take_rows) {
  const TableGrid& grid = rank.shards.table_of(shard);
  const Hashing& hashing = *grid.table->hashing;
  const bool stays = saved.size.rows == grid.table->num_embeddings &&
                     saved.hashing->bucket_rows == hashing.bucket_rows;
  KeyIo& io = rank.rows.keys();
  for (int64_t first = 0; first < rank.shards[shard].rows; first += KeyIo::kWindowRows) {
    for (const bool waits : {false, true}) {
      if (waits && !hashing.has_candidates()) continue;
      KeyWindow window = io.window(shard, first);
      const ops::KeyTable& view = window.view();
      const auto [begin, end] = stays ? std::pair(view.first_row, view.first_row + view.rows)
                                      : saved_rows_for(view, saved);
      const std::vector<StoredKey> keys =
          read_keys(folder, waits ? saved.hashing->candidates : saved.hashing->keys, begin, end);
      for (int64_t i = 0; i < std::ssize(keys); ++i) {
        if (stays) {
          window.put(i, keys[i]);
        } else if (keys[i].count > 0 && window.holds(keys[i].key) && !window.insert(keys[i])) {
          // A candidate may be forgotten at any time.
          if (!waits) throw no_room_for_keys(folder.parent_path().string(), grid);
        }
      }
      if (!window.is_sound()) {
        throw InputError(
            fmt::format("{}: table {} has a key twice, or in a row that it cannot have",
                        folder.string(), grid.name),
            "restore the checkpoint from a copy");
      }
      if (apply) io.write(shard, window, waits, /*renews=*/!waits);
      section.heartbeat();
      if (waits) continue;

      MovedRows moved{begin, std::vector<int64_t>(keys.size())};
      for (int64_t i = 0; i < std::ssize(keys); ++i) {
        const int64_t row = stays ? i : keys[i].count > 0 ? window.row_of(keys[i].key) : -1;
        moved.rows[i] = row < 0 ? -1 : first + row;
      }
      take_rows(moved);
    }
  }
}

}  // namespace rowstow::runtime
