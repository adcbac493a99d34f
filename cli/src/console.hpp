#pragma once

#include <chrono>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace rowstow::cli {

/// Results go to stdout. A failed write throws EnvironmentError.
void print(std::string_view text);
void print_json(const nlohmann::ordered_json& document);

/// One "label: text" line on stderr, with control characters escaped.
void print_note(std::string_view label, std::string_view text);
inline void warn(std::string_view text) { print_note("warning", text); }
void print_notes(const std::vector<std::string>& notes, const std::vector<std::string>& warnings);

/// Whether stdout is a terminal and NO_COLOR is not set.
bool uses_color();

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
