#include "failure.hpp"

#include "console.hpp"
#include "rowstow/spec/error.hpp"
#include "rowstow/spec/internal/json.hpp"

namespace rowstow::cli {

Exit report_failure(const std::exception& error, bool json) {
  const bool bad_input = dynamic_cast<const InputError*>(&error) != nullptr;
  const auto* known = dynamic_cast<const Error*>(&error);
  const std::string message =
      dynamic_cast<const std::bad_alloc*>(&error) != nullptr ? "out of memory" : error.what();
  std::string hint = known != nullptr ? known->hint() : "";
  if (hint.empty() && bad_input) hint = "correct that and run the command again";

  print_note("error", message);
  if (!hint.empty()) print_note("hint", hint);
  try {
    if (json) {
      print_json(
          {{"status", bad_input ? "bad_input" : "failed"}, {"error", message}, {"hint", hint}});
    }
  } catch (const EnvironmentError&) {
    return Exit::kEnvironment;
  }
  return bad_input ? Exit::kBadInput : Exit::kEnvironment;
}

}  // namespace rowstow::cli
