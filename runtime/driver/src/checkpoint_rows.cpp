#include "checkpoint_rows.hpp"

#include <fcntl.h>

#include <algorithm>

#include "rowstow/runtime/internal/numbers.hpp"
#include "rowstow/runtime/internal/shard_file.hpp"

namespace rowstow::driver {

using runtime::SavedShard;
using std::int64_t;

CheckpointRows::CheckpointRows(const Spec& spec, const std::filesystem::path& folder,
                               const LoadOptions& options)
    : manifest_(runtime::read_manifest(folder)),
      files_(folder / manifest_.generation),
      lock_(files_, runtime::GenerationLock::kRead) {
  for (const Table& table : spec.tables) {
    const std::string name = qualified_name(table);
    const auto saved = std::ranges::find(manifest_.tables, name, &runtime::SavedTable::name);
    const bool wanted = options.tables.empty() || std::ranges::count(options.tables, name) > 0;
    Loaded& loaded = tables_.emplace_back();
    if (!wanted || saved == manifest_.tables.end() || saved->size.columns != table.embedding_dim) {
      continue;
    }
    loaded = {&*saved, table.data_type,
              !options.weights_only && saved->optimizer == optimizer_of(spec, table).type};
  }
}

std::optional<CheckpointRows::Row> CheckpointRows::row(std::size_t table, int64_t index) const {
  const runtime::SavedTable* saved = tables_[table].saved;
  if (saved == nullptr || index >= saved->size.rows) return std::nullopt;
  const int64_t position =
      RowMap(saved->row_order, saved->size.rows, saved->name).position_of(index);
  Row row{std::vector<double>(saved->size.columns)};
  for (const SavedShard& shard : saved->shards) {
    if (position >= shard.offset.rows && position < shard.offset.rows + shard.size.rows) {
      read_columns(tables_[table], shard, position, row);
    }
  }
  return row;
}

void CheckpointRows::read_columns(const Loaded& table, const SavedShard& shard, int64_t position,
                                  Row& row) const {
  const runtime::ShardFileShape shape(runtime::row_tensors(*table.saved, shard), shard);
  runtime::File file(files_ / shard.file, O_RDONLY);
  const auto read = [&](int tensor) {
    const Bytes bytes = shape.row_bytes(tensor);
    std::vector<float> words((bytes + 3) / 4);
    file.read(words.data(), bytes,
              shard.header_bytes + shape.start(tensor) + (position - shard.offset.rows) * bytes);
    return words;
  };
  const int64_t columns = shard.size.columns;
  const std::vector<float> stored = read(2);
  for (int64_t i = 0; i < columns; ++i) {
    row.weights[shard.offset.columns + i] =
        ops::rounded(ops::load(stored.data(), table.saved->data_type, i), table.type);
  }

  if (!table.with_state || shape.row_bytes(1) == 0) return;
  const std::vector<float> state = read(1);
  const auto fill = [&](std::vector<double>& plane, int64_t from) {
    plane.resize(row.weights.size());
    std::copy_n(state.begin() + from, columns, plane.begin() + shard.offset.columns);
  };
  if (table.saved->optimizer == OptimizerType::kRowwiseAdagrad) {
    row.second = {state[0]};
  } else if (table.saved->optimizer == OptimizerType::kAdagrad) {
    fill(row.second, 0);
  } else {
    fill(row.first, 0);
    fill(row.second, columns);
  }
}

void CheckpointRows::restore(std::size_t table, ReferenceRemap& remap) const {
  const runtime::SavedTable* saved = tables_[table].saved;
  if (saved == nullptr || !saved->pruning) return;
  for (const SavedShard& part : saved->pruning->remaps) {
    runtime::ShardReader reader(files_, runtime::remap_tensors(*saved->pruning), part);
    runtime::Block block{};
    for (int64_t entry = 0; entry < part.size.rows; ++entry) {
      const int64_t i = entry % part.rows_per_block;
      if (i == 0) block = reader.read(entry / part.rows_per_block);
      remap.restore(
          part.offset.rows + entry, static_cast<const std::uint8_t*>(block[2])[i],
          static_cast<const std::uint32_t*>(block[1])[i],
          saved->pruning->has_scores ? static_cast<const std::uint64_t*>(block[0])[i] : 0);
    }
  }
}

std::unordered_map<int64_t, int64_t> CheckpointRows::restore(std::size_t index, const Table& table,
                                                             ReferenceKeys& keys) const {
  const runtime::SavedTable* saved = tables_[index].saved;
  if (saved == nullptr || !saved->hashing) return {};
  const int64_t rows = saved->size.rows;
  const bool keeps_rows =
      rows == table.num_embeddings && saved->hashing->bucket_rows == table.hashing->bucket_rows;
  const auto owners = runtime::read_keys(files_, saved->hashing->keys, 0, rows);
  keys.restore(owners, false, keeps_rows);
  keys.restore(runtime::read_keys(files_, saved->hashing->candidates, 0, rows), true, keeps_rows);
  std::unordered_map<int64_t, int64_t> saved_rows;
  for (int64_t row = 0; row < rows; ++row) {
    if (owners[row].count > 0) saved_rows[owners[row].key] = row;
  }
  return saved_rows;
}

}  // namespace rowstow::driver
