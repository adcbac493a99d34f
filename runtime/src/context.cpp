#include "context.hpp"

#include <fmt/format.h>

#include <cmath>

namespace rowstow::runtime {
namespace {

RuntimeOptions checked(const Spec& spec, RuntimeOptions options) {
  const int ranks = options.collectives ? options.collectives->world_size() : 1;
  if (ranks != spec.topology.world_size) {
    throw InputError(fmt::format("topology.world_size is {}, but the job has {} rank{}",
                                 spec.topology.world_size, ranks, ranks == 1 ? "" : "s"),
                     options.collectives
                         ? "start one rank for each device of the topology"
                         : "give each rank its collectives: see run_ranks or make_peer_group");
  }
  if (options.microbatches < 1) {
    throw InputError(
        fmt::format("microbatches is {}, and must be at least 1", options.microbatches));
  }
  if (!options.device) options.device = default_device_for(spec);
  if (spec.topology.compute_device == ComputeDevice::kCpu && !options.device->is_host()) {
    throw InputError("topology.compute_device is cpu, but the device is a GPU",
                     "use the cpu device, or plan for compute_device cuda");
  }
  for (const Table& table : spec.tables) {
    const auto found = options.tables.find(qualified_name(table));
    if (found == options.tables.end() || !found->second.initializer) continue;
    const Initializer first = *found->second.initializer;
    const float reach = first.scale * (first.is_normal ? ops::FirstValues::kLargestNormal : 1);
    const float largest = ops::largest_of(table.data_type);
    if (!ops::within(first.shift + reach, largest) ||
        !ops::within(first.shift - (first.is_normal ? reach : 0), largest)) {
      throw InputError(fmt::format("the initializer of table {} is not finite in {}", found->first,
                                   name_of(table.data_type)));
    }
  }
  return options;
}

void set_feature_scores(const RankPlan& plan, const TableGrid& grid, const TableOptions& options,
                        ExchangePlan& routes) {
  for (const auto& [name, score] : options.feature_scores) {
    const std::string subject = fmt::format("the score of feature {} of table {}", name, grid.name);
    if (!grid.scored) {
      throw InputError(subject + " is set, but the table keeps no scores",
                       "set its pruning.keep_scores, or pruning.evict_by to scores");
    }
    if (!(score >= 0 && score <= kLargestScore)) {
      throw InputError(
          fmt::format("{} is {}, and must be from 0 to {}", subject, score, kLargestScore));
    }
    int f = grid.first_feature;
    while (f < grid.end_feature && plan.batch.features[f].name != name) ++f;
    if (f == grid.end_feature) throw InputError(subject + " is set, but there is no such feature");
    routes.features[f].score = score;
  }
}

void set_feature_scores(const RankPlan& plan, const RuntimeOptions& options, ExchangePlan& routes) {
  for (const auto& [name, table] : options.tables) {
    set_feature_scores(plan, plan.tables[plan.table_named(name)], table, routes);
  }
}

std::shared_ptr<const Plan> checked(const Spec& spec, const Plan& placement) {
  check_plan(spec, placement);
  return std::make_shared<const Plan>(Plan{.tables = placement.tables});
}

/// The bytes of a model, less its tables and all slots but one.
MemoryBytes side_bytes(const RankPlan& plan, const Plan& placement) {
  MemoryBytes bytes = rank_bytes(plan.spec, placement, plan.rank);
  for (TierBytes* tier : {&bytes.hbm, &bytes.host}) {
    *tier = {.pipeline = tier->pipeline / plan.pipeline.slots,
             .exchange = tier->exchange,
             .workspace = tier->workspace};
  }
  return bytes;
}

}  // namespace

std::shared_ptr<Device> default_device_for(const Spec& spec) {
  return spec.topology.compute_device == ComputeDevice::kCpu ? make_cpu_device()
                                                             : make_default_device();
}

Context::Context(const Spec& spec, const Plan& given, RuntimeOptions settings)
    : options(checked(spec, std::move(settings))),
      device(*options.device),
      placement(checked(spec, given)),
      plan(spec, *placement, options.collectives ? options.collectives->rank() : 0),
      routes(plan),
      arena(options.allocator != nullptr ? *options.allocator : device,
            rank_bytes(spec, *placement, plan.rank),
            spec.topology.compute_device == ComputeDevice::kCpu, options.managed_memory),
      unique(std::make_shared<Unique>(device, options.collectives.get(), arena,
                                      spec.topology.local_world_size)) {
  set_feature_scores(plan, options, routes);
  for (auto* sums : {&bags_seen, &distinct_in_ranks, &distinct_in_domains, &max_ids_given}) {
    sums->resize(spec.tables.size());
  }
  max_ids_received.resize(plan.local_shards().size());
  counters.tables.resize(spec.tables.size());
  exchanger.reserve(routes.matrices.size() + routes.squares.size() +
                    4 * static_cast<std::size_t>(plan.world_size));
}

Context::Context(const Context& base, const Spec& larger)
    : options(base.options),
      device(base.device),
      placement(base.placement),
      plan(larger, *placement, base.plan.rank),
      routes(plan),
      arena(options.allocator != nullptr ? *options.allocator : device,
            side_bytes(plan, *placement), larger.topology.compute_device == ComputeDevice::kCpu,
            /*managed_tables=*/false),
      unique(base.unique) {
  set_feature_scores(plan, options, routes);
}

Context::~Context() {
  // No stream may outlive the memory that it uses. After a failure the collectives have been
  // aborted, so these waits end.
  const DeviceScope scope(device);
  try {
    device.finish(input_stream);
    device.finish(fetch_stream);
  } catch (const Error&) {
    // The device has failed, and runs nothing more.
  }
}

void Context::start_timing(Stream stream) {
  if (!options.time_stages) return;
  exchanger.finish(stream);
  stage_start_ = std::chrono::steady_clock::now();
}

void Context::end_stage(Stage stage, Stream stream) {
  if (!options.time_stages) return;
  const auto start = stage_start_;
  start_timing(stream);
  counters.stage_seconds[static_cast<std::size_t>(stage)] +=
      std::chrono::duration<double>(stage_start_ - start).count();
}

}  // namespace rowstow::runtime
