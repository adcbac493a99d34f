#pragma once

#include <string>
#include <vector>

namespace rowstow::cli {

/// Refuses, before any work, an output that would replace an input or another output, whose
/// folder is missing, or that would share stdout. Empty paths are skipped. Returns whether one of
/// the outputs is stdout, where it then stands for the summary.
bool check_outputs(const std::vector<std::string>& outputs, const std::vector<std::string>& inputs,
                   bool json);

}  // namespace rowstow::cli
