#include "support/files.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <sstream>

namespace rowstow::testing {

namespace fs = std::filesystem;

fs::path source_path(const std::string& relative) {
  // CTest sets the variable; by hand, run the tests from the checkout's root.
  const char* root = std::getenv("ROWSTOW_SOURCE_DIR");
  return fs::path(root != nullptr ? root : ".") / relative;
}

std::string read_text(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot read " + path.string());
  std::ostringstream text;
  text << file.rdbuf();
  return text.str();
}

ScratchFolder::ScratchFolder() {
  std::string pattern = fs::temp_directory_path() / "rowstow-test-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot make " + pattern);
  root_ = pattern;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  fs::remove_all(root_, ignored);
}

std::string ScratchFolder::write(const std::string& name, const std::string& content) const {
  std::ofstream(path(name), std::ios::binary) << content;
  return path(name);
}

CommandResult run_program(std::string command, const std::vector<std::string>& arguments,
                          const std::string& input) {
  const ScratchFolder streams;
  const std::string in = streams.write("in", input);
  const std::string out = streams.write("out", "");
  const std::string err = streams.write("err", "");
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, in.c_str(), O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, out.c_str(), O_WRONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, err.c_str(), O_WRONLY, 0);

  std::vector<char*> argv{command.data()};
  for (const std::string& word : arguments) argv.push_back(const_cast<char*>(word.c_str()));
  argv.push_back(nullptr);
  pid_t child = 0;
  const int error = posix_spawn(&child, command.c_str(), &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  int status = 0;
  if (error != 0 || waitpid(child, &status, 0) < 0)
    throw std::runtime_error("cannot run " + command);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), read_text(out),
          read_text(err)};
}

CommandResult run_rowstow(const std::vector<std::string>& arguments, const std::string& input) {
  const char* built = std::getenv("ROWSTOW_COMMAND");
  return run_program(built != nullptr ? built : "build/dev/bin/rowstow", arguments, input);
}

}  // namespace rowstow::testing
