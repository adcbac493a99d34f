#pragma once

#include <optional>
#include <set>
#include <unordered_map>
#include <vector>

#include "rowstow/runtime/internal/key_window.hpp"

namespace rowstow::driver {

/// Hashing by its documented rules, in dictionaries. Only the choice of a key's two sets is the
/// runtime's code.
class ReferenceKeys {
 public:
  explicit ReferenceKeys(const Table& table);

  bool has_row(std::int64_t key) const { return owners_.rows.contains(key); }
  /// Takes the keys of a checkpoint, in the order of their rows.
  void restore(const std::vector<runtime::StoredKey>& keys, bool waits, bool keeps_rows);
  /// The distinct keys of one training batch. Returns those that lose their rows.
  std::vector<std::int64_t> sight(const std::set<std::int64_t>& keys);

 private:
  struct Entry {
    std::int64_t key, last, count;
  };
  struct Entries {
    std::unordered_map<std::int64_t, Entry> by_row;
    std::unordered_map<std::int64_t, std::int64_t> rows;

    Entry* find(std::int64_t key);
    void put(std::int64_t row, Entry entry);
    void erase(std::int64_t key);
  };

  std::int64_t frequency(const Entry& entry) const;
  std::optional<std::int64_t> row_for(const Entries& entries, std::int64_t key,
                                      bool by_frequency) const;

  Table table_;
  Hashing hashing_;
  ops::KeyTable shape_;
  std::int64_t now_ = 0;
  Entries owners_, candidates_;
};

}  // namespace rowstow::driver
