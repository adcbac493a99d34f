#include "answer_text.hpp"

#include <fmt/format.h>

#include <cctype>
#include <cmath>
#include <set>

#include "summary_text.hpp"

namespace rowstow::internal {
namespace {

/// The scenarios that the verdict speaks of.
std::vector<const Scenario*> quoted_scenarios(const Study& study) {
  std::vector<const Scenario*> quoted;
  for (const Answer& answer : study.answers) {
    const auto index = answer.best ? answer.best : answer.nearest_failure;
    if (index) quoted.push_back(&study.scenarios[*index]);
  }
  for (const Scenario& scenario : study.scenarios) {
    if (study.answers.empty()) quoted.push_back(&scenario);
  }
  std::erase_if(quoted, [](const Scenario* scenario) { return !scenario->has_spec; });
  return quoted;
}

/// The settings that the search chose for a candidate.
std::string searched_in_words(const Answer& answer, const Scenario& candidate) {
  std::vector<std::string> words;
  for (std::size_t i = answer.given.settings.size(); i < candidate.settings.size(); ++i) {
    words.push_back(setting_in_words(candidate.settings[i]));
  }
  return fmt::format("{}", fmt::join(words, ", "));
}

}  // namespace

std::string capitalized(std::string text) {
  if (!text.empty()) text[0] = static_cast<char>(std::toupper(static_cast<unsigned char>(text[0])));
  return text;
}

std::string given_in_words(const Variant& given) {
  std::vector<std::string> words;
  for (const std::string& setting : given.settings) {
    if (given.name.empty() || !setting.ends_with("=x1")) words.push_back(setting_in_words(setting));
  }
  if (words.empty()) return given.name;
  return fmt::format("{}{}with {}", given.name, given.name.empty() ? "" : ", ",
                     fmt::join(words, " and "));
}

std::string change_in_words(Assumption assumption, double change) {
  const bool more = change > 0;
  const std::string share = percent(std::abs(change), 1);
  switch (assumption) {
    case Assumption::kIdSkew:
      return fmt::format("{} skewed ids (Zipf {:+g})", more ? "more" : "less", change);
    case Assumption::kPooling: return share + (more ? " more" : " fewer") + " ids a sample";
    case Assumption::kHostMemory: return share + (more ? " more" : " less") + " host memory";
    case Assumption::kLinkRates: return share + (more ? " faster" : " slower") + " links";
    case Assumption::kKernelSpeed: break;
  }
  return share + (more ? " faster" : " slower") + " kernels";
}

std::string changes_in_words(const Confidence& confidence,
                             std::optional<double> Sensitivity::*side) {
  std::vector<std::string> words;
  for (const Sensitivity& each : confidence.sensitivities) {
    if (const auto change = each.*side) words.push_back(change_in_words(each.assumption, *change));
  }
  return fmt::format("{}", fmt::join(words, ", or "));
}

std::string failure_in_words(const Study& study, const Answer& answer, std::size_t index) {
  const Scenario& failed = study.scenarios[index];
  return fmt::format("{}: {}{}.", searched_in_words(answer, failed), failed.failure,
                     failed.failure_proved ? "" : " (not proved impossible)");
}

std::string proof_sentence(const Study& study, const Answer& answer) {
  const auto impossible = answer.nearest_impossible;
  if (!impossible || impossible == answer.nearest_failure) return {};
  return fmt::format("This is the best that was found. No plan can pass with {}.",
                     searched_in_words(answer, study.scenarios[*impossible]));
}

std::string range_in_words(const Confidence& confidence) {
  const std::string& best = confidence.optimistic.summary;
  const std::string& worst = confidence.pessimistic.summary;
  return best == worst ? "the same at best and at worst"
                       : fmt::format("at best {}; at worst {}", best, worst);
}

std::string effect_in_words(const Confidence& confidence, bool worse) {
  if (confidence.least_move == 0) return worse ? "it fails with" : "a better answer passes with";
  return fmt::format("it gets {} {} with", percent(confidence.least_move, 1),
                     worse ? "worse" : "better");
}

std::string weakest_sentence(const Confidence& confidence) {
  const Sensitivity& weakest = confidence.sensitivities.front();
  if (!weakest.worse) return "No change that was tried makes it fail.";
  return fmt::format("{} {}.", capitalized(effect_in_words(confidence, true)),
                     change_in_words(weakest.assumption, *weakest.worse));
}

std::vector<std::string> premise_sentences(const Study& study) {
  std::set<std::string_view> runtimes;
  std::set<std::string> calibrations;
  std::set<std::string> guesses;
  for (const Scenario* scenario : quoted_scenarios(study)) {
    const Topology& topology = scenario->spec.topology;
    const bool native = scenario->spec.cost_model == CostModelKind::kNative;
    runtimes.insert(native ? "rowstow's runtime" : "TorchRec");
    const std::string& device = topology.timing.calibrated_on;
    calibrations.insert(native && !device.empty() ? "calibrated on " + device : "not calibrated");
    if (!scenario->host_memory_guessed || study.question.find == Goal::kLeastHostMemory) continue;
    guesses.insert(
        fmt::format("{} a {} for {}",
                    format_bytes(topology.ddr_per_host.value_or(topology.ddr_per_rank.value_or(0))),
                    topology.ddr_per_host ? "host" : "device", topology.hardware));
  }
  if (runtimes.empty()) return {};
  std::vector<std::string> sentences{
      fmt::format("This assumes {}. The times are predicted, and {}.", fmt::join(runtimes, " or "),
                  fmt::join(calibrations, " or "))};
  if (!guesses.empty()) {
    sentences.push_back(
        fmt::format("Host memory is a preset's guess: {}.", fmt::join(guesses, ", ")));
  }
  return sentences;
}

}  // namespace rowstow::internal
