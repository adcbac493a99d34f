#include "console.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "rowstow/base/internal/files.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/spec/internal/json.hpp"

namespace rowstow::cli {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

bool is_terminal(int descriptor) {
  const char* term = std::getenv("TERM");
  return isatty(descriptor) != 0 && (term == nullptr || std::string_view(term) != "dumb");
}

}  // namespace

void print(std::string_view text) { internal::write_file("-", text); }

void print_json(const internal::Json& document) { print(internal::dump_by_line(document)); }

void print_note(std::string_view label, std::string_view text) {
  std::fputs(fmt::format("{}: {}\n", label, internal::printable(text)).c_str(), stderr);
}

void print_notes(const std::vector<std::string>& notes, const std::vector<std::string>& warnings) {
  for (const std::string& note : notes) print_note("note", note);
  for (const std::string& warning : warnings) warn(warning);
}

bool uses_color() {
  const char* no_color = std::getenv("NO_COLOR");
  return (no_color == nullptr || *no_color == '\0') && is_terminal(STDOUT_FILENO);
}

ProgressBar::ProgressBar()
    : enabled_(is_terminal(STDERR_FILENO)), next_draw_(Clock::now() + 300ms) {}

ProgressBar::~ProgressBar() { clear(); }

void ProgressBar::update(std::string_view label, double done) {
  if (!enabled_ || Clock::now() < next_draw_) return;
  next_draw_ = Clock::now() + 100ms;
  visible_ = true;
  constexpr int kWidth = 30;
  const double share = std::clamp(done, 0.0, 1.0);
  const std::string bar = done < 0 ? ""
                                   : fmt::format("[{:<{}}] {:3.0f}% ",
                                                 std::string(static_cast<int>(share * kWidth), '#'),
                                                 kWidth, share * 100);
  std::fputs(fmt::format("\r{}{}\x1b[K", bar, internal::printable(label)).c_str(), stderr);
}

void ProgressBar::clear() {
  if (visible_) std::fputs("\r\x1b[K", stderr);
  visible_ = false;
}

}  // namespace rowstow::cli
