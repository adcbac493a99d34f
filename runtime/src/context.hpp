#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

#include "exchange/exchanger.hpp"
#include "memory/arena.hpp"
#include "ops/operation.hpp"
#include "rowstow/runtime/counters.hpp"
#include "rowstow/runtime/internal/hash.hpp"
#include "rowstow/runtime/options.hpp"
#include "sharding/exchange_plan.hpp"
#include "sharding/rank_plan.hpp"

namespace rowstow::runtime {

std::shared_ptr<Device> default_device_for(const Spec& spec);

/// What all parts of one rank's runtime share.
struct Context {
  /// Exchanges nothing, so it may fail on one rank alone.
  Context(const Spec& spec, const Plan& placement, RuntimeOptions settings);
  /// For the same tables with larger batches. It has buffers for one of them, and shares all else.
  Context(const Context& base, const Spec& larger);
  ~Context();

  template <class Op>
  void launch(const Op& op, Stream stream) {
    if constexpr (requires { op.grid; }) {
      if (op.grid.items == 0 || op.grid.groups == 0) return;
    }
    device.launch_async({op}, stream);
  }

  /// Launches each level that a tree over some of these ids can have: see ops/groups.hpp.
  template <class Op>
  void launch_levels(Op op, std::int64_t ids, int lanes, Stream stream) {
    op.grid = {(ids + kGradientGroup - 1) / kGradientGroup, 1, lanes};
    const std::int64_t terms = std::min(ids, plan.max_table_ids);
    for (op.level = 0; ops::has_level(terms, op.level); ++op.level) launch(op, stream);
  }

  /// Whether a pooled id may count for other than 1.
  bool scales_ids() const {
    return plan.weighted || std::ranges::any_of(routes.features, &ops::FeatureView::mean);
  }

  /// A copy in device memory, made on the input stream.
  template <class Value>
  Value* upload(const std::vector<Value>& values) {
    auto* copy = arena.on_device<Value>(&TierBytes::workspace, std::ssize(values));
    copy_array(copy, values.data(), std::ssize(values), input_stream);
    exchanger.finish(input_stream);
    return copy;
  }
  template <class Value>
  Value* zeroed(Item item, std::int64_t count) {
    auto* array = arena.on_device<Value>(item, count);
    if (count > 0) device.zero_async(array, count * Bytes{sizeof(Value)}, input_stream);
    return array;
  }
  template <class Value>
  void copy_array(Value* to, const Value* from, std::int64_t count, Stream stream) {
    if (count > 0) device.copy_async(to, from, count * Bytes{sizeof(Value)}, stream);
  }

  /// If stages are timed, waits for the stream and starts the clock.
  void start_timing(Stream stream);
  /// If stages are timed, waits for the stream, and charges the time since the last call.
  void end_stage(Stage stage, Stream stream);

  /// What a rank has only once.
  struct Unique {
    Unique(Device& device, Collectives* collectives, Arena& arena, int host_size)
        : exchanger(device, collectives, arena, host_size),
          input_stream(make_stream(device)),
          fetch_stream(make_stream(device)) {}

    Exchanger exchanger;
    OwnedStream input_stream, fetch_stream;
    Counters counters;
  };

  RuntimeOptions options;
  Device& device;
  std::shared_ptr<const Plan> placement;
  RankPlan plan;
  ExchangePlan routes;
  Arena arena;
  std::shared_ptr<Unique> unique;
  Exchanger& exchanger = unique->exchanger;
  /// Copies, routes and de-duplicates batches, and moves rows outside a step.
  Stream input_stream = unique->input_stream;
  Stream fetch_stream = unique->fetch_stream;
  Counters& counters = unique->counters;
  /// By table of the plan: this rank's bags in the batches that the counters cover.
  std::vector<std::int64_t> bags_seen;
  /// By table of the plan, over the same batches: this rank's part in the sums over all ranks, and
  /// over all link domains, of their distinct rows.
  std::vector<std::int64_t> distinct_in_ranks, distinct_in_domains;
  /// The most ids in one batch since the observer last looked: that this rank gave each table of
  /// the model, and that each of its shards received.
  std::vector<std::int64_t> max_ids_given, max_ids_received;

 private:
  std::chrono::steady_clock::time_point stage_start_;
};

}  // namespace rowstow::runtime
