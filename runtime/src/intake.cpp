#include "intake.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>

namespace rowstow::runtime {
namespace {

/// The samples that a batch has of feature `f`.
std::int64_t samples_of(const Model& model, const Batch& batch, const TableGrid& grid, int f) {
  if (!batch.feature_samples.empty()) return batch.feature_samples[f];
  const std::vector<Feature>& listed = grid.table->features;
  const bool own_size = !listed.empty() && listed[f - grid.first_feature].batch_size.has_value();
  return batch.samples && !own_size ? *batch.samples : model.batch.features[f].samples;
}

/// To two decimals, never below.
double rounded_up(double value) { return std::ceil(value * 100) / 100; }

std::pair<std::string, std::string> too_many_ids(const Model& model, const TableGrid& grid,
                                                 std::int64_t ids) {
  const auto count = static_cast<double>(ids);
  std::string hint = grid.table->max_pooling_factor
                         ? fmt::format("raise its max_pooling_factor to {} or more, and plan again",
                                       rounded_up(count / static_cast<double>(grid.layout->bags())))
                         : fmt::format("raise training.id_headroom to {} or more, and plan again",
                                       rounded_up(count / ids_per_rank(model.spec, *grid.table)));
  return {fmt::format("table {} has {} ids, but its buffers hold {}", grid.name, ids,
                      grid.layout->id_capacity()),
          std::move(hint)};
}

std::pair<std::string, std::string> shard_full(const Model& model, const ops::Fault& fault) {
  const TableGrid& grid = model.tables[fault.subject];
  const auto block = static_cast<int>(std::ranges::find(grid.row_starts, fault.position) -
                                      grid.row_starts.begin());
  const double expected = grid.layout->busiest_share(grid.split, grid.rows_of(block)) *
                          ids_per_rank(model.spec, *grid.table) * model.world_size;
  return {fmt::format("the shard of table {} from row {} got {} ids, but its buffers hold {}",
                      grid.name, fault.position, fault.value, grid.id_capacity_of(block)),
          fmt::format("the ids are more skewed than the table's `access` says: correct it, or "
                      "raise training.id_headroom to {} or more, and plan again",
                      rounded_up(static_cast<double>(fault.value) / expected))};
}

/// What is wrong, and a remedy.
std::pair<std::string, std::string> explain(const Model& model, const ops::Fault& fault) {
  using enum ops::FaultKind;
  if (fault.kind == kShardFull) return shard_full(model, fault);
  const FeatureLayout& feature = model.batch.features[fault.subject];
  const TableGrid& grid = *std::ranges::find(model.tables, feature.table, &TableGrid::spec_index);
  const char* const layout = "offsets start at 0, never decrease, and end at the number of ids";
  switch (fault.kind) {
    case kFirstOffset: return {fmt::format("offsets[0] is {}", fault.value), layout};
    case kOffsetsDecrease:
      return {fmt::format("offsets[{}] is {}, less than the one before it, in feature {}",
                          fault.position, fault.value, feature.name),
              layout};
    case kLastOffset:
      return {fmt::format("the last offset is {}, which is not the number of ids", fault.value),
              layout};
    case kTooManyIds: return too_many_ids(model, grid, fault.value);
    case kBadScore:
      return {fmt::format("scores[{}] is {}, in feature {} of table {}", fault.position,
                          ops::same_bits<float>(static_cast<std::uint32_t>(fault.value)),
                          feature.name, grid.name),
              fmt::format("a score must be from 0 to {}", kLargestScore)};
    default:
      return {fmt::format("ids[{}] is {}, but table {} (feature {}) has {} rows", fault.position,
                          fault.value, grid.name, feature.name, grid.table->num_embeddings),
              "map ids into the table, or set bad_ids to skip them"};
  }
}

}  // namespace

void check_batch(const Model& model, const Batch& batch) {
  const std::size_t features = model.batch.features.size();
  if (!batch.feature_samples.empty() &&
      (batch.feature_samples.size() != features || batch.samples)) {
    throw InputError(fmt::format(
        "feature_samples must have one entry for each of the {} features, and excludes samples",
        features));
  }
  std::size_t bags = 0;
  for (const TableGrid& grid : model.tables) {
    for (int f = grid.first_feature; f < grid.end_feature; ++f) {
      const std::int64_t samples = samples_of(model, batch, grid, f);
      const FeatureLayout& feature = model.batch.features[f];
      if (samples < 0 || samples > feature.samples) {
        throw InputError(fmt::format("the batch has {} samples of feature {}, and may have 0 to {}",
                                     samples, feature.name, feature.samples));
      }
      bags += static_cast<std::size_t>(samples);
    }
  }
  if (batch.offsets.size != bags + 1 || batch.offsets.data == nullptr) {
    throw InputError(fmt::format("the batch has {} offsets, but its {} bags need {}",
                                 batch.offsets.size, bags, bags + 1),
                     "give one offset per feature and sample, and one more; set `samples` if the "
                     "batch is short");
  }
  if (batch.ids.size > 0 && batch.ids.data == nullptr) throw InputError("the batch's ids are null");
  if (batch.weights.size() != (model.weighted ? batch.ids.size : 0)) {
    throw InputError(
        fmt::format("the batch has {} weights for {} ids", batch.weights.size(), batch.ids.size),
        model.weighted ? "a table is weighted, so give a weight for every id"
                       : "set `weighted` on the tables that take weights");
  }
  if (!batch.scores.empty() && (!model.scored || batch.scores.size() != batch.ids.size)) {
    throw InputError(
        fmt::format("the batch has {} scores for {} ids", batch.scores.size(), batch.ids.size),
        model.scored ? "give a score for every id, or none"
                     : "set pruning.keep_scores on the tables that take scores");
  }
}

void take_batch(Context& context, const Batch& batch, Slot& slot, Stream caller) {
  const Model& model = context.model;
  Device& device = context.device;
  slot.staged.bags[0] = 0;
  for (const TableGrid& grid : model.tables) {
    for (int f = grid.first_feature; f < grid.end_feature; ++f) {
      slot.staged.bags[f + 1] =
          slot.staged.bags[f] + static_cast<std::uint32_t>(samples_of(model, batch, grid, f));
    }
  }
  context.copy_array(slot.given.bags, slot.staged.bags, std::ssize(model.batch.features) + 1,
                     context.input_stream);

  const auto take = [&](const void* from, Bytes bytes, void* staged, void* given) -> const void* {
    // The CPU has finished with the arrays when the call returns.
    if (device.is_host() || bytes == 0) return from;
    if (batch.on_device) {
      device.copy_async(given, from, bytes, caller);
    } else {
      std::memcpy(staged, from, bytes);
      device.copy_async(given, staged, bytes, context.input_stream);
    }
    return given;
  };
  // Ids past the buffers are never read: the offsets show that some table has too many.
  const auto ids = static_cast<Bytes>(std::min<std::size_t>(batch.ids.size, model.id_capacity));
  const auto offsets = static_cast<Bytes>(batch.offsets.size);
  ops::Inputs& in = slot.inputs;
  in.id_count = static_cast<std::int64_t>(batch.ids.size);
  in.ids = {take(batch.ids.data, ids * batch.ids.width, slot.staged.ids, slot.given.ids),
            batch.ids.width == 8};
  in.given_offsets = {take(batch.offsets.data, offsets * batch.offsets.width, slot.staged.offsets,
                           slot.given.offsets),
                      batch.offsets.width == 8};
  in.weights = static_cast<const float*>(take(batch.weights.data(), model.weighted ? ids * 4 : 0,
                                              slot.staged.weights, slot.given.weights));
  in.scores = batch.scores.empty()
                  ? nullptr
                  : static_cast<const float*>(
                        take(batch.scores.data(), ids * 4, slot.staged.scores, slot.given.scores));
  if (!batch.on_device) return;
  device.record(slot.copied, caller);
  device.wait(context.input_stream, slot.copied);
}

BatchError describe_fault(const Model& model, const ops::Fault& fault, int rank, std::int64_t batch,
                          std::int64_t step) {
  const auto [problem, hint] = explain(model, fault);
  const std::string where = model.world_size > 1 ? fmt::format(" on rank {}", rank) : "";
  return {fmt::format("batch {}{}: {}; the last step applied is {}", batch, where, problem, step),
          hint, batch, step};
}

}  // namespace rowstow::runtime
