#pragma once

// Whole rows outside a step: first values, reading and writing, and the checksum.

#include <cmath>

#include "ops/cache.hpp"

namespace rowstow::ops {

/// What a row starts with: `shift + scale * x`, or zeros if it is padding, and its first state.
struct FirstValues {
  /// A normal x comes from 24 random bits, so it is never larger than this.
  static constexpr float kLargestNormal = 5.8F;
  bool is_normal;
  float shift, scale;

  /// Into its home. `step` is 0, or the one after which the row was reassigned.
  template <class Lane>
  ROWSTOW_HOST_DEVICE void write(const ShardView& shard, int64_t row, int64_t step,
                                 Lane lane) const {
    const uint64_t key = row_key(shard.table_key, shard.map.id_at(shard.first_row + row), -step);
    (row == shard.padding_row ? FirstValues{} : *this).fill(shard, shard.home, row, key, lane);
  }

  /// From a `row_key`.
  template <class Lane>
  ROWSTOW_HOST_DEVICE void fill(const ShardView& shard, RowStorage to, int64_t index, uint64_t key,
                                Lane lane) const {
    std::byte* weights = shard.weights_in(to, index);
    const DataType type = shard.type;
    const int columns = shard.columns;
    const int first_column = shard.first_column;
    for (int column = lane.index; column < columns; column += lane.count) {
      float x = unit(key, first_column + column);
      if (is_normal) {
        // Box and Muller.
        x = sqrtf(-2 * logarithm(1 - x)) * turn_cosine(unit(mix(key), first_column + column));
      }
      store(weights, type, column, shift + scale * x);
    }
    float* state = shard.state_in(to, index);
    const float first_state = shard.config.first_state;
    for (int i = lane.index; i < shard.state_floats; i += lane.count) state[i] = first_state;
  }

 private:
  ROWSTOW_HOST_DEVICE static float unit(uint64_t key, int column) {
    return static_cast<float>(static_cast<int32_t>(noise(key, column) >> 8)) * 0x1p-24F;
  }

  // Series, because the devices' own functions differ in the last places.

  /// Of a normal number: ln(m × 2^e) = 2 atanh((m - 1) / (m + 1)) + e ln 2, with m near 1.
  ROWSTOW_HOST_DEVICE static float logarithm(float value) {
    constexpr int32_t kRootOfHalf = 0x3F3504F3;
    const int32_t exponent = (same_bits<int32_t>(value) - kRootOfHalf) >> 23;
    const auto m = same_bits<float>(same_bits<int32_t>(value) - exponent * (1 << 23));
    const float s = (m - 1) / (m + 1);
    const float z = s * s;
    const float series = 1 + z * (1 / 3.0F + z * (1 / 5.0F + z * (1 / 7.0F + z * (1 / 9.0F))));
    return 2 * s * series + static_cast<float>(exponent) * 0.69314718F;
  }
  /// Of 0 to 1 turns, as the sine of an angle of at most a quarter turn.
  ROWSTOW_HOST_DEVICE static float turn_cosine(float turns) {
    const float x = 6.2831853F * (fabsf(turns - 0.5F) - 0.25F);
    const float z = x * x;
    const float tail = 1 - z * (1 / 42.0F) * (1 - z * (1 / 72.0F) * (1 - z * (1 / 110.0F)));
    return x * (1 - z * (1 / 6.0F) * (1 - z * (1 / 20.0F) * tail));
  }
};

/// By row of one shard.
struct Initialise {
  Grid grid;
  const ShardView* shard;
  FirstValues values;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t row, Lane lane) const {
    const FirstValues own = values;  // a copy, which the stores cannot alias
    own.write(*shard, row, 0, lane);
  }
};

/// By listed row: copies some columns of its true copy out, or into both of its copies.
struct TransferRows {
  Grid grid;
  const ShardView* shard;
  const int64_t* rows;
  /// Within the shard.
  int first_column, columns;
  /// Laid out as a shard of these columns would be. The state may be null.
  RowStorage staged;
  bool write;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t i, Lane lane) const {
    const int64_t line = find_line(*shard, rows[i]);
    if (line >= 0) transfer(shard->cache, line, i, lane);
    if (line < 0 || write) transfer(shard->home, rows[i], i, lane);
    if (write) shard->mark_changed(rows[i], lane);
  }

 private:
  template <class Lane>
  ROWSTOW_HOST_DEVICE void copy(void* ours, void* theirs, int bytes, Lane lane) const {
    copy_bytes(write ? ours : theirs, write ? theirs : ours, bytes, lane);
  }

  template <class Lane>
  ROWSTOW_HOST_DEVICE void transfer(RowStorage store, int64_t index, int64_t i, Lane lane) const {
    const int size = size_of(shard->type);
    copy(shard->weights_in(store, index) + first_column * size, staged.weights + i * columns * size,
         columns * size, lane);
    if (staged.state == nullptr) return;
    float* state = shard->state_in(store, index);
    if (shard->config.type == OptimizerType::kRowwiseAdagrad) {
      return copy(state, staged.state + i, 4, lane);
    }
    const int planes = shard->state_floats / shard->columns;
    for (int plane = 0; plane < planes; ++plane) {
      copy(state + plane * shard->columns + first_column,
           staged.state + (i * planes + plane) * columns, columns * 4, lane);
    }
  }
};

/// By batch of rows: adds up a hash of each (table, id, column, bits) in the home. Then by batch
/// of lines: replaces the terms of the rows whose true copy is cached.
struct Checksum {
  static constexpr int64_t kBatch = 256;
  Grid grid;
  const ShardView* shard;
  uint64_t name_key;
  bool lines;
  uint64_t* sum;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int, int64_t batch, Lane lane) const {
    const int64_t count = lines ? shard->set_count * kCacheWays : shard->rows;
    uint64_t part = 0;
    for (int64_t i = batch * kBatch; i < min(count, (batch + 1) * kBatch); ++i) {
      if (!lines) {
        part += hash(shard->home, i, i, lane);
      } else if (shard->line_uses[i].dirty()) {
        const int64_t row = row_in(*shard, i, shard->tags[i]);
        part += hash(shard->cache, i, row, lane) - hash(shard->home, row, row, lane);
      }
    }
    atomic_add(sum, part);
  }

 private:
  template <class Lane>
  ROWSTOW_HOST_DEVICE uint64_t hash(RowStorage store, int64_t index, int64_t row, Lane lane) const {
    const uint64_t key = row_key(name_key, shard->map.id_at(shard->first_row + row), 0);
    uint64_t part = 0;
    for (int column = lane.index; column < shard->columns; column += lane.count) {
      const auto bits =
          same_bits<uint32_t>(load(shard->weights_in(store, index), shard->type, column));
      part += mix(key ^ (static_cast<uint64_t>(shard->first_column + column) << 32 | bits));
    }
    return part;
  }
};

}  // namespace rowstow::ops
