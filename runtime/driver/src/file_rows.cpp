#include "file_rows.hpp"

#include "rowstow/runtime/internal/numbers.hpp"

namespace rowstow::driver {

using std::int64_t;

std::optional<LoadedRows::Row> FileRows::row(std::size_t table, int64_t index) const {
  const runtime::TensorEntry* tensor = weights_[table].rows;
  if (tensor == nullptr) return std::nullopt;
  std::vector<std::byte> stored(tensor->row_bytes);
  weights_.file().read(*tensor, index, 1, stored.data());
  std::vector<float> values(tables_[table].embedding_dim);
  row_decoder (*tensor)(stored.data(), std::ssize(values), 0, values);
  for (float& value : values) value = ops::rounded(value, tables_[table].data_type);
  return Row{{values.begin(), values.end()}};
}

void FileRows::restore(std::size_t table, ReferenceRemap& remap) const {
  if (weights_[table].map == nullptr) return;
  const Table& described = tables_[table];
  const RowMap order(RowOrder::kScrambled, described.num_embeddings, qualified_name(described));
  runtime::TensorRows map(weights_.file(), *weights_[table].map);
  for (int64_t id = 0; id < described.num_embeddings; ++id) {
    const auto in_bucket = static_cast<int>(map.integer(id) % described.pruning->bucket_rows);
    remap.restore(order.position_of(id), in_bucket, 0, 0);
  }
}

std::unordered_map<int64_t, int64_t> FileRows::restore(std::size_t index, const Table& /*table*/,
                                                       ReferenceKeys& keys) const {
  if (weights_[index].keys == nullptr) return {};
  std::unordered_map<int64_t, int64_t> rows;
  std::vector<runtime::StoredKey> owners;
  for (const int64_t key : weights_.read_keys(index)) {
    rows[key] = std::ssize(owners);
    owners.push_back({key, 0, 1});
  }
  keys.restore(owners, /*waits=*/false, /*keeps_rows=*/false);
  return rows;
}

}  // namespace rowstow::driver
