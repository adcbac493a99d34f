#pragma once

// The planner's answers for a terminal. Control characters in names are escaped.

#include <string>
#include <vector>

#include "rowstow/planner/explain.hpp"
#include "rowstow/planner/replan.hpp"
#include "rowstow/planner/whatif.hpp"

namespace rowstow {

struct TextOptions {
  /// Whether verdicts and headings get ANSI colours.
  bool color = false;
  /// From `SpecOptions::defaults_used`.
  std::vector<UsedDefault> defaults_used;
};

/// Each as "key value".
std::vector<std::string> to_lines(const std::vector<UsedDefault>& defaults);

/// The plan's summary; or why there is none, and what would help.
std::string to_text(const Spec& spec, const PlanResult& result, const TextOptions& options = {});
std::string to_text(const Spec& spec, const ReplanResult& result, const TextOptions& options = {});
/// What `check` found.
std::string to_text(const Spec& spec, const Plan& plan, const Evaluation& evaluation,
                    const TextOptions& options = {});
std::string to_text(const Spec& spec, const Explanation& explanation,
                    const TextOptions& options = {});
std::string to_text(const PlanDiff& diff, const TextOptions& options = {});
std::string to_text(const Study& study, const TextOptions& options = {});

}  // namespace rowstow
