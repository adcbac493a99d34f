#include "rowstow/driver/host_batch.hpp"

#include "rowstow/runtime/internal/numbers.hpp"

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

}  // namespace rowstow::driver
