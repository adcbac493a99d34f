#pragma once

#include <span>

#include "id_map/key_tables.hpp"
#include "rowstow/runtime/internal/key_window.hpp"

namespace rowstow::runtime {

/// Moves the keys of hashed shards between the device and the host. The pipeline must have settled.
/// Rows count within their shard, and `waits` picks the candidates instead of the owners.
class KeyIo {
 public:
  /// Whole buckets of any size, and few enough for the host.
  static constexpr std::int64_t kWindowRows = std::int64_t{1} << 20;

  KeyIo(Context& context, const Shards& shards, const KeyTables& keys)
      : context_(context), shards_(shards), keys_(keys) {}

  std::vector<StoredKey> read(int shard, std::int64_t first, std::int64_t count,
                              bool waits = false);
  /// An empty window from this row, which is a multiple of `kWindowRows`.
  KeyWindow window(int shard, std::int64_t first) const;
  /// Replaces the window's keys. Its owners' rows get first values and state if `renews`.
  void write(int shard, const KeyWindow& window, bool waits, bool renews);
  /// Replaces keys of the shard, in pinned memory, by their rows or -1.
  void find(int shard, std::span<std::int64_t> listed);

  // By table of the plan. They throw InputError unless it is hashed.

  /// Those with a row on this rank, rising.
  std::vector<std::int64_t> keys_of(int table);
  /// Throws InputError if a key repeats or is padding, or if this rank's shards lack room.
  void check_keys(int table, std::span<const std::int64_t> keys) { place(table, keys, false); }
  /// Forgets all keys, and gives each of these a row with first values.
  void set_keys(int table, std::span<const std::int64_t> keys) { place(table, keys, true); }

 private:
  std::vector<int> shards_of(int table) const;
  void place(int table, std::span<const std::int64_t> keys, bool apply);

  Context& context_;
  const Shards& shards_;
  const KeyTables& keys_;
};

/// For keys that do not all get a row.
InputError no_room_for_keys(const std::string& source, const TableGrid& grid);

}  // namespace rowstow::runtime
