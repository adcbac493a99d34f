#include "table_sheet.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <set>
#include <tuple>

#include "rowstow/base/internal/converter.hpp"
#include "rowstow/base/internal/files.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/spec/internal/documents.hpp"
#include "rowstow/spec/internal/records.hpp"
#include "sheet_headings.hpp"
#include "sheet_totals.hpp"
#include "spreadsheet_numbers.hpp"
#include "validation.hpp"

namespace rowstow::internal {
namespace {

/// The header is looked for in this many lines that are not blank.
constexpr std::size_t kMaxPreamble = 20;
constexpr std::size_t kMaxLineBytes = 64 * kKiB;

/// What the spec says about its sheet.
struct SheetOptions {
  std::optional<char> decimal_mark;
  std::optional<char> separator;
  /// Headings, and the ones to read in their place.
  std::map<std::string, std::string, std::less<>> columns;

  Heading heading(std::string_view text) const {
    const auto given = columns.find(text);
    return read_heading(given == columns.end() ? text : given->second);
  }
};

using Headings = std::vector<Heading>;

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
      if (record.is_blank() && record.text.starts_with('#')) {
        if (width == 0 && split_as_header()) return true;
        check_comment();
        comments.emplace_back(line, record.text);
      }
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
  /// Those passed so far, with their lines.
  std::vector<std::pair<std::size_t, std::string_view>> comments;

 private:
  /// A header may start like a comment: "# rows,name,dim".
  bool split_as_header() {
    Record rest;
    split_record(record.text.substr(1), separator_, rest);
    if (rest.cells.size() < 2) return false;
    rest.cells[0] = without_blanks(record.text.substr(0, record.text.find(separator_)));
    if (!read_heading(rest.cells[0]).is_read()) return false;
    record.cells = rest.cells;
    return true;
  }

  void check_comment() const {
    const auto cells = static_cast<std::size_t>(std::ranges::count(record.text, separator_)) + 1;
    if (width < 2 || cells != width) return;
    throw InputError(fmt::format("line {}: may be a comment or a table", line),
                     "remove the line, or put its first cell in quotes");
  }

  std::string_view rest_;
  char separator_;
};

std::ptrdiff_t known_headings(const Record& record, const SheetOptions& options) {
  return std::ranges::count_if(
      record.cells, [&](std::string_view cell) { return options.heading(cell).is_read(); });
}

/// At the first line with several known headings, under the separator that gives it the most.
Rows find_header(std::string_view text, const SheetOptions& options) {
  std::optional<Rows> header;
  std::tuple<bool, std::ptrdiff_t, std::ptrdiff_t> best;
  for (const char separator : {'\t', ';', ',', '|'}) {
    if (options.separator.value_or(separator) != separator) continue;
    Rows rows(text, separator);
    for (std::size_t seen = 0; seen < kMaxPreamble && rows.next(); ++seen) {
      const std::ptrdiff_t known = known_headings(rows.record, options);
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

std::vector<std::string> cells_under(Rows rows, std::size_t column) {
  std::vector<std::string> cells;
  while (cells.size() < kMaxTables && rows.next()) {
    if (column < rows.record.cells.size() && !rows.record.cells[column].empty())
      cells.emplace_back(rows.record.cells[column]);
  }
  return cells;
}

std::string columns_setting(std::string_view heading, std::string_view meaning) {
  return fmt::format(R"("tables": {{"file": "...", "columns": {{{}: "{}"}}}})",
                     dump_inline(heading), meaning);
}

/// A synonym yields to the key's own name: "Feature" may stand beside "Table".
void settle_rivals(const Rows& header, const SheetOptions& options, Headings& headings) {
  for (std::size_t i = 0; i < headings.size(); ++i) {
    for (std::size_t earlier = 0; earlier < i && headings[i].is_read(); ++earlier) {
      if (headings[earlier].field != headings[i].field) continue;
      const auto yields = [&](std::size_t at) {
        const std::string_view text = header.record.cells[at];
        return headings[at].is_synonym && !options.columns.contains(text) &&
               (!headings[at].field->is_numeric() || text.starts_with('#'));
      };
      if (yields(i) == yields(earlier)) {
        throw InputError(
            fmt::format("line {}, column \"{}\": a second column of {}", header.line,
                        header.record.cells[i], headings[i].field->key),
            "remove one, or skip it: " + columns_setting(header.record.cells[i], "skip"));
      }
      headings[yields(i) ? i : earlier] = {};
    }
  }
}

Headings read_header(const Rows& header, const SheetOptions& options) {
  const std::vector<std::string_view>& texts = header.record.cells;
  for (const auto& given : options.columns) {
    if (std::ranges::count(texts, given.first) > 0) continue;
    throw InputError(fmt::format("line {}: has no heading \"{}\"", header.line, given.first),
                     suggestion(given.first, texts));
  }
  Headings headings;
  for (const std::string_view text : texts) headings.push_back(options.heading(text));
  settle_rivals(header, options, headings);
  for (std::size_t i = 0; i < texts.size(); ++i) {
    if (headings[i].field != nullptr) continue;
    const std::string_view key = could_hold(texts[i], cells_under(header, i), headings);
    if (key.empty()) continue;
    throw InputError(fmt::format("line {}, column \"{}\": unknown heading, and the sheet has no {}",
                                 header.line, texts[i], key),
                     fmt::format(R"(name the key that it holds, or "skip", in the spec: {})",
                                 columns_setting(texts[i], "KEY")));
  }
  return headings;
}

/// A title such as "Rows in millions" gives its column a unit. Any other word of units is refused.
void apply_units(std::string_view text, const Rows& header, const SheetOptions& options,
                 Headings& headings) {
  Rows rows(text, header.separator());
  std::vector<std::pair<std::size_t, std::string_view>> remarks;
  while (rows.next()) {
    if (rows.line < header.line) remarks.emplace_back(rows.line, rows.record.text);
  }
  remarks.insert(remarks.end(), rows.comments.begin(), rows.comments.end());
  for (const auto& [line, remark] : remarks) {
    if (!mentions_unit(remark)) continue;
    const Heading said = read_heading(remark);
    for (std::size_t i = 0; i < headings.size(); ++i) {
      const std::string_view name = header.record.cells[i];
      Heading& heading = headings[i];
      if (!heading.is_read() || !heading.unit.empty() || options.columns.contains(name) ||
          !heading.field->counts_rows()) {
        continue;
      }
      const auto has_unit = [](const std::string& cell) {
        return cell.find_last_of("0123456789") + 1 != cell.size();
      };
      if (std::ranges::all_of(cells_under(header, i), has_unit)) continue;
      if (said.field != heading.field) {
        throw InputError(
            fmt::format("line {}: \"{}\" may give the unit of the column \"{}\"", line, remark,
                        name),
            fmt::format(R"(say in the spec if it is "{0}", or "{0} in thousands", millions or )"
                        "billions: {1}",
                        heading.field->key, columns_setting(name, "...")));
      }
      heading = said;
    }
  }
}

std::vector<std::string> notes_on(const std::string& file, const Rows& header,
                                  const SheetOptions& options, const Headings& headings) {
  std::vector<std::string> taken;
  std::vector<std::string> skipped;
  for (std::size_t i = 0; i < headings.size(); ++i) {
    const std::string_view text = header.record.cells[i];
    const Heading& heading = headings[i];
    if (options.columns.contains(text)) continue;
    const std::string quoted = '"' + printable(text) + '"';
    if (heading.field == nullptr) skipped.push_back(quoted);
    if (!heading.is_synonym) continue;
    const std::string unit =
        heading.unit.empty() ? "" : fmt::format(" in units of 1{}", heading.unit);
    taken.push_back(fmt::format("{} as {}{}", quoted, heading.field->key, unit));
  }
  std::vector<std::string> notes;
  if (!taken.empty())
    notes.push_back(fmt::format("Read from {}: {}.", file, fmt::join(taken, ", ")));
  if (!skipped.empty()) {
    notes.push_back(fmt::format("Columns skipped in {}: {}.", file, fmt::join(skipped, ", ")));
  }
  return notes;
}

/// The one mark that the cells show, if they agree. It also counts the rows against the limit.
std::optional<char> shown_decimal_mark(Rows rows, const Headings& columns) {
  std::size_t count = 0;
  for (Rows counted = rows; counted.next();) {
    if (++count <= kMaxTables) continue;
    throw InputError(fmt::format("more than the limit of {} tables", kMaxTables));
  }
  std::set<char> marks;
  while (rows.next()) {
    for (std::size_t i = 0; i < std::min(columns.size(), rows.record.cells.size()); ++i) {
      if (!columns[i].is_read() || !columns[i].field->is_numeric()) continue;
      const bool whole = columns[i].field->kind == CellKind::kCount && columns[i].unit.empty();
      const auto mark = decimal_mark_shown(rows.record.cells[i], whole);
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

Json cell_value(std::string_view cell, const Heading& heading, DecimalMark mark) {
  const SheetField& field = *heading.field;
  if (field.kind == CellKind::kFlag) return flag_value(cell);
  if (field.kind == CellKind::kList) return list_value(cell);
  if (!field.is_numeric()) return text_value(cell);
  const bool bare = cell.find_last_of("0123456789") + 1 == cell.size();
  if (!heading.unit.empty() && !bare) {
    throw InputError("has a unit of its own, in a column that has one", "keep one of the two");
  }
  return text_value(
      plain_number(fmt::format("{}{}", cell, heading.unit), field.kind == CellKind::kCount, mark));
}

bool is_digits(std::string_view cell) {
  return cell.find_first_not_of("0123456789") == std::string_view::npos;
}

/// In "500,000" without quotes, the second half lands in the next column.
bool may_be_spilled(const Rows& row, const Headings& columns, std::size_t i) {
  const std::vector<std::string_view>& cells = row.record.cells;
  // Another column may well hold numbers, but not with leading zeros.
  const bool odd = (columns[i].field != nullptr && columns[i].field->key == "notes") ||
                   (cells[i].size() == 3 && cells[i][0] == '0');
  return i > 0 && !columns[i].is_read() && odd && columns[i - 1].is_read() &&
         columns[i - 1].field->is_numeric() && row.separator() == ',' && !cells[i - 1].empty() &&
         is_digits(cells[i]) && cells[i - 1].data() + cells[i - 1].size() + 1 == cells[i].data();
}

/// The column `hashing` says whether the table has the block of that name.
void settle_hashing(Json& table, std::size_t line) {
  if (!table.contains("hashing")) return;
  Json& block = table["hashing"];
  const bool hashed = block.value("hashing", true);
  block.erase("hashing");
  if (hashed) return;
  if (!block.empty()) {
    throw InputError(fmt::format("line {}: has expected_keys, but is not hashed", line),
                     "leave that cell empty, or set hashing to true");
  }
  block = nullptr;
}

Json read_row(const Rows& row, const Headings& columns, DecimalMark mark) {
  if (row.record.unclosed_quote) {
    throw InputError(fmt::format("line {}: a quote is never closed", row.line));
  }
  if (row.record.text.find_first_of("0123456789") == std::string_view::npos &&
      known_headings(row.record, {}) > 2) {
    throw InputError(fmt::format("line {}: a second header", row.line),
                     "put all tables under one header");
  }
  Json table = Json::object();
  for (std::size_t i = 0; i < row.record.cells.size(); ++i) {
    const std::string_view cell = row.record.cells[i];
    const bool unheaded =
        i >= columns.size() || (columns[i].field != nullptr && columns[i].field->key.empty());
    const bool row_number = i == 0 && unheaded && is_digits(cell);  // as of pandas
    if (cell.empty() || row_number) continue;
    if (unheaded) {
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
    if (!columns[i].is_read()) continue;
    const SheetField& column = *columns[i].field;
    try {
      Json& owner = column.group.empty() ? table : table[std::string(column.group)];
      owner[std::string(column.key)] = cell_value(cell, columns[i], mark);
    } catch (const InputError& error) {
      throw FieldError(fmt::format("line {}, {}", row.line, column.key), dump_inline(cell),
                       error.what(), error.hint());
    }
  }
  settle_hashing(table, row.line);
  return table;
}

TableSheet parse_table_sheet(std::string_view bytes, const std::string& name,
                             const SheetOptions& options) {
  return naming_source(name, [&] {
    const std::string text = decode_text(bytes);
    Rows rows = find_header(text, options);
    Headings columns = read_header(rows, options);
    apply_units(text, rows, options, columns);
    rows.width = columns.size();
    const std::optional<char> stated = options.decimal_mark;
    const std::optional<char> shown = shown_decimal_mark(rows, columns);
    const DecimalMark mark{stated ? stated : shown, stated.has_value()};
    TableSheet sheet{.name = name, .notes = notes_on(name, rows, options, columns)};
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

/// As CSV, with a line for each row.
std::string worksheet_text(const std::string& bytes, const std::string& name,
                           const std::string& worksheet) {
  Converter converter(name, "a workbook");
  converter.send('S', worksheet + '\0' + bytes);
  std::string text;
  for (std::string piece; converter.receive(piece) != '.' && std::ssize(text) <= kMaxSpecBytes;) {
    text += piece;
  }
  if (std::ssize(text) <= kMaxSpecBytes) return text;
  throw InputError(
      fmt::format("{}: larger than the limit of {}", name, format_bytes(kMaxSpecBytes)));
}

SheetOptions read_options(const Node& reference) {
  if (!reference.find("file")) reference.fail("must be a list, in [ ], or name a CSV file");
  reference.allow_only({"file", "decimal_mark", "worksheet", "columns"});
  SheetOptions options;
  if (const auto given = reference.find("decimal_mark")) {
    if (given->text() != "." && given->text() != ",") given->fail(R"(must be "." or ",")");
    options.decimal_mark = given->text().front();
  }
  if (const auto columns = reference.find("columns")) {
    for (const std::string& heading : columns->keys()) {
      const Node meaning = columns->require(heading);
      if (read_heading(meaning.text()).field == nullptr || meaning.text().empty()) {
        meaning.fail("not a key that a sheet can hold", R"(give a table's key, or "skip")");
      }
      options.columns[heading] = meaning.text();
    }
  }
  return options;
}

}  // namespace

FieldError TableSheet::located(const FieldError& error) const {
  const auto& [field, table] = error.path;
  if (!table || *table >= lines.size() || field.empty()) return error;
  return {fmt::format("{}: line {}, {}", name, lines[*table], field), error.value, error.rule,
          error.hint()};
}

TableSheet load_table_sheet(const Node& reference, const std::filesystem::path& folder,
                            SpecFiles& files) {
  SheetOptions options = reference.is_object() ? read_options(reference) : SheetOptions{};
  const auto path = folder / (reference.is_object() ? reference.require("file") : reference).text();
  const std::string name = source_name(path);
  const std::string& bytes = files.read(path, kMaxSpecBytes);
  const auto worksheet = reference.is_object() ? reference.find("worksheet") : std::nullopt;
  if (!bytes.starts_with("PK\x03\x04") && lower_case(path.extension().string()) != ".xlsx") {
    if (worksheet) worksheet->fail("only a workbook has worksheets", "leave the key out");
    return parse_table_sheet(bytes, name, options);
  }
  const std::string title = worksheet ? worksheet->text() : "";
  options.separator = ',';
  return parse_table_sheet(
      files.derived(name + '\0' + title, [&] { return worksheet_text(bytes, name, title); }), name,
      options);
}

}  // namespace rowstow::internal
