// JSON lines: an object on each line, whose keys are the columns.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <nlohmann/json.hpp>
#include <set>

#include "id_tokens.hpp"
#include "rowstow/base/internal/text.hpp"
#include "sample_source.hpp"

namespace rowstow::profiler {
namespace {

using Json = nlohmann::json;

void append_value(const Json& value, CellReader& reader, Ids& ids, int depth = 0) {
  constexpr int kMaxDepth = 8;
  if (value.is_number_integer()) {
    reader.add_id(whole_of(value.get<std::uint64_t>(), !value.is_number_unsigned()), ids);
  } else if (value.is_boolean()) {
    reader.add_id(Whole{value.get<bool>()}, ids);
  } else if (value.is_number()) {
    const auto number = value.get<double>();
    if (std::abs(number) >= 0x1p53) {
      throw InputError(fmt::format("{} may have lost digits", number),
                       "write such ids as integers of 64 bits or fewer, or as strings");
    }
    reader.add_id(fmt::format(fmt::runtime(number == std::floor(number) ? "{:.0f}" : "{}"), number),
                  ids);
  } else if (value.is_string()) {
    const auto& text = value.get_ref<const std::string&>();
    depth == 0 ? reader.add_cell(without_blanks(text), ids) : reader.add_id(text, ids);
  } else if (value.is_array() && depth < kMaxDepth) {
    for (const Json& element : value) append_value(element, reader, ids, depth + 1);
  } else if (!value.is_null()) {
    throw InputError("holds an object, or lists that are nested too deeply",
                     "give each feature a key of its own, with an id or a list of ids");
  }
}

class JsonLinesSource final : public SampleSource {
 public:
  JsonLinesSource(Input input, const std::vector<TraceColumn>& columns, const TraceOptions& options,
                  bool first)
      : input_(std::move(input)), columns_(columns) {
    const std::deque<Json> objects = first_objects();
    for (const Json& object : objects) {
      for (const auto& member : object.items()) {
        if (met_.insert(member.key()).second) names.push_back(member.key());
      }
    }
    for (const TraceColumn& column : columns) expect(column, first);
    ColumnLayout layout{.count = names.size(), .names = names};
    if (names.size() == 1) layout.only = 0;
    ranges = locate(columns, layout, input_.name());
    readers = cell_readers(columns, ranges, layout, options, input_.name());

    std::vector<std::vector<std::string_view>> cells(columns.size());
    for (std::size_t c = 0; c < columns.size(); ++c) {
      for (const Json& object : objects) {
        const auto value =
            ranges[c].size() > 0 ? object.find(names[ranges[c].begin]) : object.end();
        if (value == object.end()) continue;
        for (const Json& element : *value) {  // or the value itself
          if (element.is_string()) cells[c].push_back(element.get_ref<const std::string&>());
        }
      }
    }
    notes = CellReader::infer(readers, cells);
  }

  std::size_t read(std::size_t max_samples, std::size_t max_ids,
                   std::vector<ColumnIds>& out) override {
    std::size_t samples = 0;
    for (std::size_t values = 0; samples < max_samples && values < max_ids; ++line_) {
      const std::string_view window = input_.peek(kLineWindow).substr(0, kLineWindow);
      if (window.empty()) {
        check_all_seen();
        break;
      }
      const std::string_view text = first_line(window, line_);
      const std::optional<Json> object = parse(text, line_);
      input_.consume(text.size());
      if (!object) continue;
      check_keys(*object);
      for (std::size_t c = 0; c < readers.size(); ++c) values += append(*object, c, out[c]);
      ++samples;
    }
    return samples;
  }

  std::optional<double> share_read() const override { return input_.share_read(); }

 private:
  std::string where(std::size_t line) const {
    return fmt::format("{}: line {}", input_.name(), line);
  }

  /// With its line break.
  std::string_view first_line(std::string_view window, std::size_t line) const {
    const std::size_t end = std::min(window.find('\n'), window.size());
    if (end <= TraceReader::kMaxLineBytes + 1) return window.substr(0, end + 1);
    throw InputError(where(line) + ": is longer than the limit of 1 MiB",
                     "write one sample a line");
  }

  /// Absent for a blank line.
  std::optional<Json> parse(std::string_view text, std::size_t line) const {
    if (internal::trimmed(text).empty()) return std::nullopt;
    // The parser would take a zero byte for the end.
    Json object = text.find('\0') == text.npos ? Json::parse(text, nullptr, false) : Json();
    if (object.is_object()) return object;
    throw InputError(
        fmt::format("{}: {} is not a whole JSON object", where(line),
                    in_quotes(internal::trimmed(text))),
        "check that the file is whole, with one object on each line and null for no id");
  }

  std::deque<Json> first_objects() {
    std::string_view window = input_.peek(kLineWindow).substr(0, kLineWindow);
    const bool whole = window.size() < kLineWindow;
    std::deque<Json> objects;
    for (std::size_t line = 1; !window.empty() && line <= kSampledLines; ++line) {
      const std::string_view text = first_line(window, line);
      if (!whole && !text.ends_with('\n')) break;
      if (auto object = parse(text, line)) objects.push_back(*std::move(object));
      window.remove_prefix(text.size());
    }
    if (!objects.empty()) return objects;
    throw InputError(input_.name() + ": is empty", "check that this is the right file");
  }

  /// A key that was asked for may first appear further down.
  void expect(const TraceColumn& column, bool first) {
    const std::string lower = internal::lower_case(column.name);
    const auto is_it = [&](const std::string& name) { return internal::lower_case(name) == lower; };
    if (!column.required || lower.empty() || std::ranges::any_of(names, is_it)) return;
    if (parse_positions(column.name)) {
      throw InputError(fmt::format("{}: JSON keys have no order, so there is no column {}",
                                   input_.name(), column.name),
                       "name the key: " + described({.names = names}));
    }
    if (first) unseen_.push_back(column.name);
    names.push_back(column.name);
  }

  void check_keys(const Json& object) {
    for (const auto& member : object.items()) {
      const std::string& key = member.key();
      if (met_.contains(key)) continue;
      const auto named = std::ranges::find(names, key);
      if (named != names.end()) {
        met_.insert(key);
        std::erase(unseen_, key);
        continue;
      }
      const std::string lower = internal::lower_case(key);
      for (const TraceColumn& column : columns_) {
        if (lower != internal::lower_case(column.name)) continue;
        throw InputError(
            fmt::format("{}: the key {} is new, too far down to be found by its name", where(line_),
                        in_quotes(key)),
            "spell it one way, and give --column " + shell_word(column.feature + '=' + key));
      }
    }
  }

  void check_all_seen() const {
    if (unseen_.empty()) return;
    throw InputError(fmt::format("{}: has no column {}", input_.name(), in_quotes(unseen_.front())),
                     described({.names = {met_.begin(), met_.end()}}));
  }

  /// Returns the room that it takes.
  std::size_t append(const Json& object, std::size_t c, ColumnIds& out) {
    const std::size_t before = out.ids.size();
    const auto value = ranges[c].size() > 0 ? object.find(names[ranges[c].begin]) : object.end();
    try {
      if (value != object.end()) append_value(*value, readers[c], out.ids);
    } catch (const InputError& error) {
      throw placed(fmt::format("{}, key {}", where(line_), in_quotes(value.key())), error);
    }
    out.lengths.push_back(static_cast<std::int32_t>(out.ids.size() - before));
    return std::max<std::size_t>(1, out.ids.size() - before);
  }

  Input input_;
  std::vector<TraceColumn> columns_;
  std::set<std::string> met_;
  std::vector<std::string> unseen_;
  std::size_t line_ = 1;
};

}  // namespace

Source open_json_lines(Input input, const std::vector<TraceColumn>& columns,
                       const TraceOptions& options, bool first) {
  return std::make_unique<JsonLinesSource>(std::move(input), columns, options, first);
}

}  // namespace rowstow::profiler
