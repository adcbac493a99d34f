#pragma once

// Small specs, plans and batches.

#include <vector>

#include "rowstow/driver/host_batch.hpp"
#include "rowstow/spec/plan.hpp"

namespace rowstow::testing {

using driver::HostBatch;

struct Case {
  Spec spec;
  Plan plan;
};

/// One host of GPUs that train with the prefetch pipeline.
Spec spec_of(std::vector<Table> tables, std::int64_t batch, OptimizerType optimizer, int ranks = 1);
/// With room for `most_ids` in each bag.
Table small_table(const std::string& name, std::int64_t rows, std::int64_t columns,
                  double most_ids = 4);

/// Every table whole on rank 0.
Case on_one_rank(const Spec& spec, ComputeKernel kernel, double load_factor = 0.25);
/// Even row blocks by even column blocks on the listed ranks, row block by row block.
TablePlan grid_of(const Table& table, int column_parts, const std::vector<int>& ranks);

/// Draws on every field that the runtime reads.
Spec random_runtime_spec(std::uint64_t seed, int ranks);
/// Any sharding type, kernel and row order, with uneven and empty blocks on any ranks.
Plan random_plan(const Spec& spec, std::uint64_t seed);
Case random_case(std::uint64_t seed, int ranks);

bool keeps_scores(const Spec& spec);

/// A different 64-bit key for each id below 2^31.
std::int64_t key_of(std::int64_t id);
/// A batch of one feature.
HostBatch batch_of(const std::vector<std::vector<std::int64_t>>& bags);
/// Ragged bags, some empty; skewed ids where the table's buffers allow for them.
HostBatch random_batch(const Spec& spec, std::uint64_t seed, bool is_short = false);

enum class Action { kTrain, kEvaluate, kSkipBeforeForward, kSkipAfterForward };

struct Step {
  /// By rank.
  std::vector<HostBatch> batches;
  Action action = Action::kTrain;
  StepOptions options;
  bool weight_gradients = false;
  /// Handed over only when its turn has come, ahead of the batches in flight.
  bool prepended = false;
  std::uint64_t gradient_seed = 0;
};
using Script = std::vector<Step>;

/// Full batches, all trained alike.
Script plain_script(const Spec& spec, int steps, std::uint64_t seed = 0);
/// With every action and step option, and short batches.
Script random_script(const Spec& spec, int steps, std::uint64_t seed);

}  // namespace rowstow::testing
