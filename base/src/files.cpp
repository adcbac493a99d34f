#include "rowstow/base/internal/files.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <memory>
#include <random>
#include <system_error>

#include "rowstow/spec/error.hpp"

namespace rowstow::internal {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kMaxPipedBytes = 128 << 20;

std::string last_error() { return std::generic_category().message(errno); }

bool write_all(int descriptor, std::string_view content) {
  while (!content.empty()) {
    const ssize_t written = ::write(descriptor, content.data(), content.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) content.remove_prefix(static_cast<std::size_t>(written));
  }
  return true;
}

/// Holds back Ctrl-C while a temporary file exists, so that none is left behind.
class DeferredSignals {
 public:
  DeferredSignals() {
    sigset_t held;
    sigemptyset(&held);
    for (int signal : {SIGINT, SIGTERM, SIGHUP, SIGXFSZ}) sigaddset(&held, signal);
    pthread_sigmask(SIG_BLOCK, &held, &before_);
  }
  DeferredSignals(const DeferredSignals&) = delete;
  DeferredSignals& operator=(const DeferredSignals&) = delete;
  ~DeferredSignals() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

[[noreturn]] void fail_write(const fs::path& path, const std::string& cause) {
  throw EnvironmentError(fmt::format("{}: cannot write: {}", path.string(), cause),
                         "check that the folder exists, is writable and has free space");
}

/// For pipes and devices, which cannot be replaced.
void write_in_place(const fs::path& path, std::string_view content) {
  const int descriptor = ::open(path.c_str(), O_WRONLY | O_CLOEXEC);
  if (descriptor < 0) fail_write(path, last_error());
  const std::string cause = write_all(descriptor, content) ? "" : last_error();
  ::close(descriptor);
  if (!cause.empty()) fail_write(path, cause);
}

}  // namespace

std::string source_name(const fs::path& path) { return path == "-" ? "stdin" : path.string(); }

std::string read_file(const fs::path& path, std::int64_t limit) {
  const auto unreadable = [&] {
    return InputError(fmt::format("{}: cannot read: {}", source_name(path), last_error()),
                      "check the file's name and permissions");
  };
  const auto too_large = [&] {
    const std::string size =
        limit >> 30 > 0 ? fmt::format("{} GiB", limit >> 30) : fmt::format("{} MiB", limit >> 20);
    return InputError(fmt::format("{}: larger than the limit of {}", source_name(path), size),
                      "check that this is the right file");
  };
  const auto close = [](std::FILE* file) { file == stdin ? 0 : std::fclose(file); };
  const std::unique_ptr<std::FILE, decltype(close)> file(
      path == "-" ? stdin : std::fopen(path.c_str(), "rb"), close);
  if (!file) throw unreadable();
  struct stat status {};
  const bool sized = ::fstat(fileno(file.get()), &status) == 0 && S_ISREG(status.st_mode);
  if (sized && status.st_size > limit) throw too_large();
  // A pipe shows its size only by being read, so it may not fill memory before it is refused.
  if (!sized) limit = std::min(limit, kMaxPipedBytes);

  std::string content;
  content.reserve(static_cast<std::size_t>(sized ? status.st_size : 0));
  std::array<char, 1 << 16> block{};
  while (const std::size_t count = std::fread(block.data(), 1, block.size(), file.get())) {
    if (static_cast<std::int64_t>(content.size() + count) > limit) throw too_large();
    content.append(block.data(), count);
  }
  if (std::ferror(file.get()) != 0) throw unreadable();
  return content;
}

void write_file(const fs::path& path, std::string_view content) {
  if (path == "-") {
    if (std::fflush(stdout) != 0 || !write_all(STDOUT_FILENO, content)) {
      throw EnvironmentError("stdout: cannot write: " + last_error());
    }
    return;
  }
  struct stat existing {};
  const bool exists = ::stat(path.c_str(), &existing) == 0;
  if (exists && !S_ISREG(existing.st_mode)) return write_in_place(path, content);
  if (exists && ::access(path.c_str(), W_OK) != 0) fail_write(path, last_error());

  std::error_code error;
  const fs::path target = exists ? fs::canonical(path, error) : path;  // keeps a symbolic link
  if (error) fail_write(path, error.message());
  const fs::path temporary =
      target.parent_path() / fmt::format(".rowstow-{:08x}.tmp", std::random_device{}());

  const DeferredSignals deferred;
  const int descriptor = ::open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor < 0) fail_write(path, last_error());
  if (exists) ::fchmod(descriptor, existing.st_mode & 0777);
  std::string cause;
  if (!write_all(descriptor, content) || ::fsync(descriptor) != 0) cause = last_error();
  if (::close(descriptor) != 0 && cause.empty()) cause = last_error();
  if (cause.empty() && ::rename(temporary.c_str(), target.c_str()) != 0) cause = last_error();
  if (!cause.empty()) {
    ::unlink(temporary.c_str());
    fail_write(path, cause);
  }
}

}  // namespace rowstow::internal
