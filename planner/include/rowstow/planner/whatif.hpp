#pragma once

// A capacity planner's questions, answered by planning variants of one spec.

#include <cstddef>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rowstow/planner/planner.hpp"
#include "rowstow/spec/io.hpp"

namespace rowstow {

/// A spec as it was written. Variants start from the text, so that what it leaves to a preset or
/// a default, such as the devices per host, follows the variant.
struct SpecSource {
  std::string text;
  std::filesystem::path path = "spec";
  /// Applied before each variant's own.
  std::vector<std::string> settings;
  SpecFiles files;
};

SpecSource read_source(const std::filesystem::path& path, std::vector<std::string> settings = {});
/// A lone host that has fewer devices than its preset's may fill up before a second is added.
SpecSource source_of(const Spec& spec);

/// Changes to the spec, each `PATH=VALUE`.
struct Variant {
  std::string name;
  std::vector<std::string> settings;

  bool operator==(const Variant&) const = default;
};

/// Reads `[{"name": "...", "settings": {"PATH": VALUE}}]`, or that list under "scenarios".
std::vector<Variant> parse_variants(std::string_view text, const std::string& source = "scenarios");
std::vector<Variant> load_variants(const std::filesystem::path& path);

enum class Goal { kFewestDevices, kCheapest, kLeastHostMemory, kLargestBatch, kMaxGrowth };
constexpr auto names_of(Goal) {
  return name_list("fewest-devices", "cheapest", "least-host-memory", "largest-batch",
                   "max-growth");
}

struct Question {
  /// Each `PATH=V1,V2,...`. Every combination is tried with every variant.
  std::vector<std::string> vary;
  std::vector<Variant> variants;
  /// Answered once for each combination.
  std::optional<Goal> find;
  /// A scenario that costs more fails.
  std::optional<double> max_cost_ms;
  /// US dollars per device and hour, by preset.
  std::map<std::string, double> prices;
  /// What `kMaxGrowth` multiplies.
  std::string grow = "tables[*].num_embeddings";
  /// Where `kFewestDevices` and `kCheapest` stop looking.
  int max_devices = 1024;
  /// Replaces the search's own. If absent, 1 with `find` and `kSweepEffort` without.
  std::optional<double> effort;
};

inline constexpr double kSweepEffort = 0.1;

/// One variant, planned.
struct Scenario {
  std::string name;
  std::vector<std::string> settings;
  Spec spec;
  /// False if a search tried settings that no valid spec has; `spec` then means nothing.
  bool has_spec = true;
  PlanResult result;
  /// Why it has no plan or is over the limit on cost; empty if it passes.
  std::string failure;
  /// Whether no plan at all could pass, not just none that was found.
  bool failure_proved = false;
  /// Scenarios with the same rows, widths and pooling factors have the same number.
  int model = 0;
  /// It passes, and no other scenario of its model is as fast and cheaper, or faster and as cheap.
  bool pareto = false;

  bool feasible() const { return result.found(); }
  bool passes() const { return failure.empty(); }
  /// Of embedding and dense work together; 0 without a plan.
  double samples_per_s() const;
  std::optional<double> usd_per_hour() const;
  std::optional<double> usd_per_billion_samples() const;
};

/// The answer to `find` for one combination. The indices are into `Study::scenarios`.
struct Answer {
  Variant given;
  /// In words: "16 devices (2 hosts)", or that nothing passes.
  std::string summary;
  std::optional<std::size_t> best;
  /// The failing candidate next to the best one; without a best one, the closest to passing.
  std::optional<std::size_t> nearest_failure;
};

struct Study {
  Question question;
  /// With `find`, every candidate that was tried.
  std::vector<Scenario> scenarios;
  std::vector<Answer> answers;
  /// Whether every feasible scenario has a price. If not, the Pareto front counts devices.
  bool priced = false;
  /// Of the searches.
  double effort = 1;
  /// Variations that changed nothing, and the like.
  std::vector<std::string> warnings;
  std::vector<UsedDefault> defaults_used;

  bool any_passes() const;
  /// What the Pareto front sets against speed: dollars per hour, or devices.
  double expense(const Scenario& scenario) const;
};

/// Throws InputError for a bad path, value or price before anything is planned, and Cancelled.
/// `dense_ms` and the features' own batch sizes are scaled with the batch per rank.
Study whatif(const SpecSource& source, const Question& question, const PlanOptions& options = {});
Study whatif(const Spec& spec, const Question& question, const PlanOptions& options = {});

/// Writes scenario-N.spec.json for each scenario, counted from 1, and scenario-N.plan.json beside
/// it if there is a plan. Makes the folder.
void save_scenarios(const Study& study, const std::filesystem::path& folder);

}  // namespace rowstow
