#pragma once

#include <string>
#include <vector>

#include "command.hpp"
#include "rowstow/report/html.hpp"
#include "rowstow/report/text.hpp"
#include "spec_arguments.hpp"

namespace rowstow::cli {

/// Refuses, before any work, an output that would replace an input or another output, whose
/// folder is missing, or that would share stdout. Empty paths are not given. Returns whether one
/// of them is stdout, where it then stands for the summary.
bool check_outputs(const std::vector<std::string>& outputs, const std::vector<std::string>& inputs,
                   bool json);

/// PLAN, or another name for a plan that is read.
Argument plan_file(std::string& path, const char* name = "PLAN", const char* what = "The plan");

TextOptions text_options(const SpecArguments& spec);
PageOptions page_options(const Command& command, const SpecArguments& spec, PlanOptions planning);

}  // namespace rowstow::cli
