// The backward pass.
// Highway includes it once for each instruction set, so its guard toggles.

#if defined(ROWSTOW_SIMD_UPDATE_HPP) == defined(HWY_TARGET_TOGGLE)
#ifdef ROWSTOW_SIMD_UPDATE_HPP
#undef ROWSTOW_SIMD_UPDATE_HPP
#else
#define ROWSTOW_SIMD_UPDATE_HPP
#endif

#include <hwy/highway.h>

#include <algorithm>

#include "cpu/simd_rows.hpp"

HWY_BEFORE_NAMESPACE();
namespace rowstow::cpu::HWY_NAMESPACE {

// NOLINTBEGIN(misc-definitions-in-headers): only simd.cpp includes it

void sum_groups(const ops::SumGroups& op, int, int64_t begin, int64_t end) {
  sum_level(op, op.lookups.shards, begin, end,
            [&](const ops::Node& node, const ops::ShardView& shard) HWY_ATTR {
              sum(shard.gradient_type, Gradients(op.lookups, shard, op.gradients), node.terms.begin,
                  node.terms.end, 0, shard.columns, node.sum);
            });
}

/// Some columns of the gradient of a row, once SumGroups has run.
HWY_INLINE void row_gradient(const ops::Lookups& lookups, const Gradients& gradients,
                             ops::Stretch uses, int first, int count, float* HWY_RESTRICT sums) {
  sum(lookups.shards[uses.shard].gradient_type, gradients, uses.begin,
      uses.begin + uses.first_group(), first, first + count, sums);
  if (uses.is_long()) add_rest(ops::rest_of(lookups, uses) + first, count, sums);
}

void find_overflow(const ops::FindOverflow& op, int, int64_t begin, int64_t end) {
  int found = 0;
  for (int64_t run = begin; run < end; ++run) {
    if (!ops::is_trained(op.lookups, run)) continue;
    const ops::Stretch uses = ops::uses_of(op.lookups, run);
    const ops::ShardView& shard = op.lookups.shards[uses.shard];
    for (int first = 0; first < shard.columns; first += kBlock) {
      HWY_ALIGN float sums[kBlock];
      const int count = std::min(kBlock, shard.columns - first);
      row_gradient(op.lookups, Gradients(op.lookups, shard, op.gradients), uses, first, count,
                   sums);
      for (int i = 0; i < count; ++i) found |= ops::within(sums[i]) ? 0 : 1;
    }
  }
  if (found != 0) ops::atomic_or(op.overflow, 1);
}

void send_gradients(const ops::SendGradients& op, int, int64_t begin, int64_t end) {
  const ops::Lookups lookups = op.lookups();
  for (int64_t run = begin; run < end; ++run) {
    const ops::Stretch uses = ops::uses_of(lookups, run);
    const RowFormat format = op.format_of(uses);
    if (!format.trains) continue;
    const int columns = lookups.shards[uses.shard].columns;
    const Gradients gradients(lookups, lookups.shards[uses.shard], op.gradients);
    HWY_ALIGN float sums[kBlock];
    const bool fp16 = format.gradient_type == kFp16;
    uint32_t largest = 0;
    for (int first = 0; fp16 && first < columns; first += kBlock) {
      const int count = std::min(kBlock, columns - first);
      row_gradient(lookups, gradients, uses, first, count, sums);
      for (int i = 0; i < count; ++i) largest = std::max(largest, ops::magnitude_bits(sums[i]));
    }
    const float scale = fp16 ? ops::gradient_scale(largest) : 1;
    const int parts = ops::wire_parts(op.in, op.requests, op.is_second, lookups.shards[uses.shard]);
    for (int part = 0; part < parts; ++part) {
      const ops::WireRow to = ops::wire_row(op.in, op.requests, op.is_second, run, part, true);
      for (int first = 0; first < to.columns; first += kBlock) {
        const int count = std::min(kBlock, to.columns - first);
        const bool kept = fp16 && columns <= kBlock;
        float* values = sums + (kept ? to.first_column : 0);
        if (!kept) row_gradient(lookups, gradients, uses, to.first_column + first, count, values);
        for (int i = 0; fp16 && i < count; ++i) values[i] *= 1 / scale;
        narrow(values, format.gradient_type, count,
               to.data + first * size_of(format.gradient_type));
      }
      if (format.scaled) *to.scale = op.sent_scale(uses, scale);
    }
  }
}

/// Updates rows of one shard.
class Updater {
 public:
  Updater(const ops::Update& op, int s)
      : op_(op),
        shard_(op.lookups.shards[s]),
        gradients_(op.lookups, shard_, op.gradients),
        config_(shard_.config),
        rates_(op.rates[s]),
        columns_(shard_.columns),
        stride_(4 << ops::lane_bits_for(columns_)),
        sums_squares_(op.sums_squares(shard_)) {}

  /// Asks for the row of a later run of the shard.
  HWY_INLINE void expect(int64_t run) const {
    const int64_t line = shard_.set_count > 0 ? op_.lookups.lines[run] : -1;
    const ops::RowStorage store = line >= 0 ? shard_.cache : shard_.home;
    const int64_t index = line >= 0 ? line : op_.lookups.runs[run].row;
    prefetch(shard_.weights_in(store, index), leading_bytes(shard_.row_bytes));
    prefetch(shard_.state_in(store, index), leading_bytes(shard_.state_floats * 4));
  }

  HWY_INLINE void update(const ops::RowWork& work) {
    if (op_.shares_gradient(shard_)) {
      row_gradient(op_.lookups, gradients_, work.uses, 0, columns_,
                   shard_.dense + work.row * columns_);
      ops::Update::touches(shard_)[work.row] = 1;
      return;
    }
    ops::RowStep step{};
    if (config_.type == OptimizerType::kRowwiseAdagrad) {
      const float squares = sums_squares_ ? sum_squares(work) : 0;
      if (op_.phase == ops::Phase::kShare) {
        ops::Update::shared_squares(work, shard_.column_part) = squares;
        return;
      }
      const float state = ops::Update::next_state(work, *work.state, squares);
      if (state <= FLT_MAX) *work.state = state;
      step = ops::row_step(state, config_, rates_);
    }
    for (int first = 0; first < columns_; first += kBlock) {
      const int count = std::min(kBlock, columns_ - first);
      if (!sums_squares_ || columns_ > kBlock) read(work, first, count);
      rejected_ += apply(work.state + (shard_.state_floats < columns_ ? 0 : first), count, step);
      if (shard_.type == kFp32) continue;
      narrow_at_random(weights_, shard_.type, count, op_.rounding_key(work),
                       shard_.first_column + first, work.weights + 2 * first);
    }
  }

  std::uint64_t rejected() const { return rejected_; }

 private:
  /// Brings a block of the weights to `weights_`, and of the final gradient to `gradient_`.
  HWY_INLINE void read(const ops::RowWork& work, int first, int count) {
    if (shard_.type == kFp32) {
      weights_ = reinterpret_cast<float*>(work.weights) + first;
    } else {
      widen(work.weights + 2 * first, shard_.type, count, weights_ = widened_);
    }
    if (op_.phase == ops::Phase::kReplicas) {
      std::copy_n(shard_.dense + work.row * columns_ + first, count, gradient_);
    } else {
      row_gradient(op_.lookups, gradients_, work.uses, first, count, gradient_);
    }
    if (const ops::Scaling scaling{rates_.factor, op_.limit};
        scaling.factor != 1 || scaling.limit < INFINITY) {
      for (int i = 0; i < count; ++i) gradient_[i] = scaling(gradient_[i]);
    }
    if (const float decay = ops::l2_decay(config_); decay != 0) {
      for (int i = 0; i < count; ++i) gradient_[i] += weights_[i] * decay;
    }
  }

  HWY_INLINE float sum_squares(const ops::RowWork& work) {
    constexpr int kMaxStride = 128;
    static_assert(kBlock % kMaxStride == 0);
    HWY_ALIGN float lanes[kMaxStride] = {};
    for (int first = 0; first < columns_; first += kBlock) {
      const int count = std::min(kBlock, columns_ - first);
      read(work, first, count);
      for (int start = 0; start < count; start += stride_) {
        const float* g = gradient_ + start;
        for (int i = 0; i < std::min(stride_, count - start); ++i) lanes[i] += g[i] * g[i];
      }
    }
    halve<kMaxStride / 2>(lanes);
    return lanes[0];
  }

  template <int kHalf>
  HWY_INLINE static void halve(float* lanes) {
    const hn::CappedTag<float, kHalf> d;
    for (std::size_t i = 0; i < kHalf; i += hn::Lanes(d)) {
      hn::Store(hn::Add(hn::Load(d, lanes + i), hn::Load(d, lanes + kHalf + i)), d, lanes + i);
    }
    if constexpr (kHalf > 1) halve<kHalf / 2>(lanes);
  }

  /// Returns how many elements it rejected. Whole vectors repeat the arithmetic of
  /// ops/optimizer.hpp, so that a sound one costs a single test.
  HWY_INLINE int apply(float* HWY_RESTRICT state, int count, ops::RowStep step) const {
    using hn::Add, hn::Div, hn::Mul, hn::Sub;
    const hn::ScalableTag<float> d;
    using V = hn::Vec<decltype(d)>;
    constexpr int kLanes = static_cast<int>(hn::MaxLanes(decltype(d){}));
    float* HWY_RESTRICT w = weights_;
    const float* HWY_RESTRICT g = gradient_;
    const V rate = hn::Set(d, rates_.learning_rate), epsilon = hn::Set(d, config_.epsilon);
    const V largest = hn::Set(d, config_.largest), largest_state = hn::Set(d, FLT_MAX);
    int i = 0;
    if (config_.type == OptimizerType::kAdagrad) {
      for (; i + kLanes <= count; i += kLanes) {
        const V gradient = hn::Load(d, g + i);
        const V sum = Add(hn::LoadU(d, state + i), Mul(gradient, gradient));
        const V next =
            Sub(hn::LoadU(d, w + i), Div(Mul(rate, gradient), Add(hn::Sqrt(sum), epsilon)));
        if (!all(hn::And(hn::Le(hn::Abs(next), largest), hn::Le(sum, largest_state)))) break;
        hn::StoreU(sum, d, state + i);
        hn::StoreU(next, d, w + i);
      }
    } else if (config_.type == OptimizerType::kAdam) {
      float* HWY_RESTRICT second = state + columns_;
      const ops::Rates rates = rates_;
      const V decay = hn::Set(d, config_.decay);
      for (; i + kLanes <= count; i += kLanes) {
        const V gradient = hn::Load(d, g + i), weight = hn::LoadU(d, w + i);
        const V mean = Add(Mul(hn::Set(d, rates.beta1), hn::LoadU(d, state + i)),
                           Mul(hn::Set(d, rates.rest1), gradient));
        const V square = Add(Mul(hn::Set(d, rates.beta2), hn::LoadU(d, second + i)),
                             Mul(hn::Set(d, rates.rest2), Mul(gradient, gradient)));
        const V direction = Div(Mul(mean, hn::Set(d, rates.unbias1)),
                                Add(hn::Sqrt(Mul(square, hn::Set(d, rates.unbias2))), epsilon));
        const V next = Sub(weight, Mul(rate, Add(direction, Mul(decay, weight))));
        if (!all(hn::And(hn::Le(hn::Abs(next), largest), hn::Le(square, largest_state)))) break;
        hn::StoreU(mean, d, state + i);
        hn::StoreU(square, d, second + i);
        hn::StoreU(next, d, w + i);
      }
    } else {
      // SGD is the step that keeps the whole weight.
      const bool sgd = config_.type == OptimizerType::kSgd;
      const V keep = hn::Set(d, sgd ? 1 : step.keep), pace = sgd ? rate : hn::Set(d, step.rate);
      for (; i + kLanes <= count; i += kLanes) {
        const V next = Sub(Mul(keep, hn::LoadU(d, w + i)), Mul(pace, hn::Load(d, g + i)));
        if (!all(hn::Le(hn::Abs(next), largest))) break;
        hn::StoreU(next, d, w + i);
      }
    }
    return i == count ? 0 : apply_each(state, i, count, step);
  }

  template <class Mask>
  HWY_INLINE static bool all(Mask sound) {
    return !ops::kGuarded || HWY_LIKELY(hn::AllTrue(hn::ScalableTag<float>{}, sound));
  }

  /// For the end of a row, and from a vector on that is not sound.
  HWY_NOINLINE int apply_each(float* state, int first, int end, ops::RowStep step) const {
    int rejected = 0;
    for (int i = first; i < end; ++i) {
      float& w = weights_[i];
      const float g = gradient_[i];
      switch (config_.type) {
        case OptimizerType::kSgd: rejected += ops::sgd(w, g, config_, rates_); break;
        case OptimizerType::kAdagrad:
          rejected += ops::adagrad(w, g, state[i], config_, rates_);
          break;
        case OptimizerType::kRowwiseAdagrad: rejected += step(w, g, config_); break;
        default: rejected += ops::adam(w, g, state[i], state[columns_ + i], config_, rates_);
      }
    }
    return rejected;
  }

  const ops::Update& op_;
  const ops::ShardView& shard_;
  const Gradients gradients_;
  const ops::OptimizerConfig config_;
  const ops::Rates rates_;
  const int columns_, stride_;
  const bool sums_squares_;
  std::uint64_t rejected_ = 0;
  float* weights_ = nullptr;
  HWY_ALIGN float gradient_[kBlock];
  HWY_ALIGN float widened_[kBlock];
};

constexpr int kRunsAhead = 12;

/// Takes the values that are finite, and counts the others.
HWY_NOINLINE void keep_finite(const ops::Lookups& lookups, int s, const float* values, int count,
                              float* weights) {
  std::uint64_t rejected = 0;
  for (int i = 0; i < count; ++i) {
    rejected += ops::rejects(weights[i], values[i], lookups.shards[s].config);
  }
  ops::atomic_add(&lookups.counters[s].rejected_values, rejected);
}

/// Plain SGD on fp32 rows of whole tiles. Most rows have a use or two, so keeping their sums in
/// registers, with no call in between, is much of the work.
template <int kVectors>
HWY_NOINLINE void descend(const ops::Update& op, int s, int64_t begin, int64_t end) {
  const hn::ScalableTag<float> d;
  constexpr int kLanes = static_cast<int>(hn::MaxLanes(decltype(d){}));
  constexpr int kTile = kVectors * kLanes;
  const ops::Lookups lookups = op.lookups;
  const ops::ShardView& shard = lookups.shards[s];
  const Gradients gradients(lookups, shard, op.gradients);
  const int64_t columns = shard.columns;
  const int64_t last_run = lookups.counters[s].first_run + lookups.counters[s].runs - 1;
  const float factor = op.rates[s].factor;
  const int64_t padding_row = shard.padding_row;
  const float rate = op.rates[s].learning_rate;
  auto* const home = reinterpret_cast<float*>(shard.home.weights);
  auto* const cache = reinterpret_cast<float*>(shard.cache.weights);
  const auto row_of = [&](int64_t run) {
    const int64_t line = cache != nullptr ? lookups.lines[run] : -1;
    return line >= 0 ? cache + line * columns : home + lookups.runs[run].row * columns;
  };

  for (int64_t run = begin; run < end; ++run) {
    if (lookups.runs[run].row == padding_row) continue;
    const uint32_t first = lookups.runs[run].begin;
    const uint32_t stop = lookups.runs[run + 1].begin;
    const uint32_t later = std::min(first + kGradientGroup, stop);
    float* const weights = row_of(run);
    const float* const coming = row_of(std::min(run + kRunsAhead, last_run));
    for (int column = 0; column < columns; column += kTile) {
      prefetch(coming + column, 4 * kTile);
      hn::Vec<decltype(d)> tile[kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) tile[v] = hn::Zero(d);
      for (uint32_t position = first; position < later; ++position) {
        gradients.expect(position, 4 * column, 4 * kTile);
        const Term term = gradients[position];
        const auto scale = hn::Set(d, term.scale);
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) {
          tile[v] = hn::Add(tile[v], hn::Mul(load<kFp32>(d, term.row, column + v * kLanes), scale));
        }
      }
      if (later < stop) {
        const float* group = ops::rest_of(lookups, {s, first, stop}) + column;
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v)
          tile[v] = hn::Add(tile[v], hn::LoadU(d, group + v * kLanes));
      }
      // One test for the tile: a sum is finite only if all its terms are.
      auto probe = hn::Zero(d);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        const auto change = hn::Mul(hn::Set(d, rate), hn::Mul(tile[v], hn::Set(d, factor)));
        tile[v] = hn::Sub(hn::LoadU(d, weights + column + v * kLanes), change);
        probe = v == 0 ? tile[v] : hn::Add(probe, tile[v]);
      }
      HWY_ALIGN float doubtful[kTile];
      const bool finite = !ops::kGuarded || hn::AllTrue(d, hn::IsFinite(probe));
      if (HWY_LIKELY(finite)) {
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) hn::StoreU(tile[v], d, weights + column + v * kLanes);
        continue;
      }
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) hn::Store(tile[v], d, doubtful + v * kLanes);
      keep_finite(op.lookups, s, doubtful, kTile, weights + column);
    }
  }
}

/// Returns whether `descend` could take the runs.
bool try_descend(const ops::Update& op, int s, int64_t begin, int64_t end) {
  const ops::ShardView& shard = op.lookups.shards[s];
  const auto lanes = static_cast<int>(hn::Lanes(hn::ScalableTag<float>{}));
  if (op.phase != ops::Phase::kApply || !shard.trains || shard.dense != nullptr ||
      shard.config.type != OptimizerType::kSgd || shard.type != kFp32 ||
      shard.gradient_type != kFp32 || op.limit < INFINITY || shard.config.decay != 0 ||
      shard.columns % (2 * lanes) != 0) {
    return false;
  }
  const int vectors = shard.columns / lanes;
  (vectors % 8 == 0 ? descend<8> : vectors % 4 == 0 ? descend<4> : descend<2>)(op, s, begin, end);
  return true;
}

void update(const ops::Update& shared, int group, int64_t begin, int64_t end) {
  const ops::Update op = shared;
  const bool by_row = op.phase == ops::Phase::kReplicas;
  while (begin < end && !op.rates[0].skipped) {
    const int s = by_row ? op.replicas[group] : op.lookups.runs[begin].shard;
    ops::ShardCounters& counts = op.lookups.counters[s];
    const int64_t shard_end = by_row ? end : int64_t{counts.first_run} + counts.runs;
    const int64_t stop = std::min(end, shard_end);
    if (try_descend(op, s, begin, stop)) begin = stop;
    Updater updater(op, s);
    for (; begin < stop; ++begin) {
      const ops::RowWork work = op.work_of(group, begin);
      if (work.shard == nullptr) continue;
      if (!by_row) updater.expect(std::min(begin + kRunsAhead, shard_end - 1));
      updater.update(work);
    }
    if (updater.rejected() > 0) ops::atomic_add(&counts.rejected_values, updater.rejected());
  }
}

// NOLINTEND(misc-definitions-in-headers)

}  // namespace rowstow::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
