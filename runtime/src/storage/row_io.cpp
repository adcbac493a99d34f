#include "storage/row_io.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <numeric>

namespace rowstow::runtime {

using std::int64_t;

void check_finite(std::span<const float> row, DataType type, int64_t index,
                  const std::string& table) {
  for (const float value : row) {
    if (ops::within(ops::rounded(value, type))) continue;
    throw InputError(fmt::format("row {} of table {} holds {}, which is not finite in {}", index,
                                 table, value, name_of(type)));
  }
}

RowIo::RowIo(Context& context, const Shards& shards, const RemapTables& remaps, KeyIo& keys)
    : context_(context),
      shards_(shards),
      remaps_(remaps),
      keys_(keys),
      buffer_(context.arena.on_host<std::byte>(&TierBytes::workspace, kRowStagingBytes)),
      sum_(context.arena.on_device<std::uint64_t>(&TierBytes::workspace, 1)) {}

StagedRows RowIo::stage(int shard, int first_column, int columns, bool with_state) const {
  constexpr Bytes kAlignment = 16;
  const auto aligned = [](Bytes bytes) {
    return (bytes + kAlignment - 1) / kAlignment * kAlignment;
  };
  const ops::ShardView& view = shards_[shard];
  StagedRows staged{shard, first_column, columns, Bytes{columns} * size_of(view.type),
                    with_state ? state_floats(view.config.type, columns) : 0};
  staged.capacity =
      (kRowStagingBytes - 2 * kAlignment) / (8 + staged.row_bytes + 4 * staged.state_floats);
  staged.rows = reinterpret_cast<int64_t*>(buffer_);
  staged.values.weights = buffer_ + aligned(8 * staged.capacity);
  if (staged.state_floats > 0) {
    staged.values.state = reinterpret_cast<float*>(staged.values.weights +
                                                   aligned(staged.capacity * staged.row_bytes));
  }
  return staged;
}

void RowIo::transfer(const StagedRows& staged, bool write) {
  context_.launch(ops::TransferRows{{staged.count, 1, (staged.columns + 3) / 4},
                                    shards_.on_device() + staged.shard,
                                    staged.rows,
                                    staged.first_column,
                                    staged.columns,
                                    staged.values,
                                    write},
                  context_.input_stream);
  context_.exchanger.finish(context_.input_stream);
}

void RowIo::read(const StagedRows& staged) { transfer(staged, false); }
void RowIo::write(const StagedRows& staged) { transfer(staged, true); }

StagedRemap RowIo::stage_remap(int64_t count) const {
  return {count, reinterpret_cast<std::uint64_t*>(buffer_),
          reinterpret_cast<std::uint32_t*>(buffer_ + 8 * StagedRemap::kCapacity),
          reinterpret_cast<std::uint8_t*>(buffer_ + 12 * StagedRemap::kCapacity)};
}

StagedRemap RowIo::read_remap(int shard, int64_t first) {
  const ops::RemapTable& remap = remaps_[shard];
  const StagedRemap staged = stage_remap(std::min(remap.positions - first, StagedRemap::kCapacity));
  Stream stream = context_.input_stream;
  if (remap.scores != nullptr) {
    context_.copy_array(staged.scores, remap.scores + first, staged.count, stream);
  }
  context_.copy_array(staged.utilities, remap.utilities + first, staged.count, stream);
  context_.copy_array(staged.map, remap.map + first, staged.count, stream);
  context_.exchanger.finish(stream);
  return staged;
}

void RowIo::write_remap(int shard, int64_t first, const StagedRemap& staged) {
  const ops::RemapTable& remap = remaps_[shard];
  Stream stream = context_.input_stream;
  if (remap.scores != nullptr) {
    context_.copy_array(remap.scores + first, staged.scores, staged.count, stream);
  }
  context_.copy_array(remap.utilities + first, staged.utilities, staged.count, stream);
  context_.copy_array(remap.map + first, staged.map, staged.count, stream);
  context_.exchanger.finish(stream);
}

void RowIo::check_values(int table, std::size_t ids, std::size_t values) const {
  const TableGrid& grid = context_.plan.tables[table];
  const auto columns = static_cast<std::size_t>(grid.table->embedding_dim);
  if (values == ids * columns) return;
  throw InputError(fmt::format("{} rows of table {} are {} values, not {}", ids, grid.name,
                               ids * columns, values));
}

std::vector<int64_t> RowIo::rows_of(int table, std::span<const int64_t> ids) {
  std::vector<int64_t> rows = locate(table, ids);
  std::ranges::replace(rows, kRowless, -1);
  return rows;
}

std::vector<int64_t> RowIo::locate(int table, std::span<const int64_t> ids) {
  const TableGrid& grid = context_.plan.tables[table];
  const bool hashed = grid.table->hashing.has_value();
  std::vector<int64_t> positions(ids.size()), rows(ids.size(), -1);
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (!hashed && (ids[i] < 0 || ids[i] >= grid.table->num_embeddings)) {
      throw InputError(fmt::format("ids[{}] is {}, but table {} has {} rows", i, ids[i], grid.name,
                                   grid.table->num_embeddings));
    }
    positions[i] = ops::Inputs::position_of(context_.routes.tables[table], ids[i]);
  }
  auto* listed = reinterpret_cast<int64_t*>(buffer_);
  for (int shard = 0; shard < shards_.count(); ++shard) {
    const ShardId id = context_.plan.local_shards()[shard];
    if (id.table != table) continue;
    const int64_t first = grid.first_position(id.block);
    const int64_t end = grid.first_position(id.block + 1);
    for (std::size_t next = 0; next < ids.size();) {
      std::vector<std::size_t> indices;
      for (; next < ids.size() && indices.size() < kRowStagingBytes / 8; ++next) {
        if (positions[next] < first || positions[next] >= end) continue;
        listed[indices.size()] = hashed ? ids[next] : positions[next] - first;
        indices.push_back(next);
      }
      if (grid.table->pruning) {
        context_.launch(
            ops::MapPositions{{std::ssize(indices)}, remaps_.on_device() + shard, listed},
            context_.input_stream);
        context_.exchanger.finish(context_.input_stream);
      }
      if (hashed) keys_.find(shard, {listed, indices.size()});
      for (std::size_t i = 0; i < indices.size(); ++i) {
        rows[indices[i]] = listed[i] < 0 ? kRowless : shards_[shard].first_row + listed[i];
      }
    }
  }
  return rows;
}

template <class Move>
void RowIo::for_held_rows(int table, std::span<const int64_t> rows,
                          std::span<const std::size_t> indices, Move move) {
  for (int shard = 0; shard < shards_.count(); ++shard) {
    const ops::ShardView& view = shards_[shard];
    if (view.table != table) continue;
    StagedRows staged = stage(shard, 0, view.columns, /*with_state=*/false);
    std::vector<std::size_t> listed;
    const auto flush = [&] {
      if (staged.count > 0) move(staged, listed);
      staged.count = 0;
      listed.clear();
    };
    for (const std::size_t index : indices) {
      const int64_t row = rows[index] - view.first_row;
      if (row < 0 || row >= view.rows) continue;
      staged.rows[staged.count++] = row;
      listed.push_back(index);
      if (staged.count == staged.capacity) flush();
    }
    flush();
  }
}

void RowIo::read_rows(int table, std::span<const int64_t> ids, std::span<float> values) {
  check_values(table, ids.size(), values.size());
  const std::vector<int64_t> rows = locate(table, ids);
  const std::size_t columns = context_.plan.tables[table].table->embedding_dim;
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (rows[i] == kRowless) std::ranges::fill(values.subspan(i * columns, columns), 0);
  }
  std::vector<std::size_t> indices(ids.size());
  std::iota(indices.begin(), indices.end(), 0);
  for_held_rows(table, rows, indices, [&](const StagedRows& staged, const auto& listed) {
    read(staged);
    const ops::ShardView& view = shards_[staged.shard];
    for (int64_t i = 0; i < staged.count; ++i) {
      float* row = &values[listed[i] * view.table_columns + view.first_column];
      for (int column = 0; column < view.columns; ++column) {
        row[column] = ops::load(staged.values.weights, view.type, i * view.columns + column);
      }
    }
  });
}

void RowIo::write_rows(int table, std::span<const int64_t> ids, std::span<const float> values) {
  check_values(table, ids.size(), values.size());
  const std::vector<int64_t> rows = locate(table, ids);
  const TableGrid& grid = context_.plan.tables[table];
  if (const auto rowless = std::ranges::find(rows, kRowless); rowless != rows.end()) {
    throw InputError(fmt::format("key {} has no row in table {}, so its weights would be lost",
                                 ids[rowless - rows.begin()], grid.name),
                     "give the table its keys first, with set_keys");
  }
  // The last index of each row.
  std::vector<std::size_t> indices(ids.size());
  std::iota(indices.rbegin(), indices.rend(), 0);
  const auto row_at = [&](std::size_t index) { return rows[index]; };
  std::ranges::stable_sort(indices, {}, row_at);
  const auto same_row = [&](auto one, auto other) { return row_at(one) == row_at(other); };
  const auto shared = std::ranges::adjacent_find(indices, [&](auto one, auto other) {
    return same_row(one, other) && rows[one] >= 0 && ids[one] != ids[other];
  });
  if (shared != indices.end()) {
    throw InputError(fmt::format("ids {} and {} of table {} share one row, so one would be lost",
                                 ids[shared[1]], ids[shared[0]], grid.name),
                     "write one id for each row that rows_of gives, or load a checkpoint");
  }
  for_held_rows(table, rows, indices, [&](const StagedRows& staged, const auto& listed) {
    const ops::ShardView& view = shards_[staged.shard];
    for (const std::size_t i : listed) {
      check_finite(values.subspan(i * view.table_columns + view.first_column, view.columns),
                   view.type, ids[i], grid.name);
    }
  });
  indices.erase(std::unique(indices.begin(), indices.end(), same_row), indices.end());
  for_held_rows(table, rows, indices, [&](const StagedRows& staged, const auto& listed) {
    const ops::ShardView& view = shards_[staged.shard];
    for (int64_t i = 0; i < staged.count; ++i) {
      const float* row = &values[listed[i] * view.table_columns + view.first_column];
      for (int column = 0; column < view.columns; ++column) {
        ops::store(staged.values.weights, view.type, i * view.columns + column, row[column]);
      }
    }
    write(staged);
  });
}

std::uint64_t RowIo::checksum() {
  Stream stream = context_.input_stream;
  context_.device.zero_async(sum_, sizeof *sum_, stream);
  for (int shard = 0; shard < shards_.count(); ++shard) {
    const ops::ShardView& view = shards_[shard];
    const TableGrid& grid = shards_.table_of(shard);
    if (grid.replicated && context_.plan.rank != 0) continue;
    for (const bool lines : {false, true}) {
      const int64_t count = lines ? view.set_count * kCacheWays : view.rows;
      const int64_t batches = (count + ops::Checksum::kBatch - 1) / ops::Checksum::kBatch;
      context_.launch(ops::Checksum{{batches, 1, view.columns},
                                    shards_.on_device() + shard,
                                    hash_of(grid.name),
                                    lines,
                                    sum_},
                      stream);
    }
  }
  std::uint64_t sum = 0;
  context_.device.copy_async(buffer_, sum_, sizeof sum, stream);
  context_.exchanger.finish(stream);
  std::memcpy(&sum, buffer_, sizeof sum);
  return sum;
}

}  // namespace rowstow::runtime
