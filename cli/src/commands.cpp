#include "command.hpp"

namespace rowstow::cli {

// Each is defined in its command's file.
std::unique_ptr<Command> plan_command();
std::unique_ptr<Command> check_command();
std::unique_ptr<Command> explain_command();
std::unique_ptr<Command> diff_command();
std::unique_ptr<Command> report_command();
std::unique_ptr<Command> whatif_command();
std::unique_ptr<Command> profile_command();
std::unique_ptr<Command> run_command();
std::unique_ptr<Command> export_command();
std::unique_ptr<Command> calibrate_command();

std::vector<std::unique_ptr<Command>> all_commands() {
  std::vector<std::unique_ptr<Command>> commands;
  commands.push_back(plan_command());
  commands.push_back(check_command());
  commands.push_back(explain_command());
  commands.push_back(diff_command());
  commands.push_back(report_command());
  commands.push_back(whatif_command());
  commands.push_back(profile_command());
  commands.push_back(run_command());
  commands.push_back(export_command());
  commands.push_back(calibrate_command());
  return commands;
}

}  // namespace rowstow::cli
