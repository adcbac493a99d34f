#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "rowstow/profiler/profile_trace.hpp"

// A trace's options in the words of the command line, which Python uses too. Bad words throw
// InputError.
namespace rowstow::profiler {

struct TraceWords {
  std::string format = "auto";
  std::string header = "auto";
  std::string blank_lines = "auto";
  std::string separator;
  std::string worksheet;
  // Each is VALUE, for all columns, or COLUMN=VALUE.
  std::vector<std::string> ids;
  std::vector<std::string> id_separators;
  std::vector<std::string> no_ids;
  std::int64_t width = 1;

  bool operator==(const TraceWords&) const = default;
};

std::vector<std::string> format_names();
TraceOptions options_from(const TraceWords& words);

/// Takes words such as "user=first" and "item=all".
void read_keep(const std::vector<std::string>& words, SampleOrder& order);

}  // namespace rowstow::profiler
