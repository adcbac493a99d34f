#include "table_sheet.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <set>
#include <tuple>

#include "rowstow/base/internal/files.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/spec/internal/documents.hpp"
#include "rowstow/spec/internal/records.hpp"
#include "sheet_totals.hpp"
#include "spreadsheet_numbers.hpp"
#include "validation.hpp"

namespace rowstow::internal {
namespace {

/// The header is looked for in this many lines that are not blank.
constexpr std::size_t kMaxPreamble = 20;
constexpr std::size_t kMaxLineBytes = 64 * kKiB;

enum class Kind { kText, kCount, kNumber, kFlag, kList, kIgnored };

struct Column {
  std::string_view key;
  Kind kind;
  /// The table's member that holds the key, if any.
  std::string_view group;
  /// Other headings, between spaces.
  std::string_view aliases;
};

constexpr std::array<Column, 26> kColumns{{
    {"name", Kind::kText, "", " table table_name "},
    {"module", Kind::kText},
    {"num_embeddings", Kind::kCount, "", " rows num_rows hash_size "},
    {"embedding_dim", Kind::kCount, "", " dim width "},
    {"data_type", Kind::kText, "", " dtype "},
    {"output_data_type", Kind::kText},
    {"pooling", Kind::kText},
    {"weighted", Kind::kFlag},
    {"padding_idx", Kind::kCount},
    {"pooling_factor", Kind::kNumber},
    {"max_pooling_factor", Kind::kNumber},
    {"optimizer", Kind::kText},
    {"zipf", Kind::kNumber, "access"},
    {"physical_rows", Kind::kCount, "pruning"},
    {"sharding_types", Kind::kList, "constraints", " sharding_type "},
    {"compute_kernels", Kind::kList, "constraints", " compute_kernel "},
    {"exchanges", Kind::kList, "constraints", " exchange "},
    {"min_partition", Kind::kCount, "constraints"},
    {"max_partition", Kind::kCount, "constraints"},
    {"min_cache_load_factor", Kind::kNumber, "constraints"},
    {"cache_load_factor", Kind::kNumber, "constraints"},
    {"ranks", Kind::kList, "constraints"},
    {"colocate", Kind::kText, "constraints"},
    {"notes", Kind::kIgnored, "", " note comment comments description "},
    {"#", Kind::kIgnored},
    {"", Kind::kIgnored},
}};

/// Null if the heading is unknown. One that starts with '#' marks a column of notes.
const Column* column_for(std::string_view heading) {
  constexpr std::string_view kGaps = " -._\r\n\u00a0";
  std::string key;
  for (const char letter : lower_case(heading.starts_with('#') ? "#" : trimmed(heading))) {
    const bool gap = kGaps.find(letter) != std::string_view::npos;
    if (!gap || !key.ends_with('_')) key += gap ? '_' : letter;
  }
  const auto* found = std::ranges::find_if(kColumns, [&](const Column& column) {
    return key == column.key || column.aliases.find(' ' + key + ' ') != std::string_view::npos ||
           (!column.group.empty() && key == fmt::format("{}_{}", column.group, column.key));
  });
  return found == kColumns.end() ? nullptr : found;
}

bool is_numeric(const Column& column) {
  return column.kind == Kind::kCount || column.kind == Kind::kNumber;
}

/// The records that have some text.
class Rows {
 public:
  Rows(std::string_view text, char separator) : rest_(text), separator_(separator) {}

  bool next() {
    while (!rest_.empty()) {
      line += record.lines;
      split_record(rest_.substr(0, kMaxLineBytes + 2), separator_, record);
      rest_.remove_prefix(record.bytes);
      if (record.text.size() > kMaxLineBytes && !record.unclosed_quote) {
        throw InputError(
            fmt::format("line {}: longer than the limit of {}", line, format_bytes(kMaxLineBytes)));
      }
      if (std::ranges::any_of(record.cells, [](auto cell) { return !cell.empty(); })) return true;
      if (record.is_blank() && record.text.starts_with('#')) check_comment();
    }
    return false;
  }
  /// Whether the text stops in this record, without a line break.
  bool is_cut_off() const { return rest_.empty() && record.bytes == record.text.size(); }
  char separator() const { return separator_; }

  Record record;
  std::size_t line = 1;
  /// The header's cells, once it is known.
  std::size_t width = 0;

 private:
  void check_comment() const {
    const auto cells = static_cast<std::size_t>(std::ranges::count(record.text, separator_)) + 1;
    if (width < 2 || cells != width) return;
    throw InputError(fmt::format("line {}: may be a comment or a table", line),
                     "remove the line, or put its first cell in quotes");
  }

  std::string_view rest_;
  char separator_;
};

std::ptrdiff_t known_headings(const Record& record) {
  return std::ranges::count_if(record.cells, [](std::string_view cell) {
    const Column* column = column_for(cell);
    return column != nullptr && column->kind != Kind::kIgnored;
  });
}

/// At the first line with several known headings, under the separator that gives it the most.
Rows find_header(std::string_view text) {
  std::optional<Rows> header;
  std::tuple<bool, std::ptrdiff_t, std::ptrdiff_t> best;
  for (const char separator : {'\t', ';', ',', '|'}) {
    Rows rows(text, separator);
    for (std::size_t seen = 0; seen < kMaxPreamble && rows.next(); ++seen) {
      const std::ptrdiff_t known = known_headings(rows.record);
      const std::tuple merit(known > 1, -static_cast<std::ptrdiff_t>(rows.line), known);
      if (known == 0 || (header && merit <= best)) continue;
      header = rows;
      best = merit;
    }
  }
  if (header) return *header;
  throw InputError(fmt::format("no header in the first {} lines", kMaxPreamble),
                   "add a header row with name, num_embeddings and embedding_dim");
}

std::vector<const Column*> read_header(const Rows& header) {
  std::vector<const Column*> columns;
  for (const std::string_view heading : header.record.cells) {
    const Column* column = column_for(heading);
    const std::string place = fmt::format("line {}, column \"{}\"", header.line, heading);
    if (column == nullptr) {
      std::vector<std::string_view> keys;
      for (const Column& known : kColumns) {
        if (known.kind != Kind::kIgnored) keys.push_back(known.key);
      }
      throw InputError(place + ": unknown heading",
                       suggestion(heading, keys) + " (a heading that starts with # is skipped)");
    }
    if (column->kind != Kind::kIgnored && std::ranges::count(columns, column) > 0) {
      throw InputError(fmt::format("{}: a second column of {}", place, column->key), "remove one");
    }
    columns.push_back(column);
  }
  return columns;
}

/// The one mark that the cells show, if they agree. It also counts the rows against the limit.
std::optional<char> shown_decimal_mark(Rows rows, const std::vector<const Column*>& columns) {
  std::size_t count = 0;
  for (Rows counted = rows; counted.next();) {
    if (++count <= kMaxTables) continue;
    throw InputError(fmt::format("more than the limit of {} tables", kMaxTables));
  }
  std::set<char> marks;
  while (rows.next()) {
    for (std::size_t i = 0; i < std::min(columns.size(), rows.record.cells.size()); ++i) {
      if (!is_numeric(*columns[i])) continue;
      const auto mark = decimal_mark_shown(rows.record.cells[i], columns[i]->kind == Kind::kCount);
      if (mark) marks.insert(*mark);
    }
  }
  if (marks.size() == 1) return *marks.begin();
  // Where commas part the cells, spreadsheets write a decimal point.
  return marks.empty() && rows.separator() == ',' ? std::optional('.') : std::nullopt;
}

Json text_value(std::string_view cell) {
  std::string text(cell);
  for (std::size_t at = 0; (at = text.find("\"\"", at)) != std::string::npos; ++at)
    text.erase(at, 1);
  Json value = std::move(text);
  try {
    value.dump();
  } catch (const Json::type_error&) {
    throw InputError("not UTF-8 text", "save the file as \"CSV UTF-8\"");
  }
  return value;
}

/// "0-3" stands for four ranks.
void append_item(std::string_view item, Json& items) {
  const char* end = item.data() + item.size();
  int first = 0;
  int last = -1;
  const char* dash = std::from_chars(item.data(), end, first).ptr;
  const bool range = dash != item.data() && dash != end && *dash == '-' &&
                     std::from_chars(dash + 1, end, last).ptr == end;
  if (!range || first < 0 || last < first || last >= kMaxRanks) {
    items.push_back(text_value(item));
    return;
  }
  if (items.size() >= static_cast<std::size_t>(kMaxRanks)) throw InputError("lists too many ranks");
  for (int rank = first; rank <= last; ++rank) items.push_back(rank);
}

Json list_value(std::string_view cell) {
  Json items = Json::array();
  for (cell = unwrapped(cell, '[', ']'); !cell.empty();) {
    const std::size_t end = std::min(cell.find_first_of(" ,;|"), cell.size());
    if (end > 0) append_item(unwrapped(cell.substr(0, end), '\'', '\''), items);
    cell.remove_prefix(std::min(end + 1, cell.size()));
  }
  return items;
}

Json flag_value(std::string_view cell) {
  const std::string word = lower_case(cell);
  for (const auto& [yes, no] :
       {std::pair{"true", "false"}, {"yes", "no"}, {"y", "n"}, {"1", "0"}}) {
    if (word == yes || word == no) return word == yes;
  }
  throw InputError("must be true or false");
}

Json cell_value(std::string_view cell, const Column& column, DecimalMark mark) {
  if (column.kind == Kind::kFlag) return flag_value(cell);
  if (column.kind == Kind::kList) return list_value(cell);
  if (!is_numeric(column)) return text_value(cell);
  return text_value(plain_number(cell, column.kind == Kind::kCount, mark));
}

bool is_digits(std::string_view cell) {
  return cell.find_first_not_of("0123456789") == std::string_view::npos;
}

/// In "500,000" without quotes, the second half lands in the next column.
bool may_be_spilled(const Rows& row, const std::vector<const Column*>& columns, std::size_t i) {
  const std::vector<std::string_view>& cells = row.record.cells;
  return i > 0 && columns[i]->key == "notes" && is_numeric(*columns[i - 1]) &&
         row.separator() == ',' && !cells[i - 1].empty() && is_digits(cells[i]) &&
         cells[i - 1].data() + cells[i - 1].size() + 1 == cells[i].data();
}

Json read_row(const Rows& row, const std::vector<const Column*>& columns, DecimalMark mark) {
  if (row.record.unclosed_quote) {
    throw InputError(fmt::format("line {}: a quote is never closed", row.line));
  }
  if (known_headings(row.record) > 2) {
    throw InputError(fmt::format("line {}: a second header", row.line),
                     "put all tables under one header");
  }
  Json table = Json::object();
  for (std::size_t i = 0; i < row.record.cells.size(); ++i) {
    const std::string_view cell = row.record.cells[i];
    const bool row_number = i == 0 && columns[0]->key.empty() && is_digits(cell);  // as of pandas
    if (cell.empty() || row_number) continue;
    if (i >= columns.size() || columns[i]->key.empty()) {
      throw InputError(
          fmt::format("line {}: \"{}\" stands in a column without a heading", row.line, cell),
          fmt::format("give the column a heading, or quote the cells that hold a '{}'",
                      row.separator()));
    }
    if (may_be_spilled(row, columns, i)) {
      throw InputError(fmt::format("line {}: \"{},{}\" may be one number, or a number and a note",
                                   row.line, row.record.cells[i - 1], cell),
                       "put the number or the note in quotes");
    }
    const Column& column = *columns[i];
    if (column.kind == Kind::kIgnored) continue;
    try {
      Json& owner = column.group.empty() ? table : table[std::string(column.group)];
      owner[std::string(column.key)] = cell_value(cell, column, mark);
    } catch (const InputError& error) {
      throw FieldError(fmt::format("line {}, {}", row.line, column.key), dump_inline(cell),
                       error.what(), error.hint());
    }
  }
  return table;
}

}  // namespace

FieldError TableSheet::located(const FieldError& error) const {
  const auto& [field, table] = error.path;
  if (!table || *table >= lines.size() || field.empty()) return error;
  return {fmt::format("{}: line {}, {}", name, lines[*table], field), error.value, error.rule,
          error.hint()};
}

TableSheet parse_table_sheet(std::string_view bytes, const std::string& name,
                             std::optional<char> decimal_mark) {
  return naming_source(name, [&] {
    if (bytes.starts_with("PK\x03\x04")) {
      throw InputError("a workbook, not text", "save the sheet as \"CSV UTF-8\"");
    }
    const std::string text = decode_text(bytes);
    Rows rows = find_header(text);
    const std::vector<const Column*> columns = read_header(rows);
    rows.width = columns.size();
    const std::optional<char> shown = shown_decimal_mark(rows, columns);
    const DecimalMark mark{decimal_mark ? decimal_mark : shown, decimal_mark.has_value()};
    TableSheet sheet{name};
    bool all_full = true;
    while (rows.next()) {
      const bool full = rows.record.cells.size() >= columns.size();
      if (!full && all_full && !sheet.lines.empty() && rows.is_cut_off()) {
        throw InputError(fmt::format("line {}: the file seems to be cut off", rows.line),
                         "if the row is whole, end it with a line break");
      }
      all_full = all_full && full;
      sheet.tables.push_back(read_row(rows, columns, mark));
      sheet.lines.push_back(rows.line);
    }
    if (sheet.lines.empty()) throw InputError("no table stands under the header");
    refuse_totals(sheet);
    return sheet;
  });
}

TableSheet load_table_sheet(const Node& reference, const std::filesystem::path& folder,
                            SpecFiles& files) {
  std::optional<char> mark;
  if (reference.is_object()) {
    if (!reference.find("file")) {
      reference.fail("must be a list, in [ ], or name a CSV file");
    }
    reference.allow_only({"file", "decimal_mark"});
    if (const auto given = reference.find("decimal_mark")) {
      if (given->text() != "." && given->text() != ",") given->fail(R"(must be "." or ",")");
      mark = given->text().front();
    }
  }
  const auto path = folder / (reference.is_object() ? reference.require("file") : reference).text();
  return parse_table_sheet(files.read(path, kMaxSpecBytes), source_name(path), mark);
}

}  // namespace rowstow::internal
