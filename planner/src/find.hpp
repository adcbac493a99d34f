#pragma once

#include <functional>

#include "scenario.hpp"

namespace rowstow::internal {

/// One answer, with its indices into `candidates`.
struct Findings {
  Answer answer;
  std::vector<Scenario> candidates;
  /// The answer changes if this fails, or if one of the rivals passes. Some are not planned.
  Scenario holder;
  std::vector<Scenario> rivals;
  /// As in `Confidence`.
  double least_move = 0;
};

/// Replaces each of the answer's indices `i` by `new_index(i)`.
void renumber(Answer& answer, const std::function<std::size_t(std::size_t)>& new_index);

/// The same question again, under other assumptions.
struct Retrial {
  std::function<void(Scenario&)> change;
  /// Clusters outside these devices or dollars an hour are not tried.
  double least = 0;
  double most = 0;
};

/// Throws InputError if the question's goal cannot be searched for from these scenarios.
void require_searchable(const Question& question, const SpecMaker& maker,
                        const std::vector<Scenario>& starts);
Findings find_answer(const Question& question, const SpecMaker& maker, const Scenario& start,
                     const PlanOptions& options);
Outcome outcome_of(const Question& question, const Answer& answer);
Outcome find_again(const Question& question, const SpecMaker& maker, const Scenario& start,
                   const PlanOptions& options, const Retrial& retrial);

/// For findings that have an answer.
Confidence confidence_in(const Findings& findings, const Question& question, const SpecMaker& maker,
                         const Scenario& start, const PlanOptions& options);

}  // namespace rowstow::internal
