#include "trace_arguments.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "rowstow/spec/error.hpp"

namespace rowstow::cli {
namespace {

// In the order of their enums.
std::vector<std::string> formats() {
  return {"auto", "text", "npy", "int32", "int64", "uint32", "uint64"};
}
std::vector<std::string> encodings() { return {"auto", "index", "modulo", "hex", "hash"}; }

template <class Enum>
Enum chosen(const std::vector<std::string>& names, const std::string& name) {
  return static_cast<Enum>(std::ranges::find(names, name) - names.begin());
}

std::optional<char> separator_from(std::string_view option, const std::string& text) {
  if (text.empty()) return std::nullopt;
  if (text == "tab" || text == "\\t") return '\t';
  if (text == "space") return ' ';
  if (text == "none") return '\n';
  if (text.size() == 1 && text != "\"") return text[0];
  throw InputError(fmt::format("{} \"{}\": not a separator", option, text),
                   "give one ASCII character other than a quote, or tab, space or none");
}

}  // namespace

FeatureColumn feature_column_from(const std::string& text) {
  const std::size_t equals = text.find('=');
  if (equals == 0 || equals == std::string::npos || equals + 1 == text.size()) {
    throw InputError(fmt::format("--column \"{}\": expected FEATURE=COLUMN", text),
                     "a column is a name in the trace's header, or a position from 1");
  }
  return {text.substr(0, equals), text.substr(equals + 1)};
}

std::vector<Argument> TraceArguments::arguments() {
  return {
      {"--format", "The trace's format; raw ids are little-endian", &format_, "FORMAT", false,
       formats()},
      {"--width", "Values per sample in a raw trace (default: 1)", &width_, "N"},
      {"--ids", "How an id becomes a row; every kind but index wraps large ids around", &ids_,
       "KIND", false, encodings()},
      {"--separator", "What separates columns: a character, tab, space or none", &separator_,
       "CHAR"},
      {"--id-separator", "What separates the ids in one cell", &id_separator_, "CHAR"},
      {"--header",
       "Whether the trace starts with the names of its columns",
       &header_,
       "WHEN",
       false,
       {"auto", "yes", "no"}},
  };
}

TraceOptions TraceArguments::options() const {
  return {.format = chosen<TraceFormat>(formats(), format_),
          .ids = chosen<IdEncoding>(encodings(), ids_),
          .separator = separator_from("--separator", separator_),
          .id_separator = separator_from("--id-separator", id_separator_),
          .header = header_ == "auto" ? std::nullopt : std::optional(header_ == "yes"),
          .width = width_};
}

}  // namespace rowstow::cli
