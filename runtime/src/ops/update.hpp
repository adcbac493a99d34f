#pragma once

// On the owner: the backward pass. The CPU has SIMD versions that give the same bits.
//
// A row's gradients are added in the order of its ids, in groups of kGradientGroup, and then the
// groups in order. Squares are added by column modulo kSquareLanes, and then by halving.

#include "ops/lookup.hpp"
#include "ops/optimizer.hpp"

namespace rowstow::ops {

inline constexpr int kSquareLanes = 128;

/// Some uses of one row, by sorted position.
struct Stretch {
  int shard;
  uint32_t begin, end;
};

/// Where the sum of the group that starts at this sorted position is kept. Only a run's later
/// groups are, so no two start within the same kGradientGroup positions.
ROWSTOW_HOST_DEVICE float* group_sum(const Lookups& lookups, int s, uint32_t position) {
  const ShardView& shard = lookups.shards[s];
  const int64_t index =
      position / kGradientGroup - lookups.counters[s].first_position / kGradientGroup;
  return shard.group_sums + index * shard.columns;
}

/// The later group that starts in this window of kGradientGroup positions; empty if none does.
ROWSTOW_HOST_DEVICE Stretch group_in(const Lookups& lookups, int64_t window) {
  const auto start = static_cast<uint32_t>(window * kGradientGroup);
  const Run* runs = lookups.runs;
  const uint32_t count = lookups.totals->runs;
  if (start == 0 || start >= runs[count].begin) return {};
  const uint32_t next =
      partition_point(count, [&](uint32_t run) { return runs[run].begin < start; });
  const Run run = runs[next - 1];
  const uint32_t begin =
      run.begin + (start - run.begin + kGradientGroup - 1) / kGradientGroup * kGradientGroup;
  const ShardView& shard = lookups.shards[run.shard];
  if (begin >= runs[next].begin || !shard.trains || run.row == shard.padding_row) return {};
  return {run.shard, begin, min(begin + kGradientGroup, runs[next].begin)};
}

ROWSTOW_HOST_DEVICE Vec4 sum_gradients(const Lookups& lookups, const Matrices& gradients,
                                       Stretch uses, int column) {
  const ShardView& shard = lookups.shards[uses.shard];
  const int left = shard.columns - column;
  const bool packed = shard.packed && (gradients.aligned || !shard.direct);
  return with_format(shard.gradient_type, packed, [&](auto format) {
    return sum_terms(uses.begin, uses.end, [&](uint32_t position) {
      const Use use = lookups.uses[lookups.order[position]];
      return format.load(row_of(gradients, use), column, left) * use.scale;
    });
  });
}

/// Of all the uses of a row, once SumGroups has run.
ROWSTOW_HOST_DEVICE Vec4 row_gradient(const Lookups& lookups, const Matrices& gradients,
                                      Stretch uses, int column) {
  const int left = lookups.shards[uses.shard].columns - column;
  const uint32_t later = min(uses.begin + kGradientGroup, uses.end);
  Vec4 sum = sum_gradients(lookups, gradients, {uses.shard, uses.begin, later}, column);
  for (uint32_t position = later; position < uses.end; position += kGradientGroup) {
    sum = sum + load_vec4(group_sum(lookups, uses.shard, position), DataType::kFp32, column, left);
  }
  return sum;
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
  for (uint32_t position = uses.begin; position < uses.end; ++position) {
    const Use use = lookups.uses[lookups.order[position]];
    if (scaled ? use.scale != 0 : gradients.segments[use.segment].count > 0) return true;
  }
  return false;
}

/// By window: lets many threads share a hot row.
struct SumGroups {
  Grid grid;
  Lookups lookups;
  Matrices gradients;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t window, Lane lane) const {
    const Stretch group = group_in(lookups, window);
    if (group.begin == group.end) return;
    const int columns = lookups.shards[group.shard].columns;
    for (int column = 4 * lane.index; column < columns; column += 4 * lane.count) {
      store_vec4(group_sum(lookups, group.shard, group.begin), DataType::kFp32, column,
                 columns - column, sum_gradients(lookups, gradients, group, column));
    }
  }
};

/// By run: notes a gradient that is not finite.
struct FindOverflow {
  Grid grid;
  Lookups lookups;
  Matrices gradients;
  int32_t* overflow;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t run, Lane lane) const {
    if (!is_trained(lookups, run)) return;
    const Stretch uses = uses_of(lookups, run);
    const int columns = lookups.shards[uses.shard].columns;
    for (int column = 4 * lane.index; column < columns; column += 4 * lane.count) {
      const Vec4 sum = row_gradient(lookups, gradients, uses, column);
      // Times zero, only what is not finite remains.
      if (!within(total(sum * 0))) atomic_exchange(overflow, 1);
    }
  }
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
  static constexpr bool kWarpCooperative = true;
  Grid grid;
  Phase phase;
  Lookups lookups;
  Matrices gradients;
  const Rates* rates;
  const int* replicas;
  /// Of each element of a gradient; infinite if there is no clipping.
  float limit;
  int64_t step;
  bool any_rowwise;
  /// Whether a feature may have no gradient, on this rank or another.
  bool any_absent;

  ROWSTOW_HOST_DEVICE RowWork work_of(int group, int64_t item) const {
    if (item < 0 || rates[0].skipped) return {};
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

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int group, int64_t item, Lane lane) const {
    const RowWork work = work_of(group, item);
    const int columns = work.shard != nullptr ? work.shard->columns : 0;
    const bool rowwise = columns > 0 && work.shard->config.type == OptimizerType::kRowwiseAdagrad;
    const int stride = 4 * lane.count;
    const int first = 4 * lane.index;

    // Most rows are one Vec4 a lane, which is kept between the two passes.
    Vec4 weights{}, gradient{};
    float state = 0;
    if (any_rowwise) {
      Vec4 squares{};
      if (rowwise && lane.index == 0) state = *work.state;
      for (int column = first; rowwise && column < columns && sums_squares(*work.shard);
           column += stride) {
        read(work, column, weights, gradient);
        squares = squares + gradient * gradient;
      }
      for (float& part : squares.at) part = lane.sum(part);
      state = lane.sum(state);
      if (rowwise && phase != Phase::kShare) {
        state = next_state(work, state, total(squares));
        if (lane.index == 0 && state <= FLT_MAX) *work.state = state;
      } else if (rowwise && !shares_gradient(*work.shard)) {
        if (lane.index == 0) shared_squares(work, work.shard->column_part) = total(squares);
        return;
      }
    }
    const bool kept = rowwise && columns <= stride && sums_squares(*work.shard);
    for (int column = first; column < columns; column += stride) {
      if (!kept) read(work, column, weights, gradient);
      if (phase != Phase::kShare) {
        apply(work, column, weights, gradient, state);
        continue;
      }
      store_vec4(work.shard->dense, DataType::kFp32, work.row * columns + column, columns - column,
                 gradient);
      if (column == 0) touches(*work.shard)[work.row] = 1;
    }
  }

 private:
  ROWSTOW_HOST_DEVICE void read(const RowWork& work, int column, Vec4& weights,
                                Vec4& gradient) const {
    const ShardView& shard = *work.shard;
    const int left = shard.columns - column;
    weights = load_vec4(work.weights, shard.type, column, left);
    if (phase == Phase::kReplicas) {
      gradient = load_vec4(shard.dense, DataType::kFp32, work.row * shard.columns + column, left);
    } else {
      gradient = row_gradient(lookups, gradients, work.uses, column);
    }
    if (shares_gradient(shard)) return;
    const Scaling scaling{rates[work.uses.shard].factor, limit};
    for (float& value : gradient.at) value = scaling(value);
    const float decay = l2_decay(shard.config);
    if (decay != 0) gradient = gradient + weights * decay;
  }

  ROWSTOW_HOST_DEVICE void apply(const RowWork& work, int column, Vec4 weights, Vec4 gradient,
                                 float row_state) const {
    const ShardView& shard = *work.shard;
    const OptimizerConfig& config = shard.config;
    const Rates& rate = rates[work.uses.shard];
    const int left = shard.columns - column;
    float* w = weights.at;
    const float* g = gradient.at;
    uint32_t rejected = 0;
    const auto each = [&](auto rejects) {
      for (int i = 0; i < 4; ++i) rejected += rejects(i) && i < left;
    };
    if (config.type == OptimizerType::kSgd) {
      each([&](int i) { return sgd(w[i], g[i], config, rate); });
    } else if (config.type == OptimizerType::kRowwiseAdagrad) {
      const RowStep advance = row_step(row_state, config, rate);
      each([&](int i) { return advance(w[i], g[i], config); });
    } else if (config.type == OptimizerType::kAdagrad) {
      Vec4 squares = load_vec4(work.state, DataType::kFp32, column, left);
      each([&](int i) { return adagrad(w[i], g[i], squares.at[i], config, rate); });
      store_four(work.state + column, squares, left);
    } else {
      Vec4 first = load_vec4(work.state, DataType::kFp32, column, left);
      Vec4 second = load_vec4(work.state, DataType::kFp32, shard.columns + column, left);
      each([&](int i) { return adam(w[i], g[i], first.at[i], second.at[i], config, rate); });
      store_four(work.state + column, first, left);
      store_four(work.state + shard.columns + column, second, left);
    }
    if (rejected > 0) {
      atomic_add(&lookups.counters[work.uses.shard].rejected_values, uint64_t{rejected});
    }

    const uint64_t key = rounding_key(work);
    with_type(shard.type, [&](auto format) {
      Stored4<decltype(format)> bits;
      for (int i = 0; i < 4; ++i) {
        bits.at[i] = format.narrow(w[i], noise(key, shard.first_column + column + i));
      }
      store_four(reinterpret_cast<typename decltype(format)::Bits*>(work.weights) + column, bits,
                 left);
    });
  }
};

}  // namespace rowstow::ops
