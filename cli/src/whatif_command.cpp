#include <fmt/format.h>

#include <cstdlib>

#include "outputs.hpp"
#include "rendering.hpp"
#include "rowstow/base/internal/files.hpp"
#include "rowstow/report/data.hpp"
#include "rowstow/spec/internal/field_error.hpp"
#include "search_arguments.hpp"

namespace rowstow::cli {
namespace {

std::map<std::string, double> read_prices(const std::vector<std::string>& words) {
  std::map<std::string, double> prices;
  for (const std::string& word : words) {
    const std::size_t equals = word.rfind('=');
    const bool split = equals != std::string::npos && equals > 0 && equals + 1 < word.size();
    char* end = nullptr;
    const double usd = split ? std::strtod(word.c_str() + equals + 1, &end) : 0;
    if (!split || *end != '\0') {
      throw InputError(fmt::format("--price \"{}\": not PRESET=USD", word),
                       "give dollars per device and hour, as in --price h100-80gb=3.50");
    }
    if (!prices.emplace(word.substr(0, equals), usd).second) {
      throw InputError(fmt::format("--price \"{}\": that preset has a price already", word));
    }
  }
  return prices;
}

/// Any number, or a count as a spec spells it.
double read_rate(const std::string& text) {
  char* end = nullptr;
  const double rate = std::strtod(text.c_str(), &end);
  if (*end == '\0') return rate;
  return static_cast<double>(
      internal::naming_source("--min-samples-per-s", [&] { return parse_count(text); }));
}

class WhatIfCommand final : public Command {
 public:
  Usage usage() override {
    const auto goals = names_of(Goal{});
    return {
        "whatif",
        "Plan variants of a spec: sweep its fields, or search for the smallest cluster or the "
        "largest load",
        "rowstow whatif spec.json --find fewest-devices --vary 'tables[*].num_embeddings=x1,x4'",
        search_.after(
            {spec_.file(),
             {"--vary", "Try these values of a field; several give every combination",
              &question_.vary, "PATH=V1,V2"},
             {"--scenarios", R"(Try each of a JSON list of {"name", "settings"})", &variants_,
              "FILE"},
             {"--find",
              "Search for this, once for each combination",
              &goal_,
              "GOAL",
              false,
              {goals.begin(), goals.end()}},
             {"--max-cost-ms", "Fail a scenario whose embedding work per step takes longer",
              &question_.max_cost_ms, "MS"},
             {"--min-samples-per-s", "Fail a scenario that trains more slowly, such as 3M",
              &min_rate_, "N"},
             {"--max-lost-keys",
              "Fail a scenario in which more of a hashed table's keys have no row",
              &question_.max_lost_keys, "PERCENT"},
             {"--yearly-growth", "Ask for today and for each year, as the tables grow by this much",
              &question_.yearly_growth, "PERCENT"},
             {"--years", "With --yearly-growth: how many years; 3 by default", &years_, "N"},
             {"--no-confidence", "With --find: save time by leaving out how sure each answer is",
              &no_confidence_},
             {"--price", "US dollars per device and hour; may be repeated", &prices_, "PRESET=USD"},
             {"--grow",
              "What max-growth and --yearly-growth multiply; 'tables[*].num_embeddings' by default",
              &grow_, "PATH"},
             {"--max-devices",
              "The most devices that fewest-devices and cheapest try; 1024 by default",
              &max_devices_, "N"},
             {"--html", "Write an HTML page; - for stdout", &html_, "FILE"},
             {"--csv", "Write one row for each scenario; - for stdout", &csv_, "FILE"},
             {"--save", "Write each scenario's spec and plan into this folder", &folder_, "DIR"},
             spec_.set()})};
  }

  Exit run(bool json) override {
    const bool to_stdout = check_outputs({html_, csv_}, {spec_.path, variants_}, json);
    complete_question();
    ProgressBar bar;
    const PlanOptions options = search_.options(bar);
    SpecSource source = read_source(spec_.path, spec_.settings);
    source.files.outputs = {html_, csv_};
    const Study study = whatif(source, question_, options);
    const std::string page =
        html_.empty() ? "" : to_html(study, page_options(*this, spec_, options));
    bar.clear();

    if (!folder_.empty()) save_scenarios(study, folder_);
    if (!html_.empty()) internal::write_file(html_, page);
    if (!csv_.empty()) internal::write_file(csv_, to_csv(study));
    if (!to_stdout) print(json ? to_json(study) : to_text(study, text_options(spec_)));
    for (const std::string& warning : study.warnings) warn(warning);
    return study.any_passes() ? Exit::kSuccess : Exit::kNegative;
  }

 private:
  void complete_question() {
    question_.find = from_name<Goal>(goal_);
    question_.prices = read_prices(prices_);
    question_.effort = search_.effort();
    if (!variants_.empty()) question_.variants = load_variants(variants_);
    if (!min_rate_.empty()) question_.min_samples_per_s = read_rate(min_rate_);
    if (no_confidence_ && !question_.find) throw InputError("--no-confidence is for --find");
    question_.confidence = !no_confidence_;
    if (years_) {
      if (!question_.yearly_growth) throw InputError("--years is for --yearly-growth");
      question_.years = static_cast<int>(std::clamp<std::int64_t>(*years_, -1e9, 1e9));
    }
    if (!grow_.empty()) {
      if (question_.find != Goal::kMaxGrowth && !question_.yearly_growth) {
        throw InputError("--grow is for --find max-growth and --yearly-growth",
                         "to sweep growth, use --vary PATH=x1,x2");
      }
      question_.grow = grow_;
    }
    if (max_devices_) {
      if (question_.find != Goal::kFewestDevices && question_.find != Goal::kCheapest) {
        throw InputError("--max-devices is for --find fewest-devices and --find cheapest");
      }
      question_.max_devices = static_cast<int>(std::clamp<std::int64_t>(*max_devices_, -1e9, 1e9));
    }
    // Scenario files are numbered afresh, so one that is read would be overwritten.
    const std::filesystem::path spec(spec_.path);
    if (std::error_code ignored; spec.filename().string().starts_with("scenario-") &&
                                 equivalent(absolute(spec).parent_path(), folder_, ignored)) {
      throw InputError(spec_.path + ": --save could replace this spec", "save to another folder");
    }
  }

  SpecArguments spec_;
  SearchArguments search_;
  Question question_;
  std::string variants_;
  std::string goal_;
  std::vector<std::string> prices_;
  std::string grow_;
  std::optional<std::int64_t> max_devices_;
  std::string min_rate_;
  std::optional<std::int64_t> years_;
  bool no_confidence_ = false;
  std::string html_;
  std::string csv_;
  std::string folder_;
};

}  // namespace

std::unique_ptr<Command> whatif_command() { return std::make_unique<WhatIfCommand>(); }

}  // namespace rowstow::cli
