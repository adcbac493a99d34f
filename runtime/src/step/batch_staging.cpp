#include "step/batch_staging.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>

namespace rowstow::runtime {
namespace {

/// The samples that a batch has of feature `f`.
std::int64_t samples_of(const RankPlan& plan, const Batch& batch, const TableGrid& grid, int f) {
  if (!batch.feature_samples.empty()) return batch.feature_samples[f];
  const std::vector<Feature>& listed = grid.table->features;
  const bool own_size = !listed.empty() && listed[f - grid.first_feature].batch_size.has_value();
  return batch.samples && !own_size ? *batch.samples : plan.batch.features[f].samples;
}

/// To two decimals, never below.
double rounded_up(double value) { return std::ceil(value * 100) / 100; }

std::pair<std::string, std::string> too_many_ids(const RankPlan& plan, const TableGrid& grid,
                                                 std::int64_t ids) {
  const auto count = static_cast<double>(ids);
  std::string hint = grid.table->max_pooling_factor
                         ? fmt::format("raise its max_pooling_factor to {} or more, and plan again",
                                       rounded_up(count / static_cast<double>(grid.layout->bags())))
                         : fmt::format("raise training.id_headroom to {} or more, and plan again",
                                       rounded_up(count / ids_per_rank(plan.spec, *grid.table)));
  return {fmt::format("table {} has {} ids, but its buffers hold {}", grid.name, ids,
                      grid.layout->id_capacity()),
          std::move(hint)};
}

std::pair<std::string, std::string> shard_full(const RankPlan& plan, const ops::Fault& fault) {
  const TableGrid& grid = plan.tables[fault.subject];
  const auto block = static_cast<int>(std::ranges::find(grid.row_starts, fault.position) -
                                      grid.row_starts.begin());
  const double expected = grid.layout->busiest_share(grid.split, grid.rows_of(block)) *
                          ids_per_rank(plan.spec, *grid.table) * plan.world_size;
  return {fmt::format("the shard of table {} from row {} got {} ids, but its buffers hold {}",
                      grid.name, fault.position, fault.value, grid.id_capacity_of(block)),
          fmt::format("the ids are more skewed than the table's `access` says: correct it, or "
                      "raise training.id_headroom to {} or more, and plan again",
                      rounded_up(static_cast<double>(fault.value) / expected))};
}

/// What is wrong, and a remedy.
std::pair<std::string, std::string> explain(const RankPlan& plan, const ops::Fault& fault) {
  using enum ops::FaultKind;
  if (fault.kind == kShardFull) return shard_full(plan, fault);
  if (fault.kind == kWithheld) return {"its input was refused", "see that rank's own error"};
  if (fault.kind == kTooLarge) {
    return {"it has more samples or ids than the buffers hold", "hand it over with prepend"};
  }
  const FeatureLayout& feature = plan.batch.features[fault.subject];
  const TableGrid& grid = *std::ranges::find(plan.tables, feature.table, &TableGrid::spec_index);
  const char* const layout = "offsets start at 0, never decrease, and end at the number of ids";
  switch (fault.kind) {
    case kFeatureBounds:
      return {fmt::format("the offsets of feature {} do not span its ids", feature.name), layout};
    case kFirstOffset: return {fmt::format("offsets[0] is {}", fault.value), layout};
    case kOffsetsDecrease:
      return {fmt::format("offsets[{}] is {}, less than the one before it, in feature {}",
                          fault.position, fault.value, feature.name),
              layout};
    case kLastOffset:
      return {fmt::format("the last offset is {}, which is not the number of ids", fault.value),
              layout};
    case kTooManyIds: return too_many_ids(plan, grid, fault.value);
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

void check_features(const Context& context, const Batch& batch) {
  const std::vector<FeatureLayout>& features = context.plan.batch.features;
  if (batch.features.size() != features.size()) {
    throw InputError(fmt::format("the batch has {} features, and the spec {}",
                                 batch.features.size(), features.size()));
  }
  if (batch.ids.size + batch.offsets.size + batch.weights.size() + batch.scores.size() +
              batch.feature_samples.size() >
          0 ||
      batch.samples) {
    throw InputError("the batch is given both by feature and in joint arrays");
  }
  if (!batch.on_device && !context.device.is_host()) {
    throw InputError("a batch that is given by feature must be in the GPU's memory");
  }
  for (std::size_t f = 0; f < features.size(); ++f) {
    const FeatureIds& given = batch.features[f];
    const Table& table = context.plan.spec.tables[features[f].table];
    const auto require = [&](bool sound, const char* problem) {
      if (!sound) throw InputError(fmt::format("feature {} has {}", features[f].name, problem));
    };
    for (const Indices& array : {given.ids, given.offsets}) {
      require(array.size == 0 || array.data != nullptr, "a null array");
    }
    require(given.samples() > 0 || given.ids.size == 0, "ids, but no samples");
    require(given.weights == nullptr || table.weighted, "weights, but its table is not weighted");
    require(given.scores == nullptr || (table.pruning && table.pruning->has_scores()),
            "scores, but its table keeps none");
  }
}

bool batch_fits(const RankPlan& plan, const Batch& batch) {
  for (const TableGrid& grid : plan.tables) {
    std::int64_t ids = 0;
    for (int f = grid.first_feature; f < grid.end_feature; ++f) {
      if (batch.features[f].samples() > plan.batch.features[f].samples) return false;
      ids += static_cast<std::int64_t>(batch.features[f].ids.size);
    }
    if (ids > grid.layout->id_capacity()) return false;
  }
  return true;
}

void publish_bags(Context& context, Slot& slot) {
  context.copy_array(slot.given.bags, slot.staged.bags, std::ssize(slot.output_rows) + 1,
                     context.input_stream);
}

/// A batch with a known fault is taken as one without samples.
void take_features(Context& context, const Batch& batch, Slot& slot, Stream caller) {
  using Op = ops::Concatenate;
  const RankPlan& plan = context.plan;
  ops::Inputs& in = slot.inputs;
  in.known_fault = batch.withheld             ? ops::FaultKind::kWithheld
                   : !batch_fits(plan, batch) ? ops::FaultKind::kTooLarge
                                              : ops::FaultKind::kNone;
  const bool scored = std::ranges::any_of(
      batch.features, [](const FeatureIds& given) { return given.scores != nullptr; });
  Op op{.ids = slot.given.ids,
        .offsets = slot.given.offsets,
        .weights = slot.given.weights,
        .scores = scored ? slot.given.scores : nullptr};
  std::uint32_t* bags = slot.staged.bags;
  std::uint32_t ids = bags[0] = 0;
  for (int first = 0; first < std::ssize(slot.output_rows); first += Op::kFeatures) {
    const int left = static_cast<int>(slot.output_rows.size()) - first;
    op.grid = {1, std::min(left, Op::kFeatures), 32};
    for (int f = first; f < first + op.grid.groups; ++f) {
      const FeatureIds given =
          in.known_fault == ops::FaultKind::kNone ? batch.features[f] : FeatureIds{};
      const auto count = static_cast<std::uint32_t>(given.ids.size);
      const auto samples = static_cast<std::uint32_t>(given.samples());
      op.listed[f - first] = {
          {given.ids.data, given.ids.width == 8},
          {given.offsets.size > 0 ? given.offsets.data : nullptr, given.offsets.width == 8},
          given.weights,
          given.scores,
          given.first_offset,
          ids,
          count,
          bags[f],
          samples,
          context.routes.features[f].score,
          f + 1 == first + left};
      op.grid.items = std::max<std::int64_t>(
          op.grid.items, (std::max(count, samples) + Op::kChunk - 1) / Op::kChunk);
      slot.output_rows[f] = plan.batch.features[f].sequence ? count : samples;
      ids += count;
      bags[f + 1] = bags[f] + samples;
    }
    context.launch(op, caller);
  }
  publish_bags(context, slot);
  in.id_count = ids;
  in.ids = {op.ids, true};
  in.given_offsets = {op.offsets, true};
  in.weights = op.weights;
  in.scores = op.scores;
}

void take_arrays(Context& context, const Batch& batch, Slot& slot, Stream caller) {
  const RankPlan& plan = context.plan;
  Device& device = context.device;
  slot.staged.bags[0] = 0;
  for (const TableGrid& grid : plan.tables) {
    for (int f = grid.first_feature; f < grid.end_feature; ++f) {
      slot.staged.bags[f + 1] =
          slot.staged.bags[f] + static_cast<std::uint32_t>(samples_of(plan, batch, grid, f));
    }
  }
  publish_bags(context, slot);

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
  const auto ids = static_cast<Bytes>(std::min<std::size_t>(batch.ids.size, plan.id_capacity));
  const auto offsets = static_cast<Bytes>(batch.offsets.size);
  ops::Inputs& in = slot.inputs;
  in.known_fault = ops::FaultKind::kNone;
  in.id_count = static_cast<std::int64_t>(batch.ids.size);
  in.ids = {take(batch.ids.data, ids * batch.ids.width, slot.staged.ids, slot.given.ids),
            batch.ids.width == 8};
  in.given_offsets = {take(batch.offsets.data, offsets * batch.offsets.width, slot.staged.offsets,
                           slot.given.offsets),
                      batch.offsets.width == 8};
  in.weights = static_cast<const float*>(take(batch.weights.data(), plan.weighted ? ids * 4 : 0,
                                              slot.staged.weights, slot.given.weights));
  in.scores = batch.scores.empty()
                  ? nullptr
                  : static_cast<const float*>(
                        take(batch.scores.data(), ids * 4, slot.staged.scores, slot.given.scores));
}

}  // namespace

void check_batch(const Context& context, const Batch& batch) {
  if (batch.withheld) return;
  if (!batch.features.empty()) return check_features(context, batch);
  const RankPlan& plan = context.plan;
  const std::size_t features = plan.batch.features.size();
  if (!batch.feature_samples.empty() &&
      (batch.feature_samples.size() != features || batch.samples)) {
    throw InputError(fmt::format(
        "feature_samples must have one entry for each of the {} features, and excludes samples",
        features));
  }
  std::size_t bags = 0;
  for (const TableGrid& grid : plan.tables) {
    for (int f = grid.first_feature; f < grid.end_feature; ++f) {
      const std::int64_t samples = samples_of(plan, batch, grid, f);
      const FeatureLayout& feature = plan.batch.features[f];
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
  if (batch.weights.size() != (plan.weighted ? batch.ids.size : 0)) {
    throw InputError(
        fmt::format("the batch has {} weights for {} ids", batch.weights.size(), batch.ids.size),
        plan.weighted ? "a table is weighted, so give a weight for every id"
                      : "set `weighted` on the tables that take weights");
  }
  if (!batch.scores.empty() && (!plan.scored || batch.scores.size() != batch.ids.size)) {
    throw InputError(
        fmt::format("the batch has {} scores for {} ids", batch.scores.size(), batch.ids.size),
        plan.scored ? "give a score for every id, or none"
                    : "set pruning.keep_scores on the tables that take scores");
  }
}

void take_batch(Context& context, const Batch& batch, Slot& slot, Stream caller) {
  slot.training = batch.training;
  slot.admits = batch.training && !batch.repeats;
  slot.mapped = false;
  slot.looked_up = slot.updated = slot.repeated = slot.scaled = false;
  const bool by_feature = slot.inputs.by_feature = batch.withheld || !batch.features.empty();
  (by_feature ? take_features : take_arrays)(context, batch, slot, caller);
  if (!batch.on_device && !by_feature) return;
  context.device.record(slot.copied, caller);
  context.device.wait(context.input_stream, slot.copied);
}

BatchError describe_fault(const RankPlan& plan, const ops::Fault& fault, int rank,
                          std::int64_t batch, std::int64_t step) {
  using enum ops::FaultKind;
  const auto [problem, hint] = explain(plan, fault);
  const std::string where = plan.world_size > 1 ? fmt::format(" on rank {}", rank) : "";
  return {fmt::format("batch {}{}: {}; the last step applied is {}", batch, where, problem, step),
          hint, batch, step,
          fault.kind == kTooLarge || fault.kind == kTooManyIds || fault.kind == kShardFull};
}

}  // namespace rowstow::runtime
