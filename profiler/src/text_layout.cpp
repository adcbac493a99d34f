#include "text_layout.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <span>
#include <unordered_set>

#include "ids.hpp"
#include "rowstow/base/internal/text.hpp"

namespace rowstow::profiler {
namespace {

/// A header is looked for in this many lines that are not blank.
constexpr std::size_t kMaxPreamble = 20;

struct Line {
  Record record;
  std::size_t number = 0;
  std::size_t offset = 0;
};

std::vector<Line> first_lines(std::string_view text, const std::string& separator) {
  std::vector<Line> lines;
  Line line{.number = 1};
  while (line.offset < text.size() && lines.size() < kSampledLines) {
    split_record(text.substr(line.offset), separator, line.record);
    if (!line.record.is_blank()) lines.push_back(line);
    line.number += line.record.lines;
    line.offset += line.record.bytes;
  }
  return lines;
}

/// The most common number of cells, and how many lines have it.
std::pair<std::size_t, std::size_t> usual_width(std::span<const Line> lines) {
  std::map<std::size_t, std::size_t> counts{{1, 0}};
  for (const Line& line : lines) ++counts[line.record.cells.size()];
  return *std::max_element(counts.rbegin(), counts.rend(),
                           [](const auto& a, const auto& b) { return a.second < b.second; });
}

using Names = std::unordered_set<std::string>;

Names wanted_names(const std::vector<TraceColumn>& columns) {
  Names wanted;
  for (const TraceColumn& column : columns) {
    if (!column.name.empty() && !parse_positions(column.name))
      wanted.insert(internal::lower_case(column.name));
  }
  return wanted;
}

bool has_open_range(const std::vector<TraceColumn>& columns) {
  return std::ranges::any_of(columns, [](const TraceColumn& column) {
    return parse_positions(column.name).value_or(CellRange{}).is_open();
  });
}

bool takes_any_text(const TraceOptions& options) {
  return options.ids == IdEncoding::kHash ||
         std::ranges::count(options.columns, IdEncoding::kHash, &ColumnOptions::ids) > 0;
}

bool names_id_separator(const TraceOptions& options) {
  return options.id_separator ||
         std::ranges::any_of(options.columns, [](const ColumnOptions& column) {
           return column.id_separator.has_value();
         });
}

/// The most cells in an early line that has a wanted name.
std::optional<std::size_t> named_width(std::span<const Line> lines, const Names& wanted) {
  std::optional<std::size_t> width;
  for (const Line& line : lines.first(std::min(lines.size(), kMaxPreamble))) {
    for (const std::string_view cell : line.record.cells) {
      if (wanted.contains(internal::lower_case(cell)))
        width = std::max(width.value_or(0), line.record.cells.size());
    }
  }
  return width;
}

/// The candidate that gives most lines one width. Spaces also part the ids of a cell, so they
/// count only when nothing else fits and nearly every line agrees.
std::string infer_separator(std::string_view text, const std::vector<TraceColumn>& columns,
                            const TraceOptions& options) {
  const Names wanted = wanted_names(columns);
  std::string best{kNoSeparator};
  std::size_t best_votes = 0;
  for (const std::string candidate : {"\t", ";", ",", "|", "::", " "}) {
    const bool space = candidate == " ";
    if (space && (best_votes > 0 || takes_any_text(options))) break;
    if ((space || candidate == "|") && options.id_separator == candidate[0]) continue;
    const std::vector<Line> lines = first_lines(text, candidate);
    // Under a header of one name, each line is one cell.
    if (named_width(lines, wanted) == 1) continue;
    auto [width, votes] = usual_width(lines);
    if (has_open_range(columns)) {
      width = 2;
      votes = std::ranges::count_if(lines,
                                    [](const Line& line) { return line.record.cells.size() > 1; });
    }
    const bool enough = space && !has_open_range(columns) ? 10 * votes >= 9 * lines.size()
                                                          : 2 * votes > lines.size();
    if (width > 1 && enough && votes > best_votes) {
      best = candidate;
      best_votes = votes;
    }
  }
  return best;
}

/// Generous, so that a mistyped first id is reported rather than taken for a header.
bool looks_like_data(const Record& record) {
  return std::ranges::any_of(record.cells, [](std::string_view cell) {
    IdTokens tokens(cell, std::nullopt);
    std::string_view token = tokens.next();
    if (token.empty()) return cell == "[]";
    for (; !token.empty(); token = tokens.next()) {
      if (token.find_first_of("0123456789") > (token[0] == '-' ? 1U : 0U) &&
          !has_hash_shape(token)) {
        return false;
      }
    }
    return true;
  });
}

bool has_text(const Record& record) {
  return std::ranges::any_of(record.cells, [](std::string_view cell) { return !cell.empty(); });
}

std::optional<std::size_t> find_header(std::span<const Line> lines,
                                       const std::vector<TraceColumn>& columns,
                                       const TraceOptions& options) {
  if (options.header == false) return std::nullopt;
  lines = lines.first(std::min(lines.size(), kMaxPreamble));

  const Names wanted = wanted_names(columns);
  std::optional<std::size_t> named;
  std::ptrdiff_t most = 0;
  for (std::size_t i = 0; i < lines.size(); ++i) {
    const auto matches = std::ranges::count_if(lines[i].record.cells, [&](std::string_view cell) {
      return wanted.contains(internal::lower_case(cell));
    });
    if (matches > most) named = i;
    most = std::max(most, matches);
  }
  if (named) return named;
  if (options.header == true) return 0;

  std::optional<std::size_t> last_words;
  for (std::size_t i = 0; i < lines.size(); ++i) {
    if (looks_like_data(lines[i].record)) return last_words;
    // Where ids are any text, further lines of words are samples.
    if (last_words && takes_any_text(options)) break;
    if (has_text(lines[i].record)) last_words = i;
  }
  return std::nullopt;
}

/// A row of empty cells is a sample without ids, except under a title, which fills one cell of
/// many.
std::size_t first_sample(std::span<const Line> lines, std::size_t header) {
  const auto& cells = lines[header].record.cells;
  const bool title = cells.size() > 2 && std::ranges::count(cells, "") + 1 == std::ssize(cells);
  std::size_t first = header + 1;
  while (title && first < lines.size() && !has_text(lines[first].record)) ++first;
  return first;
}

ColumnLayout columns_of(const Line* header, std::span<const Line> data) {
  ColumnLayout layout{.count = usual_width(data).first};
  if (header != nullptr) {
    const auto& names = header->record.cells;
    // Lines may end with a separator that the header lacks, or the other way round.
    const bool spare = data.empty() || names.size() > layout.count;
    if (spare) layout.count = names.size() - (names.size() > 1 && names.back().empty() ? 1 : 0);
    layout.names.assign(names.begin(), names.begin() + std::min(names.size(), layout.count));
  }
  std::vector<bool> used(layout.count, layout.count == 1);
  for (const Line& line : data) {
    for (std::size_t i = 0; i < std::min(layout.count, line.record.cells.size()); ++i) {
      if (!line.record.cells[i].empty()) used[i] = true;
    }
  }
  if (std::count(used.begin(), used.end(), true) == 1) {
    layout.only = std::find(used.begin(), used.end(), true) - used.begin();
  }
  // Names that cover only some columns cannot be trusted to start at the first.
  if (!layout.names.empty() &&
      std::find(used.begin() + layout.names.size(), used.end(), true) != used.end()) {
    layout.names.clear();
  }
  return layout;
}

/// In ragged lines a header names the first cells, and the shortest line says nothing.
ColumnLayout ragged_columns_of(const Line* header, std::span<const Line> data) {
  ColumnLayout layout{.ragged = true};
  for (const Line& line : data) layout.count = std::max(layout.count, line.record.cells.size());
  if (header != nullptr)
    layout.names.assign(header->record.cells.begin(), header->record.cells.end());
  layout.count = std::max(layout.count, layout.names.size());
  return layout;
}

/// Such as "label:0 shop:93 tag:125", whose names no position could tell apart.
void refuse_tagged_ids(std::span<const Line> lines, const std::string& file) {
  const auto is_tagged = [](const Line& line) {
    IdTokens tokens(line.record.text, ' ');
    Names tags;
    for (auto token = tokens.next(); !token.empty(); token = tokens.next()) {
      const std::size_t colon = token.find(':');
      if (colon != token.npos && colon > 0) tags.emplace(token.substr(0, colon));
    }
    return tags.size() > 1;
  };
  if (2 * std::ranges::count_if(lines, is_tagged) <= std::ssize(lines)) return;
  throw InputError(
      fmt::format("{}: line {}: {} is in the name:value format of LIBSVM and PaddleRec, which is "
                  "not supported",
                  file, lines.back().number, in_quotes(lines.back().record.text)),
      "save it as JSON lines or CSV, with a key or a column for each name");
}

/// Where no separator was given, refuses lines that could be one column or several.
void refuse_unclear_lines(const Line* header, std::span<const Line> data, const TextLayout& layout,
                          const std::vector<TraceColumn>& columns, const TraceOptions& options,
                          const std::string& file) {
  const bool by_position = std::ranges::any_of(columns, [](const TraceColumn& column) {
    const std::optional<CellRange> range = parse_positions(column.name);
    return range && !(range->begin == 0 && range->size() > 1);
  });
  const auto refuse = [&](const Line& line, char mark) {
    const std::string name = mark == ' '    ? "space"
                             : mark == '\t' ? "tab"
                                            : fmt::format("'{}'", mark);
    return InputError(
        fmt::format("{}: line {}: {} may be one column or several", file, line.number,
                    in_quotes(line.record.text)),
        fmt::format("for several, give --separator {0}; for one, give --separator none, with "
                    "--id-separator {0} if it lists ids and --id-separator none if it is one id",
                    name));
  };
  if (layout.separator[0] != kNoSeparator) {
    const bool parts_ids_too = layout.separator == " " || layout.separator == "|";
    if (parts_ids_too && by_position && header != nullptr && header->record.cells.size() == 1 &&
        !data.empty()) {
      throw refuse(data.front(), layout.separator[0]);
    }
    return;
  }
  const bool named = header != nullptr && named_width({header, 1}, wanted_names(columns));
  const bool several = columns.size() > 1;
  if (named ||
      (!by_position && (!takes_any_text(options) || (names_id_separator(options) && !several))))
    return;
  const auto mark_in = [](const Line& line) {
    const std::string_view cell = line.record.cells[0];
    const bool enclosed = cell.starts_with('[') || line.record.text.starts_with('"');
    const std::size_t at = enclosed ? cell.npos : cell.find_first_of(" \t,;|");
    return at == cell.npos ? '\0' : cell[at];
  };
  if (10 * std::ranges::count_if(data, mark_in) <= std::ssize(data)) return;
  const Line& line = *std::ranges::find_if(data, mark_in);
  throw refuse(line, mark_in(line));
}

void infer_readers(std::span<const Line> data, const TraceOptions& options, TextLayout& layout) {
  std::vector<std::vector<std::string_view>> cells(layout.ranges.size());
  for (std::size_t c = 0; c < cells.size(); ++c) {
    const CellRange range = layout.ranges[c];
    for (const Line& line : data) {
      for (std::size_t i = range.begin; i < std::min(range.end, line.record.cells.size()); ++i) {
        cells[c].push_back(line.record.cells[i]);
      }
    }
    layout.readers[c].alone = layout.cells_per_line == 1 && !layout.ragged;
    layout.readers[c].lists |= options.separator && layout.separator[0] == kNoSeparator;
  }
  for (std::string& note : CellReader::infer(layout.readers, cells)) {
    layout.notes.push_back(std::move(note));
  }
}

}  // namespace

TextLayout infer_layout(std::string_view start, const std::vector<TraceColumn>& columns,
                        const TraceOptions& options, const std::string& file) {
  TextLayout layout;
  layout.separator =
      options.separator ? options.separator->text : infer_separator(start, columns, options);
  if (layout.separator.empty()) throw InputError("the separator is empty");
  const std::vector<Line> lines = first_lines(start, layout.separator);
  if (lines.empty()) {
    throw InputError(fmt::format("{}: is empty", file), "check that this is the right file");
  }
  const auto header_at = find_header(lines, columns, options);
  const Line* header = header_at ? &lines[*header_at] : nullptr;
  const auto data = std::span(lines).subspan(header_at ? first_sample(lines, *header_at) : 0);
  if (header != nullptr) {
    const Line& last = lines[lines.size() - data.size() - 1];
    layout.header = header->record.text;
    layout.preamble_bytes = last.offset + last.record.bytes;
    layout.preamble_lines = last.number - 1 + last.record.lines;
    layout.notes.push_back(fmt::format("line {} is read as the header{}: {}", header->number,
                                       *header_at > 0 ? ", and what is above it is skipped" : "",
                                       in_quotes(layout.header)));
  }

  if (!options.separator) {
    const bool spaced = layout.separator == " " || layout.separator[0] == kNoSeparator;
    if (spaced && header == nullptr) refuse_tagged_ids(data, file);
    refuse_unclear_lines(header, data, layout, columns, options, file);
  }
  // The first cell is the same however many follow it.
  const bool only_first = options.separator && layout.separator == " " &&
                          std::ranges::all_of(columns,
                                              [](const TraceColumn& column) {
                                                return column.name == "1" || !column.required;
                                              }) &&
                          header == nullptr && std::ranges::any_of(columns, &TraceColumn::required);
  layout.ragged = only_first || has_open_range(columns);
  const ColumnLayout found = (layout.ragged ? ragged_columns_of : columns_of)(header, data);
  if (found.count > TraceReader::kMaxColumns) {
    throw InputError(fmt::format("{}: has {} columns; the limit is {}", file, found.count,
                                 TraceReader::kMaxColumns),
                     "write one sample a line");
  }
  layout.names = found.names;
  layout.ranges = locate(columns, found, file);
  if (!layout.ragged) layout.cells_per_line = found.count;
  for (const CellRange range : layout.ranges) {
    layout.cells_per_line =
        std::max(layout.cells_per_line, range.is_open() ? range.begin : range.end);
  }
  layout.readers = cell_readers(columns, layout.ranges, found, options, file);
  infer_readers(data, options, layout);
  return layout;
}

}  // namespace rowstow::profiler
