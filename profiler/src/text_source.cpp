// Text traces: one id a line, CSV and TSV.

#include <fmt/format.h>

#include <algorithm>

#include "rowstow/base/internal/text.hpp"
#include "sample_source.hpp"
#include "text_layout.hpp"

namespace rowstow::profiler {
namespace {

/// The whole lines at the start of the input.
std::string_view first_window(Input& input) {
  const std::string_view start = input.peek(kLineWindow).substr(0, kLineWindow);
  if (start.size() < kLineWindow) return start;
  return start.substr(0, start.find_last_of("\r\n") + 1);
}

class TextSource final : public SampleSource {
 public:
  TextSource(Input input, const std::vector<TraceColumn>& columns, const TraceOptions& options)
      : input_(std::move(input)), blank_lines_(options.blank_lines) {
    const std::string_view start = first_window(input_);
    if (start.empty() && !input_.peek(1).empty()) throw too_long();
    layout_ = infer_layout(start, columns, options, input_.name());
    input_.consume(layout_.preamble_bytes);
    line_ += layout_.preamble_lines;
    names = layout_.names;
    ranges = layout_.ranges;
    readers = layout_.readers;
    notes = layout_.notes;
    if (!options.counts_samples || (blank_lines_ == BlankLines::kAuto && !readers[0].alone)) {
      blank_lines_ = BlankLines::kSkip;
    }
  }

  std::size_t read(std::size_t max_samples, std::size_t max_ids,
                   std::vector<ColumnIds>& out) override {
    std::size_t samples = 0;
    std::size_t values = 0;
    while (samples < max_samples && values < max_ids) {
      const std::string_view text = input_.peek(kLineWindow).substr(0, kLineWindow);
      if (text.empty()) break;
      split_record(text, layout_.separator, record_);
      if (record_.unclosed_quote) {
        throw InputError(fmt::format("{}: a quote is never closed", where()),
                         "close it, or remove it");
      }
      if (record_.text.size() > TraceReader::kMaxLineBytes) throw too_long();
      // Files that were joined repeat their header.
      if (record_.is_blank() ? is_empty_sample(text) : record_.text != layout_.header) {
        if (!record_.is_blank()) check_width();
        // An empty cell takes room too.
        for (std::size_t c = 0; c < readers.size(); ++c) {
          values += std::max<std::size_t>(1, append_sample(c, out[c]));
        }
        ++samples;
      }
      line_ += record_.lines;
      input_.consume(record_.bytes);
    }
    return samples;
  }

  std::optional<double> share_read() const override { return input_.share_read(); }

  /// Its state is the line, and then the columns that are known to hold lists.
  std::optional<TracePlace> place() const override {
    const std::optional<std::int64_t> offset = input_.offset();
    if (!offset) return std::nullopt;
    TracePlace place{*offset, {static_cast<std::int64_t>(line_)}};
    for (std::int64_t c = 0; c < std::ssize(readers); ++c) {
      if (readers[c].lists) place.state.push_back(c);
    }
    return place;
  }

  void go_to(const TracePlace& place) override {
    input_.seek(place.bytes);
    line_ = place.state[0];
    for (const std::size_t column : std::span(place.state).subspan(1)) {
      if (column < readers.size()) readers[column].lists = true;
    }
  }

 private:
  std::string where() const { return fmt::format("{}: line {}", input_.name(), line_); }

  /// For a blank record, with which `rest` starts.
  bool is_empty_sample(std::string_view rest) const {
    if (blank_lines_ == BlankLines::kSkip || record_.text.starts_with('#')) return false;
    if (blank_lines_ == BlankLines::kSample) return true;
    // Editors leave a line or two at the end.
    if (internal::trimmed(rest).empty() && std::ranges::count(rest, '\n') <= 2) return false;
    throw InputError(
        fmt::format("{}: is blank, which in one column may be a sample without ids", where()),
        "give --blank-lines sample if it is one, or else --blank-lines skip");
  }

  InputError too_long() const {
    return InputError(fmt::format("{}: is longer than the limit of 1 MiB", where()),
                      "write one sample a line");
  }

  /// Empty cells at the end of a line may be more than the columns.
  void check_width() const {
    const auto& cells = record_.cells;
    std::size_t count = cells.size();
    while (count > layout_.cells_per_line && cells[count - 1].empty()) --count;
    if (layout_.ragged ? count >= layout_.cells_per_line : count == layout_.cells_per_line) return;
    throw InputError(fmt::format("{}: {} has {}, where the trace has {} columns", where(),
                                 in_quotes(record_.text), internal::counted(count, "cell"),
                                 layout_.cells_per_line),
                     "correct the line; if lines end in a list of ids, give its columns as in "
                     "--column FEATURE=2-");
  }

  std::size_t append_sample(std::size_t column, ColumnIds& out) {
    const std::size_t before = out.ids.size();
    const std::size_t end = std::min(ranges[column].end, record_.cells.size());
    for (std::size_t cell = ranges[column].begin; cell < end; ++cell) {
      try {
        readers[column].add_cell(unescaped(record_.cells[cell]), out.ids);
      } catch (const InputError& error) {
        throw placed(
            readers[column].alone ? where() : fmt::format("{}, column {}", where(), cell + 1),
            error);
      }
    }
    out.lengths.push_back(static_cast<std::int32_t>(out.ids.size() - before));
    return out.ids.size() - before;
  }

  /// With doubled quotes made single. Valid until the next call.
  std::string_view unescaped(std::string_view cell) {
    if (std::ranges::find(cell, '"') == cell.end()) return cell;
    unescaped_.clear();
    for (std::size_t at = 0; at < cell.size(); at += cell.substr(at).starts_with("\"\"") ? 2 : 1) {
      unescaped_ += cell[at];
    }
    return unescaped_;
  }

  Input input_;
  BlankLines blank_lines_;
  TextLayout layout_;
  Record record_;
  std::string unescaped_;
  std::size_t line_ = 1;
};

}  // namespace

Source open_text(Input input, const std::vector<TraceColumn>& columns,
                 const TraceOptions& options) {
  return std::make_unique<TextSource>(std::move(input), columns, options);
}

}  // namespace rowstow::profiler
