#include "checkpoint/together.hpp"

#include <filesystem>

namespace rowstow::runtime {
namespace {

// A status is one of these letters. A failure's message follows, then a zero and its hint.
constexpr char kWorking = 'w', kDone = 'd', kBadInput = 'i', kFailed = 'e';

}  // namespace

bool Together::report(const std::string& status) {
  all_know_ = true;  // of anything that is thrown from here
  bool done = true;
  for (const std::string& each : context_.exchanger.all_gather(status)) {
    done = done && each[0] == kDone;
    if (each[0] == kDone || each[0] == kWorking) continue;
    const std::size_t end = each.rfind('\0');
    if (each[0] == kBadInput) throw InputError(each.substr(1, end - 1), each.substr(end + 1));
    throw EnvironmentError(each.substr(1, end - 1), each.substr(end + 1));
  }
  all_know_ = false;
  last_report_ = std::chrono::steady_clock::now();
  return done;
}

void Together::beat() {
  if (context_.model.world_size == 1) return;
  const Timeout quiet = std::chrono::steady_clock::now() - last_report_;
  if (quiet > context_.options.collectives->timeout() / 8) report({kWorking});
}

std::vector<std::string> Together::run(const std::function<std::string()>& work) {
  last_report_ = std::chrono::steady_clock::now();
  std::string result;
  std::string status{kDone};
  try {
    result = work();
  } catch (const Error& error) {
    if (all_know_) throw;
    const char kind = dynamic_cast<const InputError*>(&error) != nullptr ? kBadInput : kFailed;
    status = kind + std::string(error.what()) + '\0' + error.hint();
  } catch (const std::filesystem::filesystem_error& error) {
    status = kFailed + error.path1().string() + ": " + error.code().message() + '\0';
  }
  while (!report(status)) {
  }
  return context_.exchanger.all_gather(result);
}

}  // namespace rowstow::runtime
