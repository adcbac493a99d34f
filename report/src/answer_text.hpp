#pragma once

// A study's answers in plain words, for text and pages. Names are not escaped yet.

#include <string>
#include <vector>

#include "rowstow/planner/whatif.hpp"

namespace rowstow::internal {

std::string capitalized(std::string text);
/// "in 1 year, with tables 1.6 times as large"; empty if nothing is given.
std::string given_in_words(const Variant& given);
/// "25% less host memory".
std::string change_in_words(Assumption assumption, double change);
/// All the changes for the worse, or for the better; empty if there is none.
std::string changes_in_words(const Confidence& confidence,
                             std::optional<double> Sensitivity::*side);
/// The settings that the search added, and why they fail.
std::string failure_in_words(const Study& study, const Answer& answer, std::size_t index);
/// How far a better answer is ruled out. Empty if the nearest failure says so already.
std::string proof_sentence(const Study& study, const Answer& answer);
/// "32 x a100-80gb on 4 hosts at best, and 40 x ... at worst".
std::string range_in_words(const Confidence& confidence);
/// What a change for the worse or the better does: "it fails with".
std::string effect_in_words(const Confidence& confidence, bool worse);
/// The figure that comes nearest to making the answer fail, as a sentence.
std::string weakest_sentence(const Confidence& confidence);
/// The runtime that is assumed, whether the figures are calibrated, and which are guessed.
std::vector<std::string> premise_sentences(const Study& study);

}  // namespace rowstow::internal
