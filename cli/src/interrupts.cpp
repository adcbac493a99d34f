#include "interrupts.hpp"

#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <string_view>

namespace rowstow::cli {
namespace {

constexpr std::array kHeldSignals{SIGINT, SIGTERM, SIGHUP};

std::atomic<int> held_signal = 0;
std::atomic<const char*> held_action = "";
std::atomic<std::chrono::steady_clock::time_point> held_since;

void end_by(int signal) {
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

void note_interrupt(int signal) {
  // A wrapper such as `timeout` may pass one Ctrl-C on twice.
  constexpr std::chrono::milliseconds kEcho(250);
  const auto now = std::chrono::steady_clock::now();
  if (held_signal != 0) {
    if (signal == SIGINT && now - held_since.load() > kEcho) end_by(signal);
    return;
  }
  held_since = now;
  held_signal = signal;
  // The same Ctrl-C may have ended the reader of stderr, as in `2>&1 | tee`.
  std::signal(SIGPIPE, SIG_IGN);
  for (const std::string_view text :
       {"\nnote: ", held_action.load(), "; press Ctrl-C again to stop at once\n"}) {
    [[maybe_unused]] const ssize_t written = ::write(STDERR_FILENO, text.data(), text.size());
  }
}

/// Leaves a signal alone that has another handler, such as one that `nohup` has set to be ignored.
void replace_handlers(void (*present)(int), void (*wanted)(int)) {
  for (const int signal : kHeldSignals) {
    struct sigaction action {};
    ::sigaction(signal, nullptr, &action);
    if (action.sa_handler != present) continue;
    action.sa_handler = wanted;
    action.sa_flags = SA_RESTART;
    ::sigaction(signal, &action, nullptr);
  }
}

}  // namespace

void hold_interrupts(const char* action) {
  held_action = action;
  replace_handlers(SIG_DFL, note_interrupt);
}

bool interrupt_is_held() { return held_signal != 0; }

void resume_interrupts() {
  replace_handlers(note_interrupt, SIG_DFL);
  if (held_signal != 0) end_by(held_signal);
}

}  // namespace rowstow::cli
