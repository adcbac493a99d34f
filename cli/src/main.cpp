#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <clocale>
#include <csignal>

#include "command.hpp"
#include "console.hpp"
#include "failure.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/spec/error.hpp"
#include "rowstow/spec/internal/field_error.hpp"
#include "rowstow/spec/units.hpp"

namespace rowstow::cli {
namespace {

/// A count as a spec takes it. CLI11 would read "010" as octal, and refuse "1e3".
std::string as_decimal(const std::string& text) {
  if (text.empty() || text.find_first_not_of("0123456789") != std::string::npos) {
    return std::to_string(parse_count(text));
  }
  return text.substr(std::min(text.find_first_not_of('0'), text.size() - 1));
}

template <class Value>
CLI::Option* add_option(CLI::App& app, const Argument& argument, Value* target) {
  if constexpr (std::is_same_v<Value, bool>) {
    return app.add_flag(argument.names, *target, argument.help);
  } else {
    CLI::Option* option = app.add_option(argument.names, *target, argument.help);
    // One value for each use of an option, so that a repeated one cannot swallow a file name.
    if (!option->get_positional()) option->allow_extra_args(false);
    if constexpr (std::is_integral_v<Value> || std::is_same_v<Value, std::optional<std::int64_t>>) {
      option->transform([names = argument.names](const std::string& text) {
        return internal::naming_source(names + " " + text, [&] { return as_decimal(text); });
      });
    }
    return option->type_name(argument.value_name);
  }
}

CLI::App* add_command(CLI::App& app, const Usage& usage, bool& json) {
  CLI::App* parser = app.add_subcommand(usage.name, usage.summary);
  parser->footer("Example:\n  " + usage.example);
  for (const Argument& argument : usage.arguments) {
    CLI::Option* option = std::visit(
        [&](auto* target) { return add_option(*parser, argument, target); }, argument.target);
    if (argument.required) option->required();
    if (argument.choices.empty()) continue;
    const auto check = [names = argument.names,
                        choices = argument.choices](const std::string& value) {
      if (std::ranges::count(choices, value) > 0) return std::string();
      throw InputError(fmt::format("{} \"{}\": unknown name", names, value),
                       internal::suggestion(value, choices));
    };
    option->check(check, fmt::format("({})", fmt::join(argument.choices, ", ")));
  }
  parser->add_flag("--json", json, "Print one JSON document instead of text");
  return parser;
}

/// Refuses a misspelt command or flag with the nearest one, which CLI11 does not offer.
void refuse_extras(const CLI::App& parser) {
  const std::vector<std::string> extras = parser.remaining();
  if (extras.empty()) return;
  const std::string& word = extras.front();
  const bool is_flag = word.size() > 1 && word.starts_with('-');
  std::vector<std::string> known;
  if (is_flag) {
    for (const CLI::Option* option : parser.get_options()) {
      for (const std::string& name : option->get_lnames()) known.push_back("--" + name);
    }
  } else {
    for (const CLI::App* command : parser.get_subcommands({})) known.push_back(command->get_name());
  }
  if (known.empty()) {
    throw InputError(fmt::format("unexpected argument \"{}\"", word),
                     fmt::format("see `rowstow {} --help`", parser.get_name()));
  }
  throw InputError(fmt::format("unknown {} \"{}\"", is_flag ? "option" : "command", word),
                   internal::suggestion(word.substr(0, word.find('=')), known));
}

Exit dispatch(int argc, char** argv) {
  CLI::App app("Plans and runs the embedding tables of recommendation models.", "rowstow");
  app.set_version_flag("--version", "rowstow " ROWSTOW_VERSION);
  app.footer("Example:\n  rowstow plan spec.json -o plan.json");
  app.require_subcommand(0, 1)->allow_extras();

  bool json = false;
  const auto commands = all_commands();
  std::vector<CLI::App*> parsers;
  parsers.reserve(commands.size());
  for (const auto& command : commands) parsers.push_back(add_command(app, command->usage(), json));
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    std::ostringstream help;
    app.exit(request, help);
    print(help.str());
    return Exit::kSuccess;
  } catch (const CLI::ParseError& error) {
    const auto chosen = app.get_subcommands();
    throw InputError(error.what(), fmt::format("see `rowstow {}--help`",
                                               chosen.empty() ? "" : chosen[0]->get_name() + " "));
  }
  refuse_extras(app);
  for (std::size_t i = 0; i < commands.size(); ++i) {
    if (!parsers[i]->parsed()) continue;
    refuse_extras(*parsers[i]);
    commands[i]->words.assign(argv + 1, argv + argc);
    return commands[i]->run(json);
  }
  throw InputError("no command given", "`rowstow --help` lists them");
}

}  // namespace
}  // namespace rowstow::cli

int main(int argc, char** argv) {
  using namespace rowstow::cli;
  std::setlocale(LC_CTYPE, "C.UTF-8");  // names are UTF-8, whatever the user's locale
  std::signal(SIGXFSZ, SIG_IGN);        // a file-size limit is then an error like a full disk
  try {
    return static_cast<int>(dispatch(argc, argv));
  } catch (const std::exception& error) {
    // The parser may have failed before it reached the flag.
    const bool json = std::find(argv + 1, argv + argc, std::string_view("--json")) != argv + argc;
    return static_cast<int>(report_failure(error, json));
  }
}
