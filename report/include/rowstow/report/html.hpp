#pragma once

// Whole HTML documents that load nothing and read without JavaScript.

#include <string>
#include <vector>

#include "rowstow/planner/explain.hpp"
#include "rowstow/planner/whatif.hpp"

namespace rowstow {

struct PageOptions {
  /// What the page is about, such as the spec's file name.
  std::string subject;
  /// Reproduces the page; left out if empty.
  std::string command;
  /// From `SpecOptions::defaults_used`.
  std::vector<UsedDefault> defaults_used;
  /// For the cache trade-off, which searches.
  PlanOptions planning;
};

/// Any plan, valid or not, with what `explain` said of it.
std::string to_html(const Spec& spec, const Plan& plan, const Explanation& explanation,
                    const PageOptions& options = {});
/// The same, calling `explain`.
std::string to_html(const Spec& spec, const Plan& plan, const PageOptions& options = {});
/// The plan; or why there is none, and what would help.
std::string to_html(const Spec& spec, const PlanResult& result, const PageOptions& options = {});
/// The scenarios, and the plan of the first answer or else of the fastest scenario.
std::string to_html(const Study& study, const PageOptions& options = {});

}  // namespace rowstow
