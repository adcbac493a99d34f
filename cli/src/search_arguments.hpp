#pragma once

#include <string>
#include <vector>

#include "command.hpp"
#include "console.hpp"
#include "rowstow/planner/planner.hpp"

namespace rowstow::cli {

/// The options of every command that plans.
class SearchArguments {
 public:
  /// Appends them to `arguments`.
  std::vector<Argument> after(std::vector<Argument> arguments);
  /// Absent unless the user gave one.
  std::optional<double> effort() const { return effort_; }
  bool is_auto() const { return proposer_ == "auto"; }
  /// The search shows its progress on `bar`, which must outlive it.
  PlanOptions options(ProgressBar& bar) const;

 private:
  void refuse_idle_options() const;

  SearchOptions search_;
  std::optional<double> effort_;
  std::int64_t seed_ = 0;
  std::string proposer_ = "auto";
  std::string partitioner_{name_of(search_.partitioner)};
  std::string budget_search_{name_of(search_.budget_search)};
  std::vector<std::string> disabled_;
};

}  // namespace rowstow::cli
