#pragma once

// Pieces that several text reports have. Each ends with a newline unless it is empty.

#include "rowstow/report/text.hpp"

namespace rowstow::internal {

/// Each on a line of its own, escaped.
std::string lines_of(const std::vector<std::string>& lines);
std::string fault_list(const std::vector<std::string>& faults, bool color);
std::string fix_list(const std::vector<Fix>& fixes, bool color);
/// "Fits: 3 ms per step on 8 ranks, predicted by ...".
std::string verdict_line(const Spec& spec, const Evaluation& evaluation, const std::string& verdict,
                         bool color);
/// After a blank line: the basis, the notes and the defaults.
std::string assumption_lines(const Evaluation& evaluation, const TextOptions& options);

}  // namespace rowstow::internal
