#pragma once

#include <optional>
#include <string>
#include <vector>

#include "rowstow/cost_model/cost_model.hpp"
#include "rowstow/spec/plan.hpp"
#include "rowstow/spec/spec.hpp"

namespace rowstow {

struct RankEstimate {
  Cost cost;
  /// The step's cost if every rank were like this one.
  double ms = 0;
  Bytes usable_hbm = 0;
  int shards = 0;
};

/// Host memory that ranks share: a host's, or one rank's own.
struct PoolEstimate {
  int first_rank = 0;
  int ranks = 1;
  TierBytes used;
  /// After the reserve.
  Bytes capacity = 0;
  /// The sum of its ranks' `Cost::host_margin`.
  Bytes margin = 0;
};

/// How a hashed table's capacity suits its keys, under any plan.
struct KeyEstimate {
  std::int64_t capacity = 0;
  std::int64_t expected_keys = 0;
  /// The share of those that have no row at any one time.
  double lost_share = 0;
  /// The share of a batch's distinct keys that are among them, and so start from fresh weights.
  double lost_share_of_batch = 0;
  std::int64_t suggested_capacity = 0;
};

struct TableEstimate {
  std::string name;
  std::string module;
  /// Summed over all ranks.
  Cost cost;
  double ms_on_slowest_rank = 0;
  /// For a cached table, per step: distinct rows, and how many of them miss.
  std::optional<double> unique_lookups;
  std::optional<double> misses;
  std::optional<KeyEstimate> keys;
};

/// Whether a plan is valid, and what it is predicted to cost.
struct Evaluation {
  /// One line each. If the rectangles are at fault, nothing is rated and `ranks` is empty.
  std::vector<std::string> faults;
  double cost_ms = 0;
  /// For the spec `under_stress`, if the model rates that.
  std::optional<double> stressed_cost_ms;
  int slowest_rank = 0;
  /// The part of `cost_ms` that filling caches adds.
  double prefetch_delay_ms = 0;
  std::vector<RankEstimate> ranks;
  std::vector<PoolEstimate> pools;
  /// By module and name.
  std::vector<TableEstimate> tables;
  /// Where the figures behind the times come from: a calibration, a preset or the spec.
  std::string basis;
  /// Assumptions that the reader should know of.
  std::vector<std::string> notes;
  /// The whole step, with the dense model.
  double step_ms = 0;

  bool valid() const { return faults.empty(); }
};

/// Checks and rates any plan under the spec's cost model. Throws InputError for an invalid spec.
Evaluation check(const Spec& spec, const Plan& plan);
/// Under a model of the caller's, made for this valid spec.
Evaluation check(const Spec& spec, const Plan& plan, const CostModel& model);

}  // namespace rowstow
