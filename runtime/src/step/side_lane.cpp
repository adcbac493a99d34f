#include "step/side_lane.hpp"

#include <algorithm>
#include <numeric>

namespace rowstow::runtime {
namespace {

using std::int64_t;

/// Buffers are given up if, for this many updates, they were more than twice what was needed.
constexpr int kPatience = 256;

void raise(std::vector<int64_t>& most, const std::vector<int64_t>& values) {
  most.resize(values.size());
  std::ranges::transform(most, values, most.begin(), std::ranges::max);
}

int64_t total(const std::vector<int64_t>& values) {
  return std::reduce(values.begin(), values.end());
}

}  // namespace

SideLane::Buffers::Buffers(const Stages& base, const Spec& larger, const RemapTables& remaps)
    : context(base.context, larger),
      shards(context, &base.shards),
      stages{context, shards, base.id_map},
      slot(context, shards, remaps) {
  context.exchanger.finish(context.input_stream);
}

bool SideLane::holds(const Batch& batch) {
  const RankPlan& plan = context_.plan;
  const std::size_t features = plan.batch.features.size();
  needed_.assign(features + plan.tables.size(), 1);
  for (std::size_t f = 0; !batch.withheld && f < features; ++f) {
    needed_[f] = std::max<int64_t>(batch.features[f].samples(), 1);
    needed_[features + context_.routes.features[f].table] +=
        static_cast<int64_t>(batch.features[f].ids.size);
  }
  needed_ = context_.exchanger.max_over_ranks(std::move(needed_));
  raise(lately_, needed_);
  return buffers_ && std::ranges::equal(needed_, room_, std::less_equal());
}

void SideLane::rebuild() {
  const RankPlan& plan = context_.plan;
  const std::size_t features = plan.batch.features.size();
  std::vector<int64_t> room = room_;
  room.resize(needed_.size());
  for (std::size_t i = 0; i < room.size(); ++i) {
    // With some to spare, so that batches that grow slowly cause few rebuilds. Samples seldom
    // change, and spare ones cost time in every pass.
    const bool spare = i >= features || room[i] > 0;
    if (needed_[i] > room[i]) room[i] = needed_[i] + (spare ? needed_[i] / 4 : 0);
  }

  Spec larger = plan.spec;
  larger.training.id_headroom = 1;
  for (std::size_t t = 0; t < plan.tables.size(); ++t) {
    const TableGrid& grid = plan.tables[t];
    Table& table = larger.tables[grid.spec_index];
    const auto samples = room.begin() + grid.first_feature;
    const int64_t bags = std::reduce(samples, room.begin() + grid.end_feature);
    const double ids_per_bag =
        static_cast<double>(room[features + t] + 1) / static_cast<double>(bags);
    table.features = features_of(table);
    for (int f = 0; f < std::ssize(table.features); ++f) {
      table.features[f].batch_size = samples[f];
      table.features[f].pooling_factor = ids_per_bag;
    }
    if (worst_case_[t] || table.max_pooling_factor) table.max_pooling_factor = ids_per_bag;
  }

  drop();
  buffers_ = std::make_unique<Buffers>(base_, larger, remaps_);
  room_ = std::move(room);
  const MemoryBytes bytes = buffers_->context.arena.used();
  context_.counters.side_bytes = bytes.hbm.total() + bytes.host.total();
}

bool SideLane::is_wasteful() {
  if (!buffers_ || ++updates_ < kPatience) return false;
  const bool wasteful = total(room_) > 2 * total(lately_);
  lately_.clear();
  updates_ = 0;
  if (wasteful) worst_case_.assign(worst_case_.size(), false);
  return wasteful;
}

void SideLane::drop() {
  buffers_.reset();
  room_.clear();
  updates_ = 0;
  context_.counters.side_bytes = 0;
}

}  // namespace rowstow::runtime
