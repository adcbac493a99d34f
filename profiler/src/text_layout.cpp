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

constexpr std::size_t kSampledRecords = 1000;
/// A header is looked for in this many lines that are not blank.
constexpr std::size_t kMaxPreamble = 20;

struct Line {
  Record record;
  std::size_t number = 0;
  std::size_t offset = 0;
};

std::vector<Line> first_lines(std::string_view text, char separator) {
  std::vector<Line> lines;
  Line line{.number = 1};
  while (line.offset < text.size() && lines.size() < kSampledRecords) {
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

/// The candidate that gives most lines one width. Spaces also part the ids of a cell, so they
/// count only when nothing else fits and nearly every line agrees.
char infer_separator(std::string_view text, IdEncoding encoding) {
  char best = kNoSeparator;
  std::size_t best_votes = 0;
  for (const char candidate : {'\t', ';', ',', '|', ' '}) {
    const bool space = candidate == ' ';
    if (space && (best_votes > 0 || encoding == IdEncoding::kHash)) break;
    const std::vector<Line> lines = first_lines(text, candidate);
    const auto [width, votes] = usual_width(lines);
    const bool enough = space ? 10 * votes >= 9 * lines.size() : 2 * votes > lines.size();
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
    IdTokens tokens(cell, std::nullopt, false);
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

  std::unordered_set<std::string> wanted;
  for (const TraceColumn& column : columns) {
    if (!column.name.empty() && !parse_positions(column.name))
      wanted.insert(internal::lower_case(column.name));
  }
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
    if (last_words && options.ids == IdEncoding::kHash) break;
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

/// Counts over the sampled cells of one column.
struct Evidence {
  std::size_t cells = 0;
  std::size_t clear_lists = 0;
  std::size_t ids = 0;
  std::size_t hash_shaped = 0;
  std::size_t with_letters = 0;
  std::size_t valid_rows = 0;

  bool mostly_hash_shaped() const { return 10 * hash_shaped >= 9 * ids; }
  bool clearly_hex() const { return ids > 0 && mostly_hash_shaped() && 10 * with_letters >= ids; }
};

Evidence gather(std::span<const Line> data, CellRange range, std::int64_t rows,
                const TraceOptions& options) {
  Evidence seen;
  for (const Line& line : data) {
    for (std::size_t i = range.begin; i < std::min(range.end, line.record.cells.size()); ++i) {
      const std::size_t before = seen.ids;
      IdTokens tokens(line.record.cells[i], options.id_separator, options.ids == IdEncoding::kHash);
      for (auto token = tokens.next(); !token.empty(); token = tokens.next()) {
        ++seen.ids;
        seen.hash_shaped += has_hash_shape(token);
        seen.with_letters += token.find_first_not_of("0123456789.+-") != token.npos &&
                             token.find_first_of(".+") == token.npos;
        seen.valid_rows += row_of(token, IdEncoding::kIndex, rows) >= 0;
      }
      ++seen.cells;
      seen.clear_lists += seen.ids - before > 1 && !may_be_one_number(line.record.cells[i]);
    }
  }
  return seen;
}

void infer_styles(std::span<const Line> data, const std::vector<TraceColumn>& columns,
                  const TraceOptions& options, TextLayout& layout) {
  std::vector<Evidence> evidence;
  for (std::size_t c = 0; c < columns.size(); ++c) {
    evidence.push_back(gather(data, layout.ranges[c], columns[c].num_embeddings, options));
  }
  // A column that is empty so far, or whose few hashes lack a letter, follows its neighbours.
  const bool any_hex = std::ranges::any_of(evidence, &Evidence::clearly_hex);
  std::size_t hex_columns = 0;
  for (const Evidence& seen : evidence) {
    CellStyle style{.encoding = options.ids};
    if (options.ids == IdEncoding::kAuto) {
      const bool hex =
          seen.clearly_hex() || (any_hex && seen.mostly_hash_shaped() && seen.valid_rows == 0);
      style.encoding = hex ? IdEncoding::kHex : IdEncoding::kIndex;
      hex_columns += hex && seen.cells > 0;
    }
    // Among lines of one id each, a rare line with two is a fault.
    const std::size_t enough =
        layout.cells_per_line > 1 ? 1 : std::max<std::size_t>(2, seen.cells / 10);
    style.lists =
        options.id_separator || options.separator == kNoSeparator || seen.clear_lists >= enough;
    layout.styles.push_back(style);
  }
  if (hex_columns > 0) {
    layout.notes.push_back(
        fmt::format("the ids of {} are read as hexadecimal, modulo the table's rows",
                    internal::counted(hex_columns, "column")));
  }
}

}  // namespace

TextLayout infer_layout(std::string_view start, const std::vector<TraceColumn>& columns,
                        const TraceOptions& options, const std::string& file) {
  TextLayout layout;
  layout.separator = options.separator ? *options.separator : infer_separator(start, options.ids);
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

  const ColumnLayout found = columns_of(header, data);
  if (found.count > TraceReader::kMaxColumns) {
    throw InputError(fmt::format("{}: has {} columns; the limit is {}", file, found.count,
                                 TraceReader::kMaxColumns),
                     "write one sample a line");
  }
  layout.cells_per_line = found.count;
  layout.names = found.names;
  layout.ranges = locate(columns, found, file);
  infer_styles(data, columns, options, layout);
  return layout;
}

}  // namespace rowstow::profiler
