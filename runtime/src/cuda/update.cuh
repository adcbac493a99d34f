#pragma once

// A GPU's form of the operations in ops/update.hpp, and of SendGradients.

#include "cuda/row_sums.cuh"

namespace rowstow::ROWSTOW_GPU {

/// The gradient rows of sorted positions.
struct GradientRows {
  const ops::Lookups& lookups;
  const ops::Matrices& gradients;

  __device__ GradientRows(const ops::Lookups& batch, const ops::Matrices& rows)
      : lookups(batch), gradients(rows) {}
  template <class Op>
  __device__ explicit GradientRows(const Op& op) : GradientRows(op.lookups, op.gradients) {}

  __device__ Term operator()(uint32_t position, int, bool wanted) const {
    if (!wanted) return {};
    const auto use =
        ops::same_bits<ops::Use>(load_16_bytes(lookups.uses + lookups.order[position]));
    return {ops::same_bits<ops::Rows>(load_16_bytes(gradients.segments + use.segment))[use.row],
            use.scale};
  }
  __device__ const ops::ShardView& shard(int s) const { return lookups.shards[s]; }
  __device__ static DataType type(const ops::ShardView& shard) { return shard.gradient_type; }
  __device__ bool packed(const ops::ShardView& shard) const {
    return shard.packed && (gradients.aligned || !shard.direct);
  }
};

/// The runs that begin in two windows have about as many terms as those of any other two. They are
/// at most this many tiles, of a run for each lane.
inline constexpr int kSpanWindows = 2, kSpan = kSpanWindows * kGradientGroup,
                     kSpanTiles = kSpan / kWarp;

ROWSTOW_HOST_DEVICE int64_t run_tiles_for(int64_t ids) {
  return divide_up(ids, kSpan) * kSpanTiles;
}

__device__ inline uint32_t run_tiles_of(const ops::Lookups& lookups) {
  return static_cast<uint32_t>(run_tiles_for(lookups.runs[lookups.totals->runs].begin));
}

/// Calls `visit(first, count)` if the tile has runs. Every span's first tile comes before any
/// second, which may be empty, so that a block's warps are busy together.
template <class Visit>
__device__ void for_runs(const ops::Lookups& lookups, uint32_t tile, Visit visit) {
  const auto first_from = [&](int64_t window) {
    const uint32_t runs = lookups.totals->runs;
    if (window * kGradientGroup >= lookups.runs[runs].begin) return runs;
    const uint32_t run = lookups.window_runs[window];
    return run + (lookups.runs[run].begin < window * kGradientGroup ? 1 : 0);
  };
  const uint32_t spans = run_tiles_of(lookups) / kSpanTiles, span = tile % spans;
  const uint32_t first = first_from(span * kSpanWindows) + tile / spans * kWarp;
  const uint32_t end = first_from((span + 1) * kSpanWindows);
  if (first < end) visit(first, static_cast<int>(ops::min<uint32_t>(end - first, kWarp)));
}

/// The whole gradients of the lanes' runs.
template <int kDepth>
class RunGradients {
 public:
  /// A lane without a run has no uses.
  __device__ RunGradients(GradientRows rows, ops::Stretch uses, const float* rest)
      : sums_(uses.begin, uses.first_group(), rows) {
    rests_.set(rest);
  }
  __device__ RunGradients(GradientRows rows, ops::Stretch uses)
      : RunGradients(rows, uses, uses.is_long() ? ops::rest_of(rows.lookups, uses) : nullptr) {}

  __device__ ops::Vec4 of(Round round, Columns columns) {
    return rest_of(round, columns, sums_.sum(round, columns));
  }
  __device__ ops::Vec4 rest_of(Round round, Columns columns, ops::Vec4 sum) const {
    return with_rest(sum, round.of_item(rests_), columns);
  }

 private:
  RowSums<GradientRows, kDepth> sums_;
  LaneValues<const float*, struct Rests> rests_;
};

/// Calls `visit(gradient, teams, shard, run, has_run)` for each round of those runs that `wants`. A
/// team without a run is given a neighbour's. `gradient(start)` sums its columns from `start`.
template <class Wants, class Visit>
__device__ void for_gradients(GradientRows rows, uint32_t tile, Wants wants, Visit visit) {
  for_runs(rows.lookups, tile, [&](uint32_t first_run, int runs) {
    const uint32_t run = first_run + lane_in_warp();
    const bool wanted = lane_in_warp() < runs && wants(run);
    const ops::Stretch uses = wanted ? ops::uses_of(rows.lookups, run) : ops::Stretch{-1};
    const unsigned wanting = ballot(wanted);
    RunGradients<2> gradients(rows, uses);
    for_shards(uses.shard, [&](int s, int first, int end) {
      const ops::ShardView& shard = rows.shard(s);
      const Teams teams{ops::lane_bits_for(shard.columns)};
      const DataType type = rows.type(shard);
      const bool packed = rows.packed(shard);
      for (Round round{teams, first, end}; round.first < end; round.first += teams.count()) {
        const bool has_run =
            (wanting >> ((round.first + teams.own()) % kWarp) & 1) != 0 && round.has_item();
        const auto gradient = [&](int start) {
          return gradients.of(round, teams.columns(type, packed, start, shard.columns));
        };
        visit(gradient, teams, shard, first_run + ops::min(round.first + teams.own(), end - 1),
              has_run);
      }
    });
  });
}

struct OverflowTiles {
  ops::FindOverflow op;

  __device__ int64_t tiles(int) const { return run_tiles_of(op.lookups); }
  __device__ void operator()(int, uint32_t tile) const {
    for_gradients(
        GradientRows(op), tile, [&](uint32_t run) { return ops::is_trained(op.lookups, run); },
        [&](auto gradient, Teams teams, const ops::ShardView& shard, uint32_t, bool) {
          for (int start = 0; start < shard.columns; start += teams.stride()) {
            const bool has_columns = start + 4 * teams.lane().index < shard.columns;
            // Times zero, only what is not finite remains.
            if (!ops::within(ops::total(gradient(start) * 0)) && has_columns)
              ops::atomic_or(op.overflow, 1);
          }
        });
  }
};

/// A replica's gradients, for the other ranks.
struct ReplicaTiles {
  ops::Update op;

  __device__ int64_t tiles(int) const { return run_tiles_of(op.lookups); }
  __device__ void operator()(int, uint32_t tile) const {
    const auto wants = [&](uint32_t run) {
      const ops::ShardView* shard = op.work_of(0, run).shard;
      return shard != nullptr && shard->dense != nullptr;
    };
    for_gradients(
        GradientRows(op), tile, wants,
        [&](auto gradient, Teams teams, const ops::ShardView& shard, uint32_t run, bool has_run) {
          const int64_t row = op.lookups.runs[run].row;
          float* target = has_run ? shard.dense + row * shard.columns : nullptr;
          for (int start = 0; start < shard.columns; start += teams.stride()) {
            teams.columns(DataType::kFp32, true, start, shard.columns)
                .store(target, gradient(start));
          }
          if (has_run && teams.lane().index == 0) ops::Update::touches(shard)[row] = 1;
        });
  }
};

struct SendTiles {
  ops::SendGradients op;

  __device__ const RowFormat& format_of(const ops::ShardView& shard) const {
    return op.requests.views[shard.table].format;
  }
  __device__ int64_t tiles(int) const { return run_tiles_of(op.lookups()); }
  __device__ void operator()(int, uint32_t tile) const {
    const ops::Lookups& lookups = op.lookups();
    const auto wants = [&](uint32_t run) { return lookups.shards[lookups.runs[run].shard].trains; };
    for_gradients(
        {lookups, op.gradients}, tile, wants,
        [&](auto gradient, Teams teams, const ops::ShardView& shard, uint32_t run, bool has_run) {
          float scale = 1;
          if (format_of(shard).gradient_type == DataType::kFp16) {
            uint32_t largest = 0;
            for (int start = 0; start < shard.columns; start += teams.stride()) {
              const ops::Vec4 sum = gradient(start);
#pragma unroll
              for (const float value : sum.at)
                largest = ops::max(largest, ops::magnitude_bits(value));
            }
            scale = ops::gradient_scale(teams.lane().max(largest));
          }
          LaneValues<float, struct Scales> scales;
          scales.set(scale);
          for (int part = 0; part < ops::wire_parts(op.in, op.requests, op.is_second, shard);
               ++part) {
            const ops::WireRow found =
                ops::wire_row(op.in, op.requests, op.is_second, run, part, true);
            if (has_run && format_of(shard).scaled && teams.lane().index == 0) {
              *found.scale = op.sent_scale(ops::uses_of(lookups, run), scales.own());
            }
            LaneValues<ops::WireRow, struct WireRows> to;
            to.set({has_run ? found.data : nullptr, nullptr, found.first_column, found.columns});
            for (int start = 0; start < to.own().columns; start += teams.stride()) {
              const ops::Vec4 sum = gradient(to.own().first_column + start) * (1 / scales.own());
              teams.columns(format_of(shard).gradient_type, true, start, to.own().columns)
                  .store(to.own().data, sum);
            }
          }
        });
  }
};

/// A kernel for each optimizer and phase, so that none holds the registers of another.
template <OptimizerType kType, ops::Phase kPhase>
struct UpdateTiles {
  static constexpr bool kRowwise = kType == OptimizerType::kRowwiseAdagrad,
                        kAdam = kType == OptimizerType::kAdam;
  static constexpr bool kReplicas = kPhase == ops::Phase::kReplicas,
                        kShares = kPhase == ops::Phase::kShare;
  ops::Update op;

  __device__ int64_t tiles(int group) const {
    if (!kReplicas) return run_tiles_of(op.lookups);
    return divide_up(op.lookups.shards[op.replicas[group]].rows, kWarp);
  }
  __device__ void operator()(int group, uint32_t tile) const {
    const auto each = [&](int64_t first, int count) { update(group, first, count); };
    if constexpr (kReplicas) {
      each(int64_t{tile} * kWarp, kWarp);
    } else {
      for_runs(op.lookups, tile, each);
    }
  }

 private:
  using Gradients = RunGradients<2>;

  /// What the lanes have found out about their items.
  struct Items {
    /// The one whose turn it is.
    LaneValues<int, struct Turn> shard;
    LaneValues<std::byte*, struct Targets> weights;
    LaneValues<float*, struct States> states;
    /// For the stochastic rounding of 16-bit weights.
    LaneValues<uint64_t, struct Keys> keys;
    /// Row-wise Adagrad's. It ends as the new state, or as the squares for other shards.
    LaneValues<float, struct RowStates> row_states;
  };

  __device__ ops::RowWork work_of(int group, int64_t first, int count) const {
    const ops::RowWork work =
        lane_in_warp() < count ? op.work_of(group, first + lane_in_warp()) : ops::RowWork{};
    const bool ours = work.shard != nullptr && work.shard->config.type == kType &&
                      !op.shares_gradient(*work.shard);
    return ours ? work : ops::RowWork{.uses = {-1}};
  }

  __device__ void update(int group, int64_t first_item, int count) const {
    const ops::RowWork work = work_of(group, first_item, count);
    const float* rest = work.uses.is_long() ? ops::rest_of(op.lookups, work.uses) : nullptr;
    if (kReplicas && work.shard != nullptr)
      rest = work.shard->dense + work.row * work.shard->columns;
    Gradients gradients(GradientRows(op), work.uses, rest);
    Items items;
    items.weights.set(work.weights);
    items.keys.set(work.shard != nullptr ? op.rounding_key(work) : 0);
    if constexpr (kRowwise) {
      const float old = work.shard != nullptr && !kShares ? *work.state : 0;
      const bool is_final = work.shard != nullptr && !op.sums_squares(*work.shard);
      items.row_states.set(is_final ? ops::Update::next_state(work, old, 0) : old);
      items.states.set(work.shard != nullptr && kShares
                           ? &ops::Update::shared_squares(work, work.shard->column_part)
                           : work.state);
    } else {
      items.states.set(work.state);
    }

    for_shards(work.uses.shard, [&](int s, int first, int end) {
      items.shard.set(s);
      const Teams teams{ops::lane_bits_for(op.lookups.shards[s].columns)};
      for (Round round{teams, first, end}; round.first < end; round.first += teams.count()) {
        update_round(round, gradients, items);
      }
    });
    if (!kRowwise || items.states.own() == nullptr) return;
    const float state = items.row_states.own();
    if (kShares || state <= FLT_MAX) *items.states.own() = state;
  }

  __device__ void update_round(Round round, Gradients& gradients, Items& items) const {
    const auto shard = [&]() -> const ops::ShardView& {
      return op.lookups.shards[items.shard.own()];
    };
    const Teams teams = round.teams;
    const int width = shard().columns;
    // One loop makes both of row-wise Adagrad's sweeps, unless a team covers the row at once.
    bool squaring = kRowwise && op.sums_squares(shard());
    ops::Vec4 squares{};
    for (int start = 0; start < width; start += teams.stride()) {
      const Columns columns = teams.columns(shard().type, width % 4 == 0, start, width);
      // Adam's weights are loaded beside its moments; the others', beside the gradient.
      const Words stored = kAdam ? Words{} : columns.load(round.of_item(items.weights));
      ops::Vec4 gradient = kReplicas
                               ? gradients.rest_of(round, columns, {})
                               : gradients.of(round, columns.as(shard().gradient_type,
                                                                GradientRows(op).packed(shard())));
      ops::Vec4 weights =
          columns.widen(kAdam ? columns.load(round.of_item(items.weights)) : stored);
      const ops::Scaling scaling{op.rates[items.shard.own()].factor, op.limit};
#pragma unroll
      for (float& value : gradient.at) value = scaling(value);
      if (const float decay = ops::l2_decay(shard().config); !kAdam && decay != 0)
        gradient = gradient + weights * decay;

      if (squaring) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          squares.at[i] += i < columns.left ? gradient.at[i] * gradient.at[i] : 0;
        if (start + teams.stride() < width) continue;
        add_squares(shard(), round, squares, items);
        if (kShares) return;
        squaring = false;
        if (start > 0) {
          start = -teams.stride();
          continue;
        }
      }
      step(round, items, columns, weights, gradient);
      const uint64_t key = shard().type != DataType::kFp32 ? round.of_item(items.keys) : 0;
      const int column = shard().first_column + columns.first;
      columns.store_as(round.of_item(items.weights), [&](auto format, int i) {
        return format.narrow(weights.at[i], ops::noise(key, column + i));
      });
    }
  }

  /// Hands each team's squares to the lane of its item.
  __device__ void add_squares(const ops::ShardView& shard, Round round, ops::Vec4 squares,
                              Items& items) const {
#pragma unroll
    for (float& part : squares.at) part = round.teams.lane().sum(part);
    const int team = lane_in_warp() - round.first;
    const float total = shuffle(ops::total(squares), team * round.teams.lane().count);
    const bool in_round = team >= 0 && team < round.teams.count() && lane_in_warp() < round.end;
    const float share = kShares ? total : total / static_cast<float>(shard.table_columns);
    items.row_states.set(in_round ? items.row_states.own() + share : items.row_states.own());
  }

  /// Pointers are read again where they are used, so that they take no registers in between.
  __device__ void step(Round round, const Items& items, Columns columns, ops::Vec4& weights,
                       ops::Vec4 gradient) const {
    const ops::OptimizerConfig& config = op.lookups.shards[items.shard.own()].config;
    const ops::Rates& rates = op.rates[items.shard.own()];
    [[maybe_unused]] const Columns floats = columns.as(DataType::kFp32, columns.packed);
    [[maybe_unused]] const auto state = [&](int plane) {
      float* first = round.of_item(items.states);
      return first != nullptr ? first + plane * (columns.first + columns.left) : nullptr;
    };
    [[maybe_unused]] float* w = weights.at;
    [[maybe_unused]] const float* g = gradient.at;
    uint32_t rejected = 0;
    [[maybe_unused]] const auto each = [&](auto rejects) {
#pragma unroll
      for (int i = 0; i < 4; ++i) rejected += rejects(i) && i < columns.left;
    };
    if constexpr (kType == OptimizerType::kSgd) {
      each([&](int i) { return ops::sgd(w[i], g[i], config, rates); });
    } else if constexpr (kRowwise) {
      const ops::RowStep advance = ops::row_step(round.of_item(items.row_states), config, rates);
      each([&](int i) { return advance(w[i], g[i], config); });
    } else if constexpr (kType == OptimizerType::kAdagrad) {
      ops::Vec4 sums = floats.widen(floats.load(state(0)));
      each([&](int i) { return ops::adagrad(w[i], g[i], sums.at[i], config, rates); });
      floats.store(state(0), sums);
    } else {
      static_assert(kAdam);
      // The columns take turns, and wait in shared memory: more at once would spill.
      LaneValues<ops::Vec4, struct Weights> row;
      LaneValues<ops::Vec4, struct Gradient> slope;
      LaneValues<ops::Vec4, struct First> first;
      LaneValues<ops::Vec4, struct Second> second;
      slope.own() = gradient;
      const Words stored[] = {floats.load(state(0)), floats.load(state(1))};
      row.own() = weights;
      first.own() = floats.widen(stored[0]);
      second.own() = floats.widen(stored[1]);
#pragma unroll 1
      for (int i = 0; i < 4; ++i) {
        rejected += ops::adam(row.own().at[i], slope.own().at[i], first.own().at[i],
                              second.own().at[i], config, rates) &&
                    i < columns.left;
      }
      weights = row.own();
      floats.store(state(0), first.own());
      floats.store(state(1), second.own());
    }
    if (round.of_item(items.weights) != nullptr && rejected > 0)
      ops::atomic_add(&op.lookups.counters[items.shard.own()].rejected_values, uint64_t{rejected});
  }
};

inline void run(const ops::SumGroups& op, Queue queue) {
  run_tiles(GroupTiles<ops::SumGroups, GradientRows>{op},
            divide_up(op.grid.items, op.level == 0 ? 1 : kWarp), 1, queue);
}

inline void run(const ops::FindOverflow& op, Queue queue) {
  run_tiles(OverflowTiles{op}, run_tiles_for(op.grid.items), 1, queue);
}

inline void run(const ops::SendGradients& op, Queue queue) {
  run_tiles(SendTiles{op}, run_tiles_for(op.grid.items), 1, queue);
}

template <OptimizerType kType>
void run_update(const ops::Update& op, Queue queue) {
  if ((op.optimizers >> static_cast<int>(kType) & 1) == 0) return;
  if (op.phase == ops::Phase::kReplicas) {
    run_tiles(UpdateTiles<kType, ops::Phase::kReplicas>{op}, divide_up(op.grid.items, kWarp),
              op.grid.groups, queue);
  } else if (op.phase == ops::Phase::kApply) {
    run_tiles(UpdateTiles<kType, ops::Phase::kApply>{op}, run_tiles_for(op.grid.items), 1, queue);
  } else if constexpr (kType == OptimizerType::kRowwiseAdagrad) {
    run_tiles(UpdateTiles<kType, ops::Phase::kShare>{op}, run_tiles_for(op.grid.items), 1, queue);
  }
}

inline void run(const ops::Update& op, Queue queue) {
  if (op.phase == ops::Phase::kShare && op.replicas != nullptr) {
    run_tiles(ReplicaTiles{op}, run_tiles_for(op.grid.items), 1, queue);
  }
  run_update<OptimizerType::kSgd>(op, queue);
  run_update<OptimizerType::kAdagrad>(op, queue);
  run_update<OptimizerType::kRowwiseAdagrad>(op, queue);
  run_update<OptimizerType::kAdam>(op, queue);
}

}  // namespace rowstow::ROWSTOW_GPU
