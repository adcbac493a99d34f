#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace rowstow::testing {

/// A path in the checkout.
std::filesystem::path source_path(const std::string& relative);

std::string read_text(const std::filesystem::path& path);

/// A fresh folder, removed with its contents at the end of the test.
class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  std::string path(const std::string& name = {}) const { return (root_ / name).string(); }
  /// Returns the file's path.
  std::string write(const std::string& name, const std::string& content) const;

 private:
  std::filesystem::path root_;
};

struct CommandResult {
  int status = 0;
  std::string out;
  std::string err;
};

/// Runs a program with these arguments and this standard input.
CommandResult run_program(std::string command, const std::vector<std::string>& arguments,
                          const std::string& input = {});
/// Runs the built `rowstow`.
CommandResult run_rowstow(const std::vector<std::string>& arguments, const std::string& input = {});

}  // namespace rowstow::testing
