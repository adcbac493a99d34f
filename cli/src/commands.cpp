#include "command.hpp"

namespace rowstow::cli {

// Each is defined in its command's file.

std::vector<std::unique_ptr<Command>> all_commands() {
  std::vector<std::unique_ptr<Command>> commands;
  return commands;
}

}  // namespace rowstow::cli
