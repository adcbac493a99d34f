#include "row_io.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <numeric>

namespace rowstow::runtime {

using std::int64_t;

RowIo::RowIo(Context& context, const Shards& shards)
    : context_(context),
      shards_(shards),
      buffer_(context.arena.on_host<std::byte>(&TierBytes::workspace, kRowStagingBytes)),
      sum_(context.arena.on_device<std::uint64_t>(&TierBytes::workspace, 1)) {}

StagedRows RowIo::stage(int shard, int first_column, int columns, bool with_state) const {
  constexpr Bytes kAlignment = 16;
  const auto aligned = [](Bytes bytes) {
    return (bytes + kAlignment - 1) / kAlignment * kAlignment;
  };
  const ops::ShardView& view = shards_[shard];
  StagedRows staged{shard, first_column, columns, Bytes{columns} * size_of(view.type),
                    with_state ? state_floats(view.rule.type, columns) : 0};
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

void RowIo::check_rows(int table, std::span<const int64_t> ids, std::size_t values) const {
  const TableGrid& grid = context_.model.tables[table];
  const auto columns = static_cast<std::size_t>(grid.table->embedding_dim);
  if (values != ids.size() * columns) {
    throw InputError(fmt::format("{} rows of table {} are {} values, not {}", ids.size(), grid.name,
                                 ids.size() * columns, values));
  }
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] >= 0 && ids[i] < grid.table->num_embeddings) continue;
    throw InputError(fmt::format("ids[{}] is {}, but table {} has {} rows", i, ids[i], grid.name,
                                 grid.table->num_embeddings));
  }
}

template <class Move>
void RowIo::for_held_rows(int table, std::span<const int64_t> ids,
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
      const int64_t row = view.map.position_of(ids[index]) - view.first_row;
      if (row < 0 || row >= view.rows) continue;
      staged.rows[staged.count++] = row;
      listed.push_back(index);
      if (staged.count == staged.capacity) flush();
    }
    flush();
  }
}

void RowIo::read_rows(int table, std::span<const int64_t> ids, std::span<float> values) {
  check_rows(table, ids, values.size());
  std::vector<std::size_t> indices(ids.size());
  std::iota(indices.begin(), indices.end(), 0);
  for_held_rows(table, ids, indices, [&](const StagedRows& staged, const auto& listed) {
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
  check_rows(table, ids, values.size());
  // The last index of each id.
  std::vector<std::size_t> indices(ids.size());
  std::iota(indices.rbegin(), indices.rend(), 0);
  const auto id_at = [&](std::size_t index) { return ids[index]; };
  std::ranges::stable_sort(indices, {}, id_at);
  indices.erase(std::ranges::unique(indices, {}, id_at).begin(), indices.end());
  for_held_rows(table, ids, indices, [&](const StagedRows& staged, const auto& listed) {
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
    if (grid.replicated && context_.model.rank != 0) continue;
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
