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
  /// What `kMaxGrowth` and `yearly_growth` multiply. With this default, the keys of hashed tables
  /// grow too.
  std::string grow = "tables[*].num_embeddings";
  /// Where `kFewestDevices` and `kCheapest` stop looking.
  int max_devices = 1024;
  /// Replaces the search's own; 1 if absent.
  std::optional<double> effort;
  /// A scenario that trains more slowly fails.
  std::optional<double> min_samples_per_s;
  /// If given, everything is asked for today and for each of `years` more, with `grow` this many
  /// percent larger each year.
  std::optional<double> yearly_growth;
  int years = 3;
  /// Whether each answer gets its `Confidence`, which takes most of the time.
  bool confidence = true;
  /// A scenario fails if a hashed table loses more than this many percent of its keys.
  std::optional<double> max_lost_keys;
};

/// One variant, planned.
struct Scenario {
  std::string name;
  std::vector<std::string> settings;
  Spec spec;
  /// False if a search tried settings that no valid spec has; `spec` then means nothing.
  bool has_spec = true;
  PlanResult result;
  /// Why it has no plan or misses a limit; empty if it passes.
  std::string failure;
  /// Whether no plan at all could pass, not just none that was found.
  bool failure_proved = false;
  /// Scenarios with the same rows, widths and pooling factors have the same number.
  int model = 0;
  /// It passes, and no other scenario of its model is as fast and cheaper, or faster and as cheap.
  bool pareto = false;
  /// A search's candidate, far from the answer, that only had a short search. Reports leave out its
  /// times, which are not the cluster's best.
  bool rough = false;
  /// The scenario with less memory or slower links whose plan it took, as its own was slower.
  std::optional<std::size_t> plan_from;
  /// Whether its host memory is a preset's figure, and not the user's.
  bool host_memory_guessed = false;
  /// Whether `max_lost_keys` is the only limit that it misses.
  bool fails_by_keys = false;

  bool feasible() const { return result.found(); }
  bool passes() const { return failure.empty(); }
  /// Of embedding and dense work together; 0 without a plan.
  double samples_per_s() const;
  /// The largest share of its keys that a table loses; absent if none is hashed.
  std::optional<double> lost_key_share() const;
  /// On part of a host, the devices that go with its share of the host's memory, if those are more.
  double devices_paid_for() const;
  std::optional<double> usd_per_hour() const;
  std::optional<double> usd_per_billion_samples() const;
};

enum class Assumption { kIdSkew, kPooling, kHostMemory, kLinkRates, kKernelSpeed };
constexpr auto names_of(Assumption) {
  return name_list("id_skew", "pooling", "host_memory", "link_rates", "kernel_speed");
}

/// Changes are signed shares of the figure. Those of the skew are added to the Zipf exponent.
struct Sensitivity {
  Assumption assumption = Assumption::kIdSkew;
  /// How far off the figure is taken to be, either way, for the answer's range.
  double doubt = 0;
  /// The smallest change, of those tried, under which the answer fails, and under which a better
  /// one passes.
  std::optional<double> worse;
  std::optional<double> better;
};

/// An answer under other assumptions.
struct Outcome {
  /// As `Answer::value`.
  std::optional<double> value;
  std::string summary;
};

/// Low if one figure, within its doubt, can make the answer fail; medium if only several together.
enum class Level { kLow, kMedium, kHigh };
constexpr auto names_of(Level) { return name_list("low", "medium", "high"); }

struct Confidence {
  Level level = Level::kLow;
  /// With every figure off by its doubt, for the better and for the worse.
  Outcome optimistic;
  Outcome pessimistic;
  /// First the one that comes nearest to making the answer fail, as measured by its doubt.
  std::vector<Sensitivity> sensitivities;
  /// The share by which the answer must move to count as changed. A bisected one moves with any
  /// change at all.
  double least_move = 0;
};

/// The answer to `find` for one combination. The indices are into `Study::scenarios`.
struct Answer {
  Variant given;
  /// In words: "16 devices (2 hosts)", or that nothing passes.
  std::string summary;
  std::optional<std::size_t> best;
  /// The failing candidate next to the best one; without a best one, the closest to passing.
  std::optional<std::size_t> nearest_failure;
  /// What the goal asks for: devices, dollars an hour, GiB, samples per rank or a factor.
  std::optional<double> value;
  /// The summary for a reader who does not know the spec's keys, and without the price.
  std::string headline;
  /// The next larger cluster if it is faster, and each other preset's best; the cheapest first.
  std::vector<std::size_t> runners_up;
  std::optional<Confidence> confidence;
  /// Of the tables' weights, before the search changes anything.
  double model_bytes = 0;
  /// For a bisected answer, the nearest candidate that is proved to fail. A better answer may
  /// lie between the two, but not beyond.
  std::optional<std::size_t> nearest_impossible;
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
Study whatif(const SpecSource& source, const Question& question, const PlanOptions& options = {});
Study whatif(const Spec& spec, const Question& question, const PlanOptions& options = {});

/// For readers who do not know the spec's keys: "tables 1.6 times as large".
std::string setting_in_words(const std::string& setting);

/// Writes scenario-N.spec.json for each scenario, counted from 1, and scenario-N.plan.json beside
/// it if there is a plan. Makes the folder.
void save_scenarios(const Study& study, const std::filesystem::path& folder);

}  // namespace rowstow
