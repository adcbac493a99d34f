#include "export/stored_table.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "id_map/remap_check.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow::runtime {
namespace {

using std::int64_t;

/// A list's entries in order, through all of its pieces.
class ListReader {
 public:
  explicit ListReader(const Pieces& pieces) : piece_(pieces.begin()) {}

  const void* next() {
    for (; row_ == piece_->size.rows; row_ = 0) ++piece_;
    if (row_ == 0) reader_ = piece_->open();
    return reader_(row_++);
  }

 private:
  Pieces::const_iterator piece_;
  PieceReader reader_;
  int64_t row_ = 0;
};

int64_t rows_in_all(const Pieces& pieces) {
  int64_t rows = 0;
  for (const Piece& piece : pieces) rows += piece.size.rows;
  return rows;
}

template <class Value>
Value value_at(const void* bytes) {
  Value value{};
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

TensorEntry list_entry(std::string name, int64_t count, bool narrow = false) {
  return {std::move(name), narrow ? "I32" : "I64", {count}, 0, narrow ? 4 : 8};
}

/// One table's tensors.
class TableJoiner {
 public:
  TableJoiner(const StoredTable& table, const JoinOptions& options)
      : table_(table),
        options_(options),
        delta_(!options.info.base.empty()),
        keyed_(delta_ || table.hashed),
        type_(options.data_type.value_or(static_cast<ExportType>(table.data_type))),
        rows_name_(table.name + (delta_ ? kRowsSuffix : "")),
        keys_name_(table.name + (delta_ ? kChangedSuffix : kKeysSuffix)) {}

  void describe(std::vector<TensorEntry>& tensors) {
    int64_t rows = keyed_ ? 0 : table_.size.rows;
    if (keyed_) for_entries(table_.keys, [&](const void*) { ++rows; });
    tensors.push_back(rows_entry(rows_name_, type_, {rows, table_.size.columns}));
    if (keyed_) tensors.push_back(list_entry(keys_name_, rows));
    if (delta_ && table_.hashed) {
      tensors.push_back(list_entry(table_.name + kEvictedSuffix, rows_in_all(table_.evicted)));
    }
    if (!table_.pruning) return;
    // PyTorch and FBGEMM take maps of 32 bits.
    const bool narrow = table_.pruning->physical_rows <= int64_t{1} << 31;
    tensors.push_back(list_entry(table_.name + kMapSuffix, rows_in_all(table_.map), narrow));
    if (delta_)
      tensors.push_back(list_entry(table_.name + kRemappedSuffix, rows_in_all(table_.map)));
  }

  void write(ExportWriter& file) {
    file_ = &file;
    if (keyed_) {
      write_keyed_rows();
    } else if (table_.row_order == RowOrder::kIdentity) {
      TensorWriter writer(file, rows_name_);
      for_rows([&](int64_t row, auto read) { encode(read(), row, writer.next()); });
      writer.finish();
    } else {
      const RowMap order(table_.row_order, table_.size.rows, table_.name);
      Scatter scatter(file, rows_name_, options_.buffer_bytes);
      for_rows([&](int64_t row, auto read) {
        const int64_t id = order.id_at(row);
        encode(read(), id, scatter.place(id));
      });
      scatter.finish();
    }
    if (delta_ && table_.hashed) write_keys(table_.name + kEvictedSuffix, table_.evicted);
    if (table_.pruning) delta_ ? write_remapped() : write_map();
  }

 private:
  [[noreturn]] void refuse(const std::string& problem, const char* hint) const {
    throw InputError(options_.source + (options_.source.empty() ? "" : ": ") + problem, hint);
  }

  void tick_at(int64_t row) const {
    if (row % 4096 == 0) file_ != nullptr ? file_->tick() : options_.tick(0);
  }

  /// Leaves out those that read as null.
  template <class Visit>
  void for_entries(const Pieces& pieces, Visit visit) const {
    ListReader list(pieces);
    for (int64_t row = 0, rows = rows_in_all(pieces); row < rows; ++row) {
      if (const void* entry = list.next()) visit(entry);
      tick_at(row);
    }
  }

  /// Calls `visit(row, read)` in the stored order. `read()` gives the whole row.
  template <class Visit>
  void for_rows(Visit visit) const {
    std::vector<float> values(table_.size.columns);
    for (auto first = table_.weights.begin(); first != table_.weights.end();) {
      std::vector<std::pair<const Piece*, PieceReader>> parts;
      const Piece& block = *first;
      for (; first != table_.weights.end() && first->offset.rows == block.offset.rows; ++first) {
        parts.emplace_back(&*first, first->open());
      }
      for (int64_t row = 0; row < block.size.rows; ++row) {
        visit(block.offset.rows + row, [&]() -> std::span<const float> {
          for (const auto& [piece, reader] : parts) {
            widen(reader(row),
                  std::span(values).subspan(piece->offset.columns, piece->size.columns));
          }
          return values;
        });
        tick_at(row);
      }
    }
  }

  void widen(const void* stored, std::span<float> to) const {
    ops::with_type(table_.data_type, [&](auto format) {
      const auto* bits = static_cast<const typename decltype(format)::Bits*>(stored);
      for (float& value : to) value = format.widen(*bits++);
    });
  }

  void encode(std::span<const float> row, int64_t id, std::byte* to) const {
    const std::optional<float> bad = encode_row(row, type_, to);
    if (!bad) return;
    const bool overflows = std::isfinite(*bad);
    refuse(fmt::format("a weight of {} {} of table {} is {}{}", table_.hashed ? "key" : "row", id,
                       table_.name, *bad,
                       overflows ? fmt::format(", too large for {}", name_of(type_)) : ""),
           overflows ? "export in the table's own data type" : "export an earlier checkpoint");
  }

  /// Returns them, in rising order.
  std::vector<int64_t> write_keys(const std::string& name, const Pieces& pieces) const {
    std::vector<int64_t> keys;
    keys.reserve(file_->tensor(name).rows());
    for_entries(pieces, [&](const void* key) { keys.push_back(value_at<int64_t>(key)); });
    std::ranges::sort(keys);
    if (const auto twice = std::ranges::adjacent_find(keys); twice != keys.end()) {
      refuse(fmt::format("key {} of table {} has two rows", *twice, table_.name),
             "restore the checkpoint from a copy");
    }
    TensorWriter writer(*file_, name);
    for (const int64_t key : keys) writer.add_integer(key);
    writer.finish();
    return keys;
  }

  void write_keyed_rows() const {
    const std::vector<int64_t> keys = write_keys(keys_name_, table_.keys);
    Scatter scatter(*file_, rows_name_, options_.buffer_bytes);
    ListReader owners(table_.keys);
    for_rows([&](int64_t, auto read) {
      const void* owner = owners.next();
      if (owner == nullptr) return;
      const auto key = value_at<int64_t>(owner);
      encode(read(), key, scatter.place(std::ranges::lower_bound(keys, key) - keys.begin()));
    });
    scatter.finish();
  }

  void write_map() const {
    const ops::RemapTable whole{.buckets = Buckets(table_.ids, *table_.pruning)};
    const RowMap order(RowOrder::kScrambled, table_.ids, table_.name);
    const std::string name = table_.name + kMapSuffix;
    const Bytes bytes = file_->tensor(name).row_bytes;
    RemapCheck check(whole);
    Scatter scatter(*file_, name, options_.buffer_bytes);
    int64_t position = 0;
    for_entries(table_.map, [&](const void* entry) {
      const auto index = value_at<std::uint8_t>(entry);
      if (!check.accepts(&index, 1)) {
        refuse(fmt::format("the map of table {} does not give each row to exactly one id",
                           table_.name),
               "restore the checkpoint from a copy");
      }
      const int64_t row = whole.buckets.first_row(whole.buckets.of_position(position)) + index;
      std::memcpy(scatter.place(order.id_at(position++)), &row, bytes);
    });
    scatter.finish();
  }

  void write_remapped() const {
    std::vector<Remapped> moves;
    for_entries(table_.map, [&](const void* move) { moves.push_back(value_at<Remapped>(move)); });
    std::ranges::sort(moves, {}, &Remapped::id);
    TensorWriter ids(*file_, table_.name + kRemappedSuffix), rows(*file_, table_.name + kMapSuffix);
    for (const Remapped& move : moves) {
      ids.add_integer(move.id);
      rows.add_integer(move.row);
    }
    ids.finish();
    rows.finish();
  }

  const StoredTable& table_;
  const JoinOptions& options_;
  bool delta_, keyed_;
  ExportType type_;
  std::string rows_name_, keys_name_;
  ExportWriter* file_ = nullptr;
};

}  // namespace

ExportInfo join_tables(const std::vector<StoredTable>& tables, const Draft& draft,
                       const JoinOptions& options) {
  std::vector<TensorEntry> tensors;
  for (const StoredTable& table : tables) TableJoiner(table, options).describe(tensors);
  ExportWriter file(draft, std::move(tensors), options.info, options.tick);
  for (const StoredTable& table : tables) TableJoiner(table, options).write(file);
  return file.finish();
}

}  // namespace rowstow::runtime
