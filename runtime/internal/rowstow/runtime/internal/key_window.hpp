#pragma once

#include <optional>
#include <vector>

#include "rowstow/runtime/internal/key_table.hpp"

namespace rowstow::runtime {

/// A row's owner, as it is stored. A row without one is all zeros.
struct StoredKey {
  std::int64_t key = 0;
  /// The training batches since its last sighting, and its sightings.
  std::uint32_t age = 0, count = 0;
};

/// Some whole buckets of a hashed table's keys in host memory. Rows count from the window's first.
class KeyWindow {
 public:
  /// Without keys.
  KeyWindow(const Table& table, std::int64_t first_row, std::int64_t rows);
  KeyWindow(KeyWindow&&) = default;

  const ops::KeyTable& view() const { return view_; }
  StoredKey operator[](std::int64_t row) const;
  bool holds(std::int64_t key) const { return view_.holds(view_.place_of(key)); }
  /// Or -1.
  std::int64_t row_of(std::int64_t key) const;

  /// The padding key gets no row, even if it was saved with one.
  void put(std::int64_t row, StoredKey owner);
  /// Gives a row to a key that the window `holds`, moving others between their two sets if need be.
  /// Returns false if no such moves make room.
  bool insert(StoredKey owner);
  /// Whether each key is there once, and where a search finds it. Kernels trust that.
  bool is_sound() const;

 private:
  /// Frees a row of the set, or returns -1.
  std::int64_t vacate(std::int64_t set, std::vector<bool>& tried);

  /// They hold ages in place of batch numbers.
  std::vector<ops::KeyEntry> entries_;
  std::vector<std::uint64_t> tags_;
  ops::KeyTable view_;
  std::optional<std::int64_t> padding_;
};

/// The view of these rows of a hashed table, without its arrays.
ops::KeyTable key_table_of(const Table& table, std::int64_t first_row, std::int64_t rows);
constexpr std::int64_t tag_words(std::int64_t rows) {
  return (rows + kKeyWays - 1) / kKeyWays * (kKeyWays / 8);
}

}  // namespace rowstow::runtime
