#pragma once

// Several ranks in one test, and what each of them throws.

#include "../emulator/emulator.hpp"
#include "training.hpp"

namespace rowstow::testing {

using Group = std::shared_ptr<Collectives>;

inline Case split_table(int ranks, int column_parts, const std::vector<int>& owners) {
  const Spec spec = spec_of({small_table("t", 120, 8)}, 10, OptimizerType::kRowwiseAdagrad, ranks);
  return {spec, {.tables = {grid_of(spec.tables[0], column_parts, owners)}}};
}

/// Each rank's error, or nothing.
template <class Body>
std::vector<std::string> errors_of(int ranks, Body body, Timeout timeout = Timeout(60)) {
  emulator::configure({});
  std::vector<std::string> errors(ranks);
  run_ranks(ranks,
            [&](const Group& group) {
              try {
                body(group);
              } catch (const Error& error) {
                errors[group->rank()] = error.what();
              }
            },
            {timeout});
  return errors;
}

}  // namespace rowstow::testing
