#pragma once

// On the owner: the backward pass. Each device has its own form of these operations, in
// cpu/simd_update.hpp and cuda/update.cuh. Both add in the order of ops/groups.hpp.

#include "ops/lookup.hpp"
#include "ops/optimizer.hpp"

namespace rowstow::ops {

/// Of a long run.
ROWSTOW_HOST_DEVICE float* rest_of(const Lookups& lookups, Stretch uses) {
  const ShardView& shard = lookups.shards[uses.shard];
  const int64_t earlier = uses.begin - lookups.counters[uses.shard].first_position;
  return shard.group_sums + (earlier / kGradientGroup + 1) * shard.columns;
}

ROWSTOW_HOST_DEVICE Stretch uses_of(const Lookups& lookups, int64_t run) {
  return {lookups.runs[run].shard, lookups.runs[run].begin, lookups.runs[run + 1].begin};
}

ROWSTOW_HOST_DEVICE bool is_trained(const Lookups& lookups, int64_t run) {
  const ShardView& shard = lookups.shards[lookups.runs[run].shard];
  return shard.trains && lookups.runs[run].row != shard.padding_row;
}

/// Whether any use of the row has a gradient, even one of zeros.
ROWSTOW_HOST_DEVICE bool has_gradient(const Lookups& lookups, const Matrices& gradients,
                                      Stretch uses) {
  const bool scaled = lookups.shards[uses.shard].scaled;
  for (uint32_t position = uses.begin; position < uses.end;) {
    const uint32_t* order = lookups.order + position;
    const Use use = lookups.uses[order[0]];
    if (scaled ? use.scale != 0 : gradients.segments[use.segment].count > 0) return true;
    // A hot row's uses in one segment lie together, and one lane must not walk them all.
    const auto in_segment = [&](uint32_t i) {
      return lookups.uses[order[i]].segment == use.segment;
    };
    position += scaled ? 1 : partition_point(uses.end - position, in_segment);
  }
  return false;
}

/// By window of sorted positions: one level of the long runs' trees.
struct SumGroups {
  Grid grid;
  Lookups lookups;
  Matrices gradients;
  int level;

  ROWSTOW_HOST_DEVICE bool is_needed() const {
    return level == 0 || has_level(lookups.longest->run, level);
  }
  ROWSTOW_HOST_DEVICE Node node(int64_t window) const {
    if (window * kGradientGroup >= lookups.runs[lookups.totals->runs].begin) return {};
    const uint32_t run = lookups.window_runs[window];
    const Stretch uses = uses_of(lookups, run);
    if (!uses.is_long() || !is_trained(lookups, run)) return {};
    const Node found =
        node_in(uses, rest_of(lookups, uses), lookups.shards[uses.shard].columns, window, level);
    if (level == 0 && found.sum != nullptr && found.terms.end == uses.end) {
      atomic_max(&lookups.longest->run, uses.end - uses.begin);
    }
    return found;
  }
};

/// By run: notes a gradient that is not finite.
struct FindOverflow {
  Grid grid;
  Lookups lookups;
  Matrices gradients;
  uint32_t* overflow;
};

enum class Phase {
  /// By run: what other shards need, which is a replica's gradient or a column shard's squares.
  kShare,
  /// By run: the update of every shard but replicas.
  kApply,
  /// By listed replica and row: the update from the gradient of all ranks.
  kReplicas
};

/// One row's part in a phase.
struct RowWork {
  /// Null if it has none.
  const ShardView* shard;
  Stretch uses;
  int64_t row;
  std::byte* weights;
  float* state;
  /// Among its shard's runs.
  uint32_t index;
};

struct Update {
  Grid grid;
  Phase phase;
  Lookups lookups;
  Matrices gradients;
  const Rates* rates;
  const int* replicas;
  /// Of each element of a gradient; infinite if there is no clipping.
  float limit;
  int64_t step;
  /// A bit for each OptimizerType that this rank's shards have.
  unsigned optimizers;
  /// Whether a feature may have no gradient, on this rank or another.
  bool any_absent;

  ROWSTOW_HOST_DEVICE RowWork work_of(int group, int64_t item) const {
    if (rates[0].skipped) return {};
    if (phase == Phase::kReplicas) {
      const ShardView& shard = lookups.shards[replicas[group]];
      if (!shard.trains || item >= shard.rows || touches(shard)[item] == 0) return {};
      return {&shard,
              {replicas[group], 0, 0},
              item,
              shard.weights_in(shard.home, item),
              shard.state_in(shard.home, item),
              0};
    }
    const Run run = lookups.runs[item];
    const ShardView& shard = lookups.shards[run.shard];
    const bool takes_part = phase == Phase::kShare
                                ? shard.dense != nullptr || shard.squares != nullptr
                                : shard.dense == nullptr;
    if (!takes_part || !is_trained(lookups, item)) return {};
    const Stretch uses = uses_of(lookups, item);
    if (any_absent && shard.config.moves_by_itself() && !has_gradient(lookups, gradients, uses))
      return {};
    const int64_t line = shard.set_count > 0 ? lookups.lines[item] : -1;
    const RowStorage store = line >= 0 ? shard.cache : shard.home;
    const int64_t index = line >= 0 ? line : run.row;
    return {&shard,
            uses,
            run.row,
            shard.weights_in(store, index),
            shard.state_in(store, index),
            shard.squares != nullptr
                ? static_cast<uint32_t>(item) - lookups.counters[run.shard].first_run
                : 0};
  }

  /// How many ranks used each row of a replica.
  ROWSTOW_HOST_DEVICE static float* touches(const ShardView& shard) {
    return shard.dense + shard.rows * shard.columns;
  }
  ROWSTOW_HOST_DEVICE bool shares_gradient(const ShardView& shard) const {
    return phase == Phase::kShare && shard.dense != nullptr;
  }
  /// Whether this phase needs the squares of the shard's own columns.
  ROWSTOW_HOST_DEVICE bool sums_squares(const ShardView& shard) const {
    return shard.config.type == OptimizerType::kRowwiseAdagrad && !shares_gradient(shard) &&
           (shard.squares == nullptr || phase == Phase::kShare);
  }
  ROWSTOW_HOST_DEVICE static float& shared_squares(const RowWork& work, int part) {
    return work.shard->squares[int64_t{part} * work.shard->id_capacity + work.index];
  }
  /// Row-wise Adagrad's new state, given the old one and the shard's own squares.
  ROWSTOW_HOST_DEVICE static float next_state(const RowWork& work, float state, float squares) {
    const ShardView& shard = *work.shard;
    for (int part = 0; shard.squares != nullptr && part < shard.column_parts; ++part) {
      squares += shared_squares(work, part);
    }
    return state + squares / static_cast<float>(shard.table_columns);
  }
  ROWSTOW_HOST_DEVICE uint64_t rounding_key(const RowWork& work) const {
    const ShardView& shard = *work.shard;
    if (shard.type == DataType::kFp32) return 0;
    return row_key(shard.table_key, shard.map.id_at(shard.first_row + work.row), step);
  }
};

}  // namespace rowstow::ops
