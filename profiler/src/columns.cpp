#include "columns.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <span>
#include <unordered_map>

#include "rowstow/base/internal/text.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow::profiler {
namespace {

/// `matches` are the positions whose names differ from `name` at most in case.
std::optional<CellRange> choose_among(std::vector<std::size_t> matches, const std::string& name,
                                      const ColumnLayout& layout, const std::string& file) {
  if (matches.empty()) {
    std::optional<CellRange> range = parse_positions(name);
    if (range && range->is_open() && layout.ragged) return range;
    if (range && range->is_open()) range->end = std::max(layout.count, range->begin + 1);
    return range && range->end <= layout.count ? range : std::nullopt;
  }
  const std::vector<std::size_t> all = matches;
  if (all.size() > 1)
    std::erase_if(matches, [&](std::size_t i) { return layout.names[i] != name; });
  if (matches.size() == 1) return CellRange{matches[0], matches[0] + 1};
  throw InputError(fmt::format("{}: columns {} and {} are both named {}", file, all[0] + 1,
                               all[1] + 1, in_quotes(name)),
                   "choose one by its position, with --column");
}

}  // namespace

std::optional<CellRange> find_column(const std::string& name, const ColumnLayout& layout,
                                     const std::string& file) {
  const std::string lower = internal::lower_case(name);
  std::vector<std::size_t> matches;
  for (std::size_t i = 0; i < layout.names.size(); ++i) {
    if (internal::lower_case(layout.names[i]) == lower) matches.push_back(i);
  }
  return choose_among(std::move(matches), name, layout, file);
}

std::string described(const ColumnLayout& layout) {
  if (layout.names.empty()) {
    return fmt::format("the trace has no header, and its columns are 1 to {}", layout.count);
  }
  std::vector<std::string> names(layout.names.size());
  std::ranges::transform(layout.names, names.begin(), in_quotes);
  return "the trace's columns are " + internal::listed(names, 12);
}

std::optional<CellRange> parse_positions(std::string_view text) {
  const char* const end = text.data() + text.size();
  std::size_t first = 0;
  auto parsed = std::from_chars(text.data(), end, first);
  if (parsed.ec == std::errc() && first > 0 && std::string_view(parsed.ptr, end) == "-") {
    return CellRange{first - 1, CellRange::kOpen};
  }
  std::size_t last = first;
  if (parsed.ptr != end && *parsed.ptr == '-') parsed = std::from_chars(parsed.ptr + 1, end, last);
  if (parsed.ec != std::errc() || parsed.ptr != end || first == 0 || last < first) return {};
  return CellRange{first - 1, last};
}

std::vector<CellRange> locate(const std::vector<TraceColumn>& columns, const ColumnLayout& layout,
                              const std::string& file) {
  std::unordered_map<std::string, std::vector<std::size_t>> by_name;
  for (std::size_t i = 0; i < layout.names.size(); ++i) {
    by_name[internal::lower_case(layout.names[i])].push_back(i);
  }
  const auto find = [&](const std::string& name) -> std::optional<CellRange> {
    if (name.empty()) {
      if (layout.only) return CellRange{*layout.only, *layout.only + 1};
      throw InputError(fmt::format("{}: has {} columns, and none was chosen", file, layout.count),
                       fmt::format("choose with --column (1-{} reads them all): {}", layout.count,
                                   described(layout)));
    }
    const auto entry = by_name.find(internal::lower_case(name));
    return choose_among(entry == by_name.end() ? std::vector<std::size_t>() : entry->second, name,
                        layout, file);
  };

  std::vector<CellRange> ranges;
  for (const TraceColumn& column : columns) {
    // A name that nobody chose is never a position. But one column can only be the one feature's.
    const bool guessed = !column.required && !by_name.contains(internal::lower_case(column.name));
    const bool alone = columns.size() == 1 && layout.only && layout.names.empty();
    const auto range = !guessed ? find(column.name) : alone ? find("") : std::nullopt;
    if (!range && column.required) {
      throw InputError(fmt::format("{}: has no column {}", file, in_quotes(column.name)),
                       described(layout));
    }
    ranges.push_back(range.value_or(CellRange{}));
  }
  const std::span features = std::span(ranges).first(ranges.size() - columns.back().is_key);
  if (std::ranges::all_of(features, [](const CellRange& range) { return range.size() == 0; })) {
    throw InputError(
        fmt::format("{}: has no column named {}{}", file, in_quotes(columns[0].name),
                    features.size() > 1 ? ", nor after any other feature" : ""),
        "pair them with --column FEATURE=COLUMN, or FEATURE=FIRST-LAST where a sample's "
        "ids span columns: " +
            described(layout));
  }
  return ranges;
}

std::string shell_word(std::string_view text) {
  if (text.find_first_of(" \t\n|;&<>()$`\\\"'*?[]{}#~!") == text.npos) return std::string(text);
  std::string word = "'";
  for (const char c : text) word += c == '\'' ? std::string("'\\''") : std::string(1, c);
  return word + '\'';
}

std::string in_quotes(std::string_view value) {
  constexpr std::size_t kShownBytes = 48;
  return fmt::format("\"{}{}\"", internal::printable(value.substr(0, kShownBytes)),
                     value.size() > kShownBytes ? "..." : "");
}

}  // namespace rowstow::profiler
