#pragma once

#include <chrono>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "rowstow/report/internal/format.hpp"
#include "rowstow/report/internal/text_table.hpp"

namespace rowstow::cli {

using internal::format_ms;
using internal::TextTable;
using internal::Tone;

/// Results go to stdout. A failed write throws EnvironmentError.
void print(std::string_view text);
void print_json(const nlohmann::ordered_json& document);

/// One "label: text" line on stderr, with control characters escaped.
void print_note(std::string_view label, std::string_view text);
inline void warn(std::string_view text) { print_note("warning", text); }

/// Whether stdout is a terminal and NO_COLOR is not set.
bool uses_color();
/// The text in colour, if colour is used.
std::string styled(std::string_view text, Tone tone);

/// A bar on stderr, if that is a terminal, for work that lasts long enough to need one.
class ProgressBar {
 public:
  ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  /// `done` is from 0 to 1; negative if the total is unknown.
  void update(std::string_view label, double done);
  void clear();

 private:
  bool enabled_;
  bool visible_ = false;
  std::chrono::steady_clock::time_point next_draw_;
};

}  // namespace rowstow::cli
