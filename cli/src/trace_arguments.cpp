#include "trace_arguments.hpp"

#include <fmt/format.h>

#include "rowstow/spec/error.hpp"

namespace rowstow::cli {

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
      {"--format", "The trace's format; raw ids are little-endian", &words_.format, "FORMAT", false,
       profiler::format_names()},
      {"--width", "Values per sample in a raw trace (default: 1)", &words_.width, "N"},
      {"--ids", "How an id becomes a row: auto, index, modulo, hex or hash", &words_.ids,
       "[COLUMN=]KIND"},
      {"--no-id", "A value that stands for no id, such as -1", &words_.no_ids, "[COLUMN=]VALUE"},
      {"--separator", "What separates columns: a character or several, tab, space or none",
       &words_.separator, "TEXT"},
      {"--id-separator", "What separates the ids in one cell: a character, tab, space or none",
       &words_.id_separators, "[COLUMN=]CHAR"},
      {"--header",
       "Whether the trace starts with the names of its columns",
       &words_.header,
       "WHEN",
       false,
       {"auto", "yes", "no"}},
      {"--blank-lines",
       "Whether a blank line is skipped, or is a sample without ids",
       &words_.blank_lines,
       "HOW",
       false,
       {"auto", "skip", "sample"}},
      {"--worksheet", "The worksheet to read, in a workbook that has several", &words_.worksheet,
       "NAME"},
  };
}

}  // namespace rowstow::cli
