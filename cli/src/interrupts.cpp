#include "interrupts.hpp"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <string_view>

namespace rowstow::cli {
namespace {

std::atomic<bool> holding = false;
std::atomic<bool> interrupted = false;

void note_interrupt(int /*signal*/) {
  constexpr std::string_view kNote = "\nnote: finishing the save; Ctrl-C again stops at once\n";
  interrupted = true;
  [[maybe_unused]] const ssize_t written = ::write(STDERR_FILENO, kNote.data(), kNote.size());
}

}  // namespace

void hold_interrupts() {
  struct sigaction action {};
  ::sigaction(SIGINT, nullptr, &action);
  if (action.sa_handler != SIG_DFL || holding.exchange(true)) return;
  action.sa_handler = note_interrupt;
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  ::sigaction(SIGINT, &action, nullptr);
}

void resume_interrupts() {
  if (!holding.exchange(false)) return;
  std::signal(SIGINT, SIG_DFL);
  if (interrupted) std::raise(SIGINT);
}

}  // namespace rowstow::cli
