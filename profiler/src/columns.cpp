#include "columns.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <unordered_map>

#include "rowstow/base/internal/text.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow::profiler {
namespace {

std::string described(const ColumnLayout& layout) {
  if (layout.names.empty()) {
    return fmt::format("the trace has no header, and its columns are 1 to {}", layout.count);
  }
  std::vector<std::string> names(layout.names.size());
  std::ranges::transform(layout.names, names.begin(), in_quotes);
  return "the trace's columns are " + internal::listed(names, 12);
}

}  // namespace

std::optional<CellRange> parse_positions(std::string_view text) {
  const char* const end = text.data() + text.size();
  std::size_t first = 0;
  auto parsed = std::from_chars(text.data(), end, first);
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
    if (const auto entry = by_name.find(internal::lower_case(name)); entry != by_name.end()) {
      std::vector<std::size_t> matches = entry->second;
      if (matches.size() > 1) {
        std::erase_if(matches, [&](std::size_t i) { return layout.names[i] != name; });
      }
      if (matches.size() == 1) return CellRange{matches[0], matches[0] + 1};
      throw InputError(fmt::format("{}: columns {} and {} are both named {}", file,
                                   entry->second[0] + 1, entry->second[1] + 1, in_quotes(name)),
                       "choose one by its position, with --column");
    }
    const auto positions = parse_positions(name);
    return positions && positions->end <= layout.count ? positions : std::nullopt;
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
  if (std::ranges::all_of(ranges, [](const CellRange& range) { return range.size() == 0; })) {
    throw InputError(fmt::format("{}: has no column named {}{}", file, in_quotes(columns[0].name),
                                 columns.size() > 1 ? ", nor after any other feature" : ""),
                     "pair them with --column FEATURE=COLUMN: " + described(layout));
  }
  return ranges;
}

std::string in_quotes(std::string_view value) {
  constexpr std::size_t kShownBytes = 48;
  return fmt::format("\"{}{}\"", internal::printable(value.substr(0, kShownBytes)),
                     value.size() > kShownBytes ? "..." : "");
}

}  // namespace rowstow::profiler
