#include "rowstow/profiler/internal/trace_words.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "rowstow/base/internal/text.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow::profiler {
namespace {

/// `names` are in the order of the enum.
template <class Enum>
Enum chosen(std::string_view option, const std::vector<std::string>& names,
            const std::string& name) {
  const auto found = std::ranges::find(names, name);
  if (found != names.end()) return static_cast<Enum>(found - names.begin());
  throw InputError(fmt::format("{} \"{}\": unknown name", option, name),
                   internal::suggestion(name, names));
}

std::string separator_from(std::string_view option, const std::string& text, bool several) {
  if (text == "tab" || text == "\\t") return "\t";
  if (text == "space") return " ";
  if (text == "none") return "\n";
  const bool marks =
      std::ranges::none_of(text, [](unsigned char c) { return std::isalnum(c) || c == ' '; });
  if ((text.size() == 1 || (several && marks)) && text.find('"') == text.npos) return text;
  throw InputError(
      fmt::format("{} \"{}\": not a separator", option, text),
      fmt::format("give one ASCII character other than a quote{}, or tab, space or none",
                  several ? ", several marks such as ::" : ""));
}

/// The column is "*" in the plain form. A value may be "=" itself.
std::pair<std::string, std::string> column_and_value(const std::string& word) {
  const std::size_t equals = word.find('=');
  if (equals == 0 || equals == word.npos) return {"*", word};
  return {word.substr(0, equals), word.substr(equals + 1)};
}

}  // namespace

std::vector<std::string> format_names() {
  return {"auto", "text",  "npy",   "int32",  "int64", "uint32",  "uint64",
          "int8", "int16", "uint8", "uint16", "jsonl", "parquet", "xlsx"};
}

TraceOptions options_from(const TraceWords& words) {
  TraceOptions options{.format = chosen<TraceFormat>("--format", format_names(), words.format),
                       .width = words.width,
                       .blank_lines = chosen<BlankLines>(
                           "--blank-lines", {"auto", "skip", "sample"}, words.blank_lines),
                       .worksheet = words.worksheet};
  if (words.header != "auto")
    options.header = chosen<bool>("--header", {"no", "yes"}, words.header);
  if (!words.separator.empty())
    options.separator = separator_from("--separator", words.separator, true);

  std::set<std::string> given;
  const auto once = [&](const std::string& option, const std::string& word) {
    auto parts = column_and_value(word);
    if (given.insert(option + parts.first).second) return parts;
    throw InputError(fmt::format("{} {}: a second value for the same columns", option, word),
                     fmt::format("keep one, or name a column: {} COLUMN={}", option, parts.second));
  };
  ColumnOptions all;
  const auto options_of = [&](const std::string& column) -> ColumnOptions& {
    return column == "*" ? all : options.columns.emplace_back(ColumnOptions{column});
  };
  for (const std::string& word : words.ids) {
    const auto [column, kind] = once("--ids", word);
    options_of(column).ids =
        chosen<IdEncoding>("--ids", {"auto", "index", "modulo", "hex", "hash"}, kind);
  }
  for (const std::string& word : words.id_separators) {
    const auto [column, text] = once("--id-separator", word);
    options_of(column).id_separator = separator_from("--id-separator", text, false).front();
  }
  for (const std::string& word : words.no_ids) {
    const auto [column, value] = column_and_value(word);
    options_of(column).no_id.push_back(value);
  }
  options.ids = all.ids.value_or(IdEncoding::kAuto);
  options.id_separator = all.id_separator;
  options.no_id = std::move(all.no_id);
  return options;
}

void read_keep(const std::vector<std::string>& words, SampleOrder& order) {
  for (const std::string& word : words) {
    const auto [column, which] = column_and_value(word);
    (chosen<bool>("--keep", {"first", "all"}, which) ? order.keep_all : order.keep_first)
        .push_back(column);
  }
}

}  // namespace rowstow::profiler
