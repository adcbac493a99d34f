#include "rowstow/base/internal/converter.hpp"

#include <fmt/format.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <sstream>

#include "rowstow/spec/error.hpp"

namespace rowstow::internal {
namespace {

/// The kind and the payload's bytes.
using FrameHeader = std::array<std::uint64_t, 2>;

std::vector<std::string>& converter_command() {
  static std::vector<std::string> command = [] {
    const char* const given = std::getenv("ROWSTOW_CONVERTER");
    std::istringstream lines(given != nullptr ? given : "");
    std::vector<std::string> words;
    for (std::string word; std::getline(lines, word);) words.push_back(word);
    return words;
  }();
  return command;
}

/// In a process group of its own, so that Ctrl-C reaches only its parent. Returns an errno.
int spawn_on(int socket, pid_t& child) {
  std::vector<char*> words;
  for (std::string& word : converter_command()) words.push_back(word.data());
  words.push_back(nullptr);
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, socket, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&files, STDERR_FILENO, STDOUT_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  const int error = posix_spawn(&child, words[0], &files, &attributes, words.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  return error;
}

}  // namespace

void set_converter_command(std::vector<std::string> words) {
  converter_command() = std::move(words);
}

Converter::Converter(std::string file, std::string_view format, std::function<bool()> cancelled)
    : file_(std::move(file)), cancelled_(std::move(cancelled)) {
  if (converter_command().empty()) {
    throw InputError(
        fmt::format("{}: is {}, which only the Python package's command reads", file_, format),
        "install it with pyarrow and openpyxl: pip install 'rowstow[formats]'; or save as CSV");
  }
  std::array<int, 2> ends{};
  int error = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0 ? 0 : errno;
  if (error == 0) {
    error = spawn_on(ends[1], child_);
    close(ends[1]);
    if (error != 0) close(ends[0]);
  }
  if (error != 0) {
    throw EnvironmentError(fmt::format("{}: cannot start {} to read it: {}", file_,
                                       converter_command()[0], std::strerror(error)));
  }
  socket_ = ends[0];
}

Converter::~Converter() {
  kill(child_, SIGKILL);
  close(socket_);
  while (waitpid(child_, nullptr, 0) < 0 && errno == EINTR) continue;
}

void Converter::send(char kind, std::string_view payload) {
  const FrameHeader header{static_cast<std::uint64_t>(kind), payload.size()};
  for (std::string_view rest :
       {std::string_view(reinterpret_cast<const char*>(header.data()), sizeof header), payload}) {
    while (!rest.empty()) {
      const ssize_t count = ::send(socket_, rest.data(), rest.size(), MSG_NOSIGNAL);
      if (count < 0 && errno != EINTR) fail();
      if (count > 0) rest.remove_prefix(count);
    }
  }
}

char Converter::receive(std::string& payload) {
  FrameHeader header{};
  read_exactly(reinterpret_cast<char*>(header.data()), sizeof header);
  payload.resize(header[1]);
  read_exactly(payload.data(), payload.size());
  if (header[0] != '!') return static_cast<char>(header[0]);
  const std::size_t hint = payload.rfind('\n');
  throw InputError((file_.empty() ? "" : file_ + ": ") + payload.substr(0, hint),
                   payload.substr(hint + 1));
}

void Converter::read_exactly(char* out, std::size_t count) {
  constexpr int kPatienceMs = 100;
  while (count > 0) {
    pollfd readable{.fd = socket_, .events = POLLIN};
    const bool ready = !cancelled_ || poll(&readable, 1, kPatienceMs) > 0;
    if (cancelled_ && cancelled_()) throw Cancelled();
    if (!ready) continue;
    const ssize_t got = recv(socket_, out, count, 0);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) fail();
    out += got;
    count -= got;
  }
}

void Converter::fail() const {
  throw EnvironmentError(file_ + ": its reader, a Python process, ended early",
                         "check that the file is whole, and that memory did not run out");
}

}  // namespace rowstow::internal
