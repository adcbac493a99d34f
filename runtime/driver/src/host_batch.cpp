#include "rowstow/driver/host_batch.hpp"

#include "shards.hpp"

namespace rowstow::driver {

float HostMatrix::get(std::size_t feature, std::int64_t row, std::int64_t column) const {
  const FeatureLayout& place = layout_->features[feature];
  return ops::load(&bytes_[place.offset + row * place.stride], place.data_type, column);
}

void HostMatrix::set(std::size_t feature, std::int64_t row, std::int64_t column, float value) {
  const FeatureLayout& place = layout_->features[feature];
  ops::store(&bytes_[place.offset + row * place.stride], place.data_type, column, value);
}

HostMatrix made_up_gradient(const BatchLayout& layout, std::uint64_t seed) {
  HostMatrix gradient(layout);
  for (std::size_t f = 0; f < layout.features.size(); ++f) {
    const FeatureLayout& feature = layout.features[f];
    const std::int64_t rows =
        feature.sequence ? layout.id_capacity[feature.table] : feature.samples;
    for (std::int64_t row = 0; row < rows; ++row) {
      const std::uint64_t key = ops::row_key(ops::mix(seed), row, static_cast<std::int64_t>(f));
      for (int column = 0; column < feature.columns; ++column) {
        const auto size = static_cast<float>(16 + ops::noise(key, column) % 49) / 64;
        gradient.set(f, row, column, (column + feature.table) % 3 == 0 ? -size : size);
      }
    }
  }
  return gradient;
}

void initial_row(const Table& table, const RuntimeOptions& options, std::int64_t id,
                 std::int64_t step, std::span<float> row) {
  std::vector<float> stored(row.size());
  const ops::ShardView shard{.home = {reinterpret_cast<std::byte*>(stored.data()), nullptr},
                             .table_key = runtime::table_key(qualified_name(table), options.seed),
                             .first_row = id,
                             .columns = static_cast<int>(row.size()),
                             .type = table.data_type};
  runtime::first_values_of(table, options).write(shard, 0, step, ops::OnlyLane{});
  for (std::size_t i = 0; i < row.size(); ++i) {
    row[i] = ops::load(stored.data(), table.data_type, static_cast<std::int64_t>(i));
  }
}

}  // namespace rowstow::driver
