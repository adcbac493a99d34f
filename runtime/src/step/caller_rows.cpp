#include "step/caller_rows.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace rowstow::runtime {
namespace {

Bytes address_of(const void* data) { return reinterpret_cast<std::intptr_t>(data); }

}  // namespace

void CallerRows::check(const RankPlan& plan, const char* name) const {
  if (!by_feature) {
    if ((matrix != nullptr || plan.batch.output_bytes == 0) && address_of(matrix) % 16 == 0) return;
    throw InputError(fmt::format("the {} must be device memory aligned to 16 bytes", name));
  }
  if (features.size() != plan.batch.features.size()) {
    throw InputError(fmt::format("there are {} {}s for {} features", features.size(), name,
                                 plan.batch.features.size()));
  }
  for (std::size_t f = 0; f < features.size(); ++f) {
    const FeatureLayout& feature = plan.batch.features[f];
    const auto [data, stride] = features[f];
    if ((address_of(data) | stride) % size_of(feature.data_type) != 0 || stride < 0 ||
        stride > UINT32_MAX) {
      throw InputError(fmt::format(
          "the {} of feature {} must be aligned to its elements, with a stride of 0 to 4 GiB", name,
          feature.name));
    }
  }
}

bool CallerRows::aligned(const RankPlan& plan) const {
  for (const TableGrid& grid : plan.tables) {
    if (grid.sends_outputs() || grid.table->embedding_dim % 4 != 0) continue;
    for (int f = grid.first_feature; f < grid.end_feature; ++f) {
      const FeatureLayout& feature = plan.batch.features[f];
      const Bytes bits = by_feature ? address_of(features[f].data) | features[f].stride
                                    : feature.offset | feature.stride;
      if (bits % (4 * size_of(feature.data_type)) != 0) return false;
    }
  }
  return true;
}

void CallerRows::place(Context& context, const Slot& slot, ops::Rows absent, ops::Rows* rows,
                       std::uint8_t* present, Stream stream) const {
  using Op = ops::PlaceFeatures;
  const int count = slot.inputs.feature_count;
  if (!by_feature) {
    return context.launch(
        ops::PlaceInMatrix{{count}, slot.inputs, static_cast<std::byte*>(matrix), rows}, stream);
  }
  for (int first = 0; first < count; first += Op::kFeatures) {
    Op op{.grid = {std::min(count - first, Op::kFeatures)},
          .features = rows + first,
          .present = present != nullptr ? present + first : nullptr};
    for (int i = 0; i < op.grid.items; ++i) {
      const FeatureRows given = features.empty() ? FeatureRows{} : features[first + i];
      const ops::Rows listed{static_cast<std::byte*>(given.data),
                             static_cast<std::uint32_t>(given.stride), slot.output_rows[first + i]};
      op.listed[i] = listed.data != nullptr && listed.count > 0 ? listed : absent;
    }
    context.launch(op, stream);
  }
}

}  // namespace rowstow::runtime
