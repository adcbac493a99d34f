// Parquet files and workbooks, as the converter sends them.

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "id_tokens.hpp"
#include "sample_source.hpp"

namespace rowstow::profiler {
namespace {

using internal::Converter;

template <class Number>
Number number_at(const std::string& bytes, std::size_t index) {
  Number number;
  std::memcpy(&number, bytes.data() + index * sizeof number, sizeof number);
  return number;
}

/// One column of a batch of rows.
struct ColumnBatch {
  /// Of int32. If empty, each row is one value, and text is a cell that may list several ids.
  std::string lengths;
  /// 'i' or 'u' for 64-bit integers, and 't' for text between `offsets`.
  char kind = 'i';
  std::string offsets;
  std::string values;

  void receive(Converter& converter) {
    converter.receive(lengths);
    converter.receive(offsets);
    kind = converter.receive(values);
  }
  std::size_t size() const { return kind == 't' ? offsets.size() / 8 - 1 : values.size() / 8; }
  std::int32_t length(std::size_t row) const {
    return lengths.empty() ? 1 : number_at<std::int32_t>(lengths, row);
  }
  std::string_view text(std::size_t index) const {
    const auto begin = number_at<std::int64_t>(offsets, index);
    return std::string_view(values).substr(begin,
                                           number_at<std::int64_t>(offsets, index + 1) - begin);
  }
};

class ParquetSource final : public SampleSource {
 public:
  ParquetSource(Converter& converter, const std::string& path,
                const std::vector<TraceColumn>& columns, const TraceOptions& options)
      : converter_(converter), file_(path) {
    converter.send('P', path);
    std::string listing;
    converter.receive(listing);
    for (std::size_t at = 0; at < listing.size(); at += names.back().size() + 1) {
      names.emplace_back(listing.c_str() + at);
    }
    ColumnLayout layout{.count = names.size(), .names = names};
    if (names.size() == 1) layout.only = 0;
    ranges = locate(columns, layout, file_);
    readers = cell_readers(columns, ranges, layout, options, file_);

    cursors_.resize(columns.size());
    for (std::size_t c = 0; c < columns.size(); ++c) {
      for (std::size_t cell = ranges[c].begin; cell < ranges[c].end; ++cell) {
        cursors_[c].push_back({&batch_[cell], cell});
      }
    }
    std::string positions;
    for (const auto& entry : batch_) positions += fmt::format("{} ", entry.first);
    converter.send('C', positions);
    next_batch();
    notes = CellReader::infer(readers, first_cells());
  }

  std::size_t read(std::size_t max_samples, std::size_t max_ids,
                   std::vector<ColumnIds>& out) override {
    std::size_t samples = 0;
    std::size_t values = 0;
    while (samples < max_samples && values < max_ids && (row_ < rows_ || next_batch())) {
      const std::size_t count =
          std::min({max_samples - samples, rows_ - row_, (max_ids - values - 1) / row_values_ + 1});
      for (std::size_t c = 0; c < readers.size(); ++c) decode(c, count, out[c]);
      row_ += count;
      samples += count;
      values += count * row_values_;
    }
    return samples;
  }

  std::optional<double> share_read() const override {
    return static_cast<double>(rows_before_ + row_) / static_cast<double>(file_rows_);
  }

 private:
  struct Cursor {
    const ColumnBatch* column = nullptr;
    std::size_t position = 0;
    std::size_t value = 0;
  };

  bool next_batch() {
    std::string counts;
    ended_ = ended_ || converter_.receive(counts) == '.';
    if (ended_) return false;
    rows_before_ += rows_;
    rows_ = number_at<std::uint64_t>(counts, 0);
    file_rows_ = number_at<std::uint64_t>(counts, 1);
    row_ = 0;
    std::size_t values = 0;
    for (auto& entry : batch_) {
      entry.second.receive(converter_);
      values += std::max(rows_, entry.second.size());
    }
    row_values_ = values / rows_;
    for (std::vector<Cursor>& cursors : cursors_) {
      for (Cursor& cursor : cursors) cursor.value = 0;
    }
    return true;
  }

  std::vector<std::vector<std::string_view>> first_cells() const {
    std::vector<std::vector<std::string_view>> cells(cursors_.size());
    for (std::size_t c = 0; c < cursors_.size(); ++c) {
      for (const Cursor& cursor : cursors_[c]) {
        const ColumnBatch& column = *cursor.column;
        for (std::size_t i = 0; column.kind == 't' && i < std::min(column.size(), kSampledLines);
             ++i) {
          cells[c].push_back(column.text(i));
        }
      }
    }
    return cells;
  }

  void decode(std::size_t c, std::size_t count, ColumnIds& out) {
    CellReader& reader = readers[c];
    const std::uint64_t direct = reader.direct_limit();
    if (cursors_[c].size() == 1 && copy_rows(cursors_[c][0], count, direct, out)) return;
    for (std::size_t row = row_; row < row_ + count; ++row) {
      const std::size_t before = out.ids.size();
      for (Cursor& cursor : cursors_[c]) {
        try {
          append_row(cursor, row, reader, direct, out.ids);
        } catch (const InputError& error) {
          throw placed(fmt::format("{}: row {}, column {}", file_, rows_before_ + row + 1,
                                   in_quotes(names[cursor.position])),
                       error);
        }
      }
      out.lengths.push_back(static_cast<std::int32_t>(out.ids.size() - before));
    }
  }

  /// False, with nothing added, unless each value is its own row.
  bool copy_rows(Cursor& cursor, std::size_t count, std::uint64_t direct, ColumnIds& out) const {
    const ColumnBatch& column = *cursor.column;
    if (column.kind == 't') return false;
    std::size_t values = 0;
    for (std::size_t row = row_; row < row_ + count; ++row) values += column.length(row);
    for (std::size_t i = cursor.value; i < cursor.value + values; ++i) {
      if (number_at<std::uint64_t>(column.values, i) >= direct) return false;
    }
    for (std::size_t row = row_; row < row_ + count; ++row)
      out.lengths.push_back(column.length(row));
    if (values == 0) return true;
    out.ids.resize(out.ids.size() + values);
    std::memcpy(&out.ids[out.ids.size() - values], &column.values[8 * cursor.value], 8 * values);
    cursor.value += values;
    return true;
  }

  static void append_row(Cursor& cursor, std::size_t row, CellReader& reader, std::uint64_t direct,
                         Ids& ids) {
    const ColumnBatch& column = *cursor.column;
    const std::size_t first = cursor.value;
    const std::size_t end = cursor.value += column.length(row);
    for (std::size_t i = first; i < end; ++i) {
      if (column.kind != 't') {
        const auto bits = number_at<std::uint64_t>(column.values, i);
        if (bits < direct) {
          ids.push_back(static_cast<std::int64_t>(bits));
        } else {
          reader.add_id(whole_of(bits, column.kind == 'i'), ids);
        }
      } else if (column.lengths.empty()) {
        reader.add_cell(without_blanks(column.text(i)), ids);
      } else {
        reader.add_id(column.text(i), ids);
      }
    }
  }

  Converter& converter_;
  std::string file_;
  /// By position in the file.
  std::map<std::size_t, ColumnBatch> batch_;
  /// By wanted column.
  std::vector<std::vector<Cursor>> cursors_;
  std::size_t row_ = 0, rows_ = 0, rows_before_ = 0, file_rows_ = 1;
  /// The batch's mean.
  std::size_t row_values_ = 1;
  bool ended_ = false;
};

class WorksheetStream final : public ByteStream {
 public:
  explicit WorksheetStream(Converter& converter) : converter_(converter) {}

  std::size_t read(std::span<char> out) override {
    while (at_ == piece_.size() && !ended_) {
      ended_ = converter_.receive(piece_) == '.';
      at_ = 0;
    }
    const std::size_t count = piece_.copy(out.data(), out.size(), at_);
    at_ += count;
    return count;
  }
  std::optional<double> share_read() const override { return std::nullopt; }

 private:
  Converter& converter_;
  std::string piece_;
  std::size_t at_ = 0;
  bool ended_ = false;
};

}  // namespace

Source open_parquet(Converter& converter, const std::string& path,
                    const std::vector<TraceColumn>& columns, const TraceOptions& options) {
  return std::make_unique<ParquetSource>(converter, path, columns, options);
}

Input open_worksheet(Converter& converter, const std::string& path, const std::string& worksheet) {
  converter.send('X', worksheet + '\0' + path);
  return {path, std::make_unique<WorksheetStream>(converter)};
}

}  // namespace rowstow::profiler
