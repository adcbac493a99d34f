// Text traces: one id a line, CSV and TSV.

#include <fmt/format.h>

#include <algorithm>

#include "ids.hpp"
#include "rowstow/base/internal/text.hpp"
#include "sample_source.hpp"
#include "text_layout.hpp"

namespace rowstow::profiler {
namespace {

/// The longest line with its CRLF, and one more byte to tell a longer one.
constexpr std::size_t kWindow = TraceReader::kMaxLineBytes + 3;

/// The whole lines at the start of the input.
std::string_view first_window(Input& input) {
  const std::string_view start = input.peek(kWindow).substr(0, kWindow);
  if (start.size() < kWindow) return start;
  return start.substr(0, start.find_last_of("\r\n") + 1);
}

class TextSource final : public SampleSource {
 public:
  TextSource(Input& input, const std::vector<TraceColumn>& columns, const TraceOptions& options)
      : file_(input.name()), columns_(columns), id_separator_(options.id_separator) {
    const std::string_view start = first_window(input);
    if (start.empty() && !input.peek(1).empty()) throw too_long();
    layout_ = infer_layout(start, columns, options, file_);
    input.consume(layout_.preamble_bytes);
    line_ += layout_.preamble_lines;
    names = layout_.names;
    ranges = layout_.ranges;
    notes = layout_.notes;
  }

  std::size_t read(Input& input, std::size_t max_samples, std::size_t max_ids,
                   std::vector<ColumnIds>& out) override {
    std::size_t samples = 0;
    std::size_t values = 0;
    while (samples < max_samples && values < max_ids) {
      const std::string_view text = input.peek(kWindow).substr(0, kWindow);
      if (text.empty()) break;
      split_record(text, layout_.separator, record_);
      if (record_.unclosed_quote) {
        throw InputError(fmt::format("{}: a quote is never closed", place()),
                         "close it, or remove it");
      }
      if (record_.text.size() > TraceReader::kMaxLineBytes) throw too_long();
      // Files that were joined repeat their header.
      if (!record_.is_blank() && record_.text != layout_.header) {
        check_width();
        // An empty cell takes room too.
        for (std::size_t c = 0; c < columns_.size(); ++c) {
          values += std::max<std::size_t>(1, append_sample(c, out[c]));
        }
        ++samples;
      }
      line_ += record_.lines;
      input.consume(record_.bytes);
    }
    return samples;
  }

  /// The line, and then the columns that are known to hold lists.
  std::vector<std::int64_t> state() const override {
    std::vector<std::int64_t> state{static_cast<std::int64_t>(line_)};
    for (std::int64_t c = 0; c < std::ssize(layout_.styles); ++c) {
      if (layout_.styles[c].lists) state.push_back(c);
    }
    return state;
  }

  void restore(const std::vector<std::int64_t>& state) override {
    line_ = state[0];
    for (const std::size_t column : std::span(state).subspan(1)) {
      if (column < layout_.styles.size()) layout_.styles[column].lists = true;
    }
  }

 private:
  std::string place() const { return fmt::format("{}: line {}", file_, line_); }
  std::string place(std::size_t cell) const {
    return layout_.cells_per_line > 1 ? fmt::format("{}, column {}", place(), cell + 1) : place();
  }

  InputError too_long() const {
    return InputError(fmt::format("{}: is longer than the limit of 1 MiB", place()),
                      "write one sample a line");
  }

  /// Empty cells at the end of a line may be more than the columns.
  void check_width() const {
    const auto& cells = record_.cells;
    std::size_t count = cells.size();
    while (count > layout_.cells_per_line && cells[count - 1].empty()) --count;
    if (count == layout_.cells_per_line) return;
    throw InputError(fmt::format("{}: {} has {}, where the trace has {} columns", place(),
                                 in_quotes(record_.text), internal::counted(count, "cell"),
                                 layout_.cells_per_line),
                     "correct the line; if each line is one list of ids, give --separator none");
  }

  std::size_t append_sample(std::size_t column, ColumnIds& out) {
    const std::size_t before = out.ids.size();
    for (std::size_t cell = ranges[column].begin; cell < ranges[column].end; ++cell) {
      append_cell(cell, columns_[column].num_embeddings, layout_.styles[column], out.ids);
    }
    out.lengths.push_back(static_cast<std::int32_t>(out.ids.size() - before));
    return out.ids.size() - before;
  }

  void append_cell(std::size_t cell, std::int64_t rows, CellStyle& style,
                   std::vector<std::int64_t>& ids) const {
    const std::string_view text = record_.cells[cell];
    const std::size_t before = ids.size();
    IdTokens tokens(text, id_separator_, style.encoding == IdEncoding::kHash);
    for (auto token = tokens.next(); !token.empty(); token = tokens.next()) {
      ids.push_back(row_of(token, style.encoding, rows));
      if (ids.back() < 0) throw bad_id(place(cell), token, style.encoding, rows);
    }
    if (style.lists || ids.size() - before < 2 || text.starts_with('[')) return;
    if (may_be_one_number(text)) {
      throw InputError(
          fmt::format("{}: {} may be one number or several ids", place(cell), in_quotes(text)),
          "write ids as plain digits, or give --id-separator if a cell lists several");
    }
    if (layout_.cells_per_line == 1) {
      throw InputError(fmt::format("{}: {} has several ids, where other lines have one",
                                   place(cell), in_quotes(text)),
                       "correct the line, or give --id-separator if a line may list several");
    }
    style.lists = true;
  }

  std::string file_;
  std::vector<TraceColumn> columns_;
  std::optional<char> id_separator_;
  TextLayout layout_;
  Record record_;
  std::size_t line_ = 1;
};

}  // namespace

std::unique_ptr<SampleSource> open_text(Input& input, const std::vector<TraceColumn>& columns,
                                        const TraceOptions& options) {
  return std::make_unique<TextSource>(input, columns, options);
}

}  // namespace rowstow::profiler
