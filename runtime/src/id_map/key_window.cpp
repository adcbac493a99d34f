#include "rowstow/runtime/internal/key_window.hpp"

#include "rowstow/spec/row_order.hpp"

namespace rowstow::runtime {

using std::int64_t;

ops::KeyTable key_table_of(const Table& table, int64_t first_row, int64_t rows) {
  return {.first_row = first_row,
          .rows = rows,
          .capacity = table.num_embeddings,
          .salt = RowMap(RowOrder::kScrambled, 1, qualified_name(table)).salt(),
          .bucket_rows = table.hashing->bucket_rows};
}

KeyWindow::KeyWindow(const Table& table, int64_t first_row, int64_t rows)
    : entries_(rows),
      tags_(tag_words(rows)),
      view_(key_table_of(table, first_row, rows)),
      padding_(table.padding_idx) {
  view_.entries = entries_.data();
  view_.tags = tags_.data();
}

StoredKey KeyWindow::operator[](int64_t row) const {
  return {entries_[row].key, entries_[row].seen.last(), entries_[row].seen.count()};
}

int64_t KeyWindow::row_of(int64_t key) const {
  const ops::KeyPlace place = view_.place_of(key);
  return view_.holds(place) ? view_.find(key, place) : -1;
}

void KeyWindow::put(int64_t row, StoredKey owner) {
  if (owner.count == 0 || owner.key == padding_) owner = {};
  view_.put(row, {owner.key,
                  ops::Sightings::of(ops::min(owner.count, ops::Sightings::kMost), owner.age)});
}

bool KeyWindow::insert(StoredKey owner) {
  const ops::KeyPlace place = view_.place_of(owner.key);
  int64_t row = view_.free_row(place);
  if (row < 0) {
    std::vector<bool> tried(view_.bucket_rows / kKeyWays);
    row = vacate(place.home_set(), tried);
    if (row < 0) row = vacate(view_.other_set(place), tried);
  }
  if (row >= 0) put(row, owner);
  return row >= 0;
}

int64_t KeyWindow::vacate(int64_t set, std::vector<bool>& tried) {
  if (const std::uint32_t ways = view_.free_ways(set); ways != 0) return set + ops::first_bit(ways);
  const int64_t in_bucket = set % view_.bucket_rows / kKeyWays;
  if (tried[in_bucket]) return -1;
  tried[in_bucket] = true;
  for (int64_t row = set; row < set + view_.ways_of(set); ++row) {
    const ops::KeyPlace place = view_.place_of(entries_[row].key);
    const int64_t to =
        vacate(place.home_set() == set ? view_.other_set(place) : place.home_set(), tried);
    if (to < 0) continue;
    view_.put(to, entries_[row]);
    return row;
  }
  return -1;
}

bool KeyWindow::is_sound() const {
  for (int64_t row = 0; row < view_.rows; ++row) {
    if (entries_[row].seen.word != 0 && row_of(entries_[row].key) != row) return false;
  }
  return true;
}

}  // namespace rowstow::runtime
