#include "rendering.hpp"

#include <filesystem>

#include "console.hpp"
#include "rowstow/base/internal/files.hpp"
#include "rowstow/report/internal/format.hpp"

namespace rowstow::cli {

TextOptions text_options(const SpecArguments& spec) { return {uses_color(), spec.defaults_used}; }

PageOptions page_options(const Command& command, const SpecArguments& spec, PlanOptions planning) {
  std::string line = "rowstow";
  for (const std::string& word : command.words) line += " " + internal::shell_quoted(word);
  return {internal::source_name(std::filesystem::path(spec.path).filename()), line,
          spec.defaults_used, std::move(planning)};
}

}  // namespace rowstow::cli
