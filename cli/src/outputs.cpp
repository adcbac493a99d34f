#include "outputs.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "rowstow/spec/error.hpp"

namespace rowstow::cli {
namespace {

bool same_file(const std::string& one, const std::string& other) {
  namespace fs = std::filesystem;
  if (one == "-" || other == "-" || other.empty()) return false;
  std::error_code ignored;
  return fs::equivalent(one, other, ignored) || fs::absolute(one, ignored).lexically_normal() ==
                                                    fs::absolute(other, ignored).lexically_normal();
}

}  // namespace

bool check_outputs(const std::vector<std::string>& outputs, const std::vector<std::string>& inputs,
                   bool json) {
  const auto on_stdout = std::ranges::count(outputs, "-");
  if (on_stdout + (json ? 1 : 0) > 1) {
    throw InputError("two results would share stdout", "write one of them to a file");
  }
  for (auto output = outputs.begin(); output != outputs.end(); ++output) {
    if (output->empty() || *output == "-") continue;
    const auto is_output = [&](const std::string& path) { return same_file(*output, path); };
    if (std::ranges::any_of(inputs, is_output)) {
      throw InputError(*output + ": the result would replace an input", "write to another file");
    }
    if (std::any_of(outputs.begin(), output, is_output)) {
      throw InputError(*output + ": two results would go to this file", "give each its own");
    }
    const std::filesystem::path folder = std::filesystem::path(*output).parent_path();
    if (std::error_code ignored; !folder.empty() && !is_directory(folder, ignored)) {
      throw EnvironmentError(
          fmt::format("cannot write {}: there is no folder {}", *output, folder.string()),
          "make the folder first");
    }
  }
  return on_stdout > 0;
}

}  // namespace rowstow::cli
