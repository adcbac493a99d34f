#include "cell_reader.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "id_tokens.hpp"
#include "rowstow/base/internal/text.hpp"

namespace rowstow::profiler {
namespace {

/// Counts over the sampled cells of one column.
struct Evidence {
  std::size_t clear_lists = 0;
  std::size_t ids = 0;
  std::size_t hash_shaped = 0;
  std::size_t with_letters = 0;
  std::size_t valid_rows = 0;

  bool mostly_hash_shaped() const { return 10 * hash_shaped >= 9 * ids; }
  bool clearly_hex() const { return ids > 0 && mostly_hash_shaped() && 10 * with_letters >= ids; }
};

bool is_word_for_nothing(std::string_view token) {
  constexpr std::string_view kWords = " nan null none na n/a #n/a <na> nil \\n - ? ";
  return kWords.find(' ' + internal::lower_case(token) + ' ') != kWords.npos;
}

/// Such as 1.23E+11, which stands for many ids.
bool is_rounded(std::string_view token) {
  return token.size() > 5 && token[1] == '.' && token.find('+') != token.npos &&
         token.find_first_not_of("0123456789.eE+") == token.npos && !parse_whole(token);
}

void overlay(const ColumnOptions& given, ColumnOptions& options) {
  if (given.ids) options.ids = given.ids;
  if (given.id_separator) options.id_separator = given.id_separator;
  options.no_id.insert(options.no_id.end(), given.no_id.begin(), given.no_id.end());
}

}  // namespace

CellReader::CellReader(const TraceColumn& column, const ColumnOptions& options)
    : encoding(options.ids.value_or(IdEncoding::kAuto)),
      lists(options.id_separator.has_value()),
      label_(column.name),
      rows_(column.raw_keys ? RowCount() : column.num_embeddings),
      id_separator_(options.id_separator),
      no_id_(options.no_id) {
  for (const std::string& value : no_id_) {
    if (const auto number = parse_whole(value)) no_id_numbers_.push_back(*number);
  }
}

bool CellReader::means_no_id(std::string_view token) const {
  if (no_id_.empty()) return false;
  if (std::ranges::count(no_id_, token) > 0) return true;
  const auto number = encoding == IdEncoding::kHex ? std::nullopt : parse_whole(token);
  return number && means_no_id(*number);
}

/// As a key, -1 and 2^64 - 1 are the same.
bool CellReader::means_no_id(Whole id) const {
  return std::ranges::any_of(
      no_id_numbers_, [&](Whole none) { return rows_ ? none == id : none.bits() == id.bits(); });
}

void CellReader::add_id(std::string_view token, Ids& ids) const {
  if (token.empty() || means_no_id(token)) return;
  const auto row = row_of(token, encoding, rows_);
  if (!row || (encoding == IdEncoding::kHash && is_rounded(token))) throw bad_id(token);
  ids.push_back(*row);
}

std::optional<std::int64_t> CellReader::row_for(Whole id) const {
  if (means_no_id(id)) return std::nullopt;
  if (const auto row = row_of(id, encoding, rows_)) return row;
  throw bad_id(fmt::format("{}{}", id.negative ? "-" : "", id.magnitude));
}

std::uint64_t CellReader::direct_limit() const {
  auto limit = static_cast<std::uint64_t>(encoding == IdEncoding::kHash ? 0 : rows_.value_or(-1));
  for (const Whole id : no_id_numbers_) {
    if (!id.negative || !rows_) limit = std::min(limit, id.bits());
  }
  return limit;
}

/// Where any text is an id, only brackets make a list.
std::optional<char> CellReader::separator_for_text(std::string_view text) const {
  const bool bracketed = text.starts_with('[') && text.ends_with(']');
  const std::size_t gap = text.find_first_of(" \t,;|\r\n");
  if (gap == text.npos) return bracketed ? ',' : kNoSeparator;
  if (bracketed) {
    const bool quoted = text.find_first_of("'\"") == text.find_first_not_of("[ ");
    if (quoted || text.find_first_not_of("[]0123456789+-. \t,;|\r\n") == text.npos) return {};
    if (text.find(',') != text.npos) return ',';
  }
  const std::size_t mark = text.find_first_of(",;|");
  throw InputError(
      fmt::format("{} may be one id or several", in_quotes(text)),
      fmt::format("give {} if a cell is one id, or {} if it lists several",
                  option("--id-separator", "none"),
                  option("--id-separator", mark == text.npos ? "space" : text.substr(mark, 1))));
}

void CellReader::add_cell(std::string_view text, Ids& ids) {
  if (text.empty()) return;
  // Most cells are a row's number and nothing else.
  std::uint64_t row = 0;
  const char* const end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, row);
  if (parsed.ptr == end && parsed.ec == std::errc() && encoding != IdEncoding::kHex &&
      !id_separator_ && row < direct_limit()) {
    ids.push_back(static_cast<std::int64_t>(row));
    return;
  }
  if (means_no_id(text)) return;
  const bool any_text = encoding == IdEncoding::kHash;
  const auto separator = any_text && !id_separator_ ? separator_for_text(text) : id_separator_;
  std::size_t count = 0;
  IdTokens tokens(text, separator);
  for (auto token = tokens.next(); !token.empty(); token = tokens.next(), ++count) {
    if (token == "..." && text.starts_with('[')) {
      throw InputError(fmt::format("{} was shortened with \"...\"", in_quotes(text)),
                       "save whole lists: as Parquet, or after array.tolist()");
    }
    add_id(token, ids);
  }
  if (lists || count < 2 || text.starts_with('[')) return;
  if (may_be_one_number(text)) {
    throw InputError(fmt::format("{} may be one number or several ids", in_quotes(text)),
                     "write ids as plain digits, or give --id-separator if a cell lists several");
  }
  if (alone) {
    throw InputError(fmt::format("{} has several ids, where other lines have one", in_quotes(text)),
                     "correct the line, or give --id-separator if a line may list several");
  }
  lists = true;
}

std::string CellReader::option(std::string_view name, std::string_view value) const {
  const std::string word = fmt::format("{}{}{}", label_, label_.empty() ? "" : "=", value);
  return fmt::format("{} {}", name, shell_word(word));
}

InputError CellReader::bad_id(std::string_view token) const {
  const auto number = parse_whole(token);
  const bool padding =
      number ? number->negative && number->magnitude < 1000 : is_word_for_nothing(token);
  // For this column alone, since the same value may be an id in another.
  const std::string no_id = "if it stands for no id, give " + option("--no-id", token);
  if (encoding == IdEncoding::kHex) {
    return InputError(
        fmt::format("{} is not a hexadecimal id of 64 bits or fewer", in_quotes(token)),
        padding ? no_id
                : fmt::format("correct the line, or give {} to take any text as an id",
                              option("--ids", "hash")));
  }
  if (number && !rows_) {
    return InputError(fmt::format("key {} has more than 64 bits, or may have lost digits", token),
                      "write each key as an integer from -2^63 to 2^64 - 1, and not as a float");
  }
  if (number) {
    const bool just_past =
        !number->negative && number->magnitude == static_cast<std::uint64_t>(*rows_);
    return InputError(
        fmt::format("id {} is outside the table's rows, 0 to {}", token, *rows_ - 1),
        padding ? no_id
        : just_past
            ? "if ids count from 1, give the table one more row; " + no_id
            : fmt::format("check the number of rows; {}; only if training takes these ids modulo "
                          "the rows, give {}",
                          kRawKeysHint, option("--ids", "modulo")));
  }
  const bool numeric = token.find_first_not_of("0123456789.eE+-") == token.npos;
  const bool joined = token.find_first_of(":/^\x01\x02\x03") != token.npos;
  return InputError(
      fmt::format("{} is not an id: expected a whole number of 64 bits or fewer", in_quotes(token)),
      padding   ? no_id
      : numeric ? "write every digit of an id, without thousands separators or rounding"
      : joined ? fmt::format("if it joins columns or ids, give --separator or --id-separator; only "
                             "if it is one id, give {}",
                             option("--ids", "hash"))
               : fmt::format("correct the line, or give {} if this column's ids are text",
                             option("--ids", "hash")));
}

std::vector<std::string> CellReader::infer(
    std::vector<CellReader>& readers, const std::vector<std::vector<std::string_view>>& cells) {
  std::vector<Evidence> evidence(readers.size());
  for (std::size_t c = 0; c < readers.size(); ++c) {
    Evidence& seen = evidence[c];
    if (readers[c].encoding == IdEncoding::kHash) continue;
    for (const std::string_view cell : cells[c]) {
      std::size_t count = 0;
      IdTokens tokens(cell, readers[c].id_separator_);
      for (auto token = tokens.next(); !token.empty(); token = tokens.next(), ++count) {
        if (readers[c].means_no_id(token)) continue;
        ++seen.ids;
        seen.hash_shaped += has_hash_shape(token);
        seen.with_letters += token.find_first_not_of("0123456789.+-") != token.npos &&
                             token.find_first_of(".+") == token.npos;
        seen.valid_rows += row_of(token, IdEncoding::kIndex, readers[c].rows_).has_value();
      }
      seen.clear_lists += count > 1 && !may_be_one_number(cell);
    }
  }
  // A column that is empty so far, or whose few hashes lack a letter, follows its neighbours.
  const bool any_hex = std::ranges::any_of(evidence, &Evidence::clearly_hex);
  std::size_t hex_columns = 0, folded = 0;
  for (std::size_t c = 0; c < readers.size(); ++c) {
    CellReader& reader = readers[c];
    const Evidence& seen = evidence[c];
    if (reader.encoding == IdEncoding::kAuto) {
      const bool hex = seen.clearly_hex() || (any_hex && !cells[c].empty() &&
                                              seen.mostly_hash_shaped() && seen.valid_rows == 0);
      reader.encoding = hex ? IdEncoding::kHex : IdEncoding::kIndex;
      hex_columns += hex;
      folded += hex && reader.rows_;
    }
    // Among lines of one id each, a rare line with two is a fault.
    const std::size_t enough = reader.alone ? std::max<std::size_t>(2, cells[c].size() / 10) : 1;
    reader.lists = reader.lists || seen.clear_lists >= enough;
  }
  if (hex_columns == 0) return {};
  return {fmt::format("the ids of {} are read as hexadecimal{}",
                      internal::counted(hex_columns, "column"),
                      folded == 0             ? " keys"
                      : folded == hex_columns ? ", modulo the table's rows"
                                              : ", modulo the rows of tables that are not hashed")};
}

std::vector<CellReader> cell_readers(const std::vector<TraceColumn>& columns,
                                     const std::vector<CellRange>& ranges,
                                     const ColumnLayout& layout, const TraceOptions& options,
                                     const std::string& file) {
  std::vector<ColumnOptions> settled(
      columns.size(),
      {.ids = options.ids, .id_separator = options.id_separator, .no_id = options.no_id});
  for (const ColumnOptions& given : options.columns) {
    const std::string lower = internal::lower_case(given.column);
    const std::optional<CellRange> named = find_column(given.column, layout, file);
    bool known = named.has_value();
    for (std::size_t c = 0; c < columns.size(); ++c) {
      const bool by_name = lower == internal::lower_case(columns[c].name) ||
                           (!named && lower == internal::lower_case(columns[c].feature));
      const bool overlaps = named && named->begin < ranges[c].end && ranges[c].begin < named->end;
      if (!by_name && overlaps && (ranges[c].begin < named->begin || ranges[c].end > named->end)) {
        throw InputError(fmt::format("{}: column {} is only a part of {}", file,
                                     in_quotes(given.column), in_quotes(columns[c].name)),
                         "give the option for the whole range");
      }
      if (by_name || overlaps) overlay(given, settled[c]);
      known = known || by_name;
    }
    if (known || options.shared) continue;
    throw InputError(
        fmt::format("{}: has no column {}, which an option names", file, in_quotes(given.column)),
        described(layout));
  }
  std::vector<CellReader> readers;
  for (std::size_t c = 0; c < columns.size(); ++c) {
    if (columns[c].is_key) {
      settled[c].ids = IdEncoding::kHash;
      settled[c].id_separator = kNoSeparator;
    }
    readers.emplace_back(columns[c], settled[c]);
  }
  return readers;
}

}  // namespace rowstow::profiler
