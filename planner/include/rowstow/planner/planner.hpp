#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "rowstow/planner/check.hpp"
#include "rowstow/proposers/proposer.hpp"
#include "rowstow/spec/error.hpp"
#include "rowstow/spec/io.hpp"

namespace rowstow {

struct PlanOptions {
  /// `auto` if null: see `make_proposer`.
  std::shared_ptr<const Proposer> proposer;
  SearchOptions search;
  /// Makes the cost model for a spec, in place of the one that the spec names.
  std::function<std::unique_ptr<CostModel>(const Spec&)> cost_model;
  /// Whether to look for changes that would help when there is no plan.
  bool suggest_fixes = true;
};

/// Why the search ended. `kInfeasible` is proved; `kNotFound` is not.
enum class Status { kOptimal, kFeasible, kInfeasible, kNotFound };
constexpr auto names_of(Status) {
  return name_list("optimal", "feasible", "infeasible", "not_found");
}

enum class Resource { kHbm, kHostMemory };
constexpr auto names_of(Resource) { return name_list("hbm", "host_memory"); }

/// A change under which a plan was found.
struct Fix {
  std::string description;
  /// For `with_settings` or `--set`. Empty if the change is to use the default search.
  std::vector<std::string> settings;
  /// Of that plan, from a short search.
  double cost_ms = 0;
};

struct Diagnosis {
  std::string reason;
  Resource resource = Resource::kHbm;
  /// Of whatever `reason` speaks of: one rank, some ranks or the whole cluster.
  Bytes needed = 0;
  Bytes available = 0;
  /// The tables in conflict, largest first, and the keys of the constraints that they have.
  std::vector<std::string> tables;
  std::vector<std::string> constraints;
  std::vector<Fix> fixes;

  /// The least that must be added, if the totals prove it; else what the nearest packing lacks.
  Bytes shortfall() const { return needed - available; }
};

struct PlanResult {
  Status status = Status::kNotFound;
  /// These two are filled if a plan was found. It has passed the checker.
  Plan plan;
  Evaluation evaluation;
  /// Filled if none was.
  Diagnosis diagnosis;

  bool found() const { return status == Status::kOptimal || status == Status::kFeasible; }
};

/// A pure function: the same problem gives the same plan, whatever the order of its tables and
/// the number of threads. Throws InputError for an invalid spec or options, and Cancelled.
PlanResult plan(const Spec& spec, const PlanOptions& options = {});

}  // namespace rowstow
