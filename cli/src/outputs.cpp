#include "outputs.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "console.hpp"
#include "rowstow/spec/internal/files.hpp"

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

Argument plan_file(std::string& path, const char* name, const char* what) {
  return {.names = name,
          .help = fmt::format("{}, a JSON file; - for stdin", what),
          .target = &path,
          .required = true};
}

TextOptions text_options(const SpecArguments& spec) { return {uses_color(), spec.defaults_used}; }

PageOptions page_options(const Command& command, const SpecArguments& spec, PlanOptions planning) {
  std::string line = "rowstow";
  for (const std::string& word : command.words) line += " " + internal::shell_quoted(word);
  return {internal::source_name(std::filesystem::path(spec.path).filename()), line,
          spec.defaults_used, std::move(planning)};
}

}  // namespace rowstow::cli
