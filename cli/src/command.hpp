#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace rowstow::cli {

enum class Exit { kSuccess = 0, kNegative = 1, kBadInput = 2, kEnvironment = 3 };

/// One flag, option or positional argument, and the variable that receives it. Commands declare
/// these so that only the parser includes CLI11, which is slow to compile.
struct Argument {
  /// "SPEC" for a positional argument, else "-o,--output".
  std::string names;
  std::string help;
  /// A bool is a flag; a vector is an option that may be repeated.
  std::variant<bool*, int*, std::int64_t*, double*, std::string*, std::vector<std::string>*,
               std::optional<std::int64_t>*, std::optional<double>*>
      target;
  /// Shown in the help in place of the value's type.
  std::string value_name;
  bool required = false;
  /// If not empty, the only values allowed.
  std::vector<std::string> choices;
};

struct Usage {
  std::string name;
  std::string summary;
  /// A whole command line; the help ends with it.
  std::string example;
  /// `--json` is added to every command.
  std::vector<Argument> arguments;
};

class Command {
 public:
  virtual ~Command() = default;
  virtual Usage usage() = 0;
  /// With `json`, prints exactly one document. A thrown rowstow::Error is reported by the caller.
  virtual Exit run(bool json) = 0;

  /// The command line after the program's name, for outputs that say how to reproduce them.
  std::vector<std::string> words;
};

/// Every command, in the order of the help.
std::vector<std::unique_ptr<Command>> all_commands();

}  // namespace rowstow::cli
