#include "rowstow/spec/spec.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

#include "rowstow/spec/internal/device_fields.hpp"

namespace rowstow {

std::string qualified_name(const std::string& module, const std::string& name) {
  return module.empty() ? name : module + "." + name;
}

std::vector<Feature> features_of(const Table& table) {
  if (!table.features.empty()) return table.features;
  return {Feature{.name = table.name, .pooling_factor = table.pooling_factor}};
}

double total_pooling_factor(const Table& table) {
  double total = 0;
  for (const Feature& feature : features_of(table)) total += feature.pooling_factor;
  return total;
}

Bytes Reserve::of(Bytes whole) const {
  return bytes + static_cast<Bytes>(std::ceil(share * static_cast<double>(whole)));
}

DeviceFigures device_figures(const Topology& topology, int rank) {
  DeviceFigures figures{topology.hbm, topology.reserved_hbm, topology.ddr_per_rank,
                        topology.bandwidth};
  for (const DeviceOverride& device : topology.devices) {
    if (std::ranges::find(device.ranks, rank) == device.ranks.end()) continue;
    figures.hbm = device.hbm.value_or(figures.hbm);
    figures.reserved_hbm = device.reserved_hbm.value_or(figures.reserved_hbm);
    if (device.ddr_per_rank) figures.ddr = device.ddr_per_rank;
    for (const auto& [key, rate] : internal::kBandwidthFields) {
      if (device.bandwidth.*rate > 0) figures.bandwidth.*rate = device.bandwidth.*rate;
    }
  }
  return figures;
}

Bytes usable_ddr(const Topology& topology, int rank) {
  const Bytes whole =
      topology.ddr_per_host.value_or(device_figures(topology, rank).ddr.value_or(0));
  Reserve reserve =
      topology.reserved_ddr.value_or(topology.ddr_per_host ? kDefaultReservedDdr : Reserve{});
  if (!topology.ddr_per_host) reserve.bytes /= topology.host_capacity();
  return std::max<Bytes>(0, whole - reserve.of(whole));
}

std::int64_t batch_per_rank(const Spec& spec) {
  if (spec.training.batch_size) return *spec.training.batch_size;
  const int world = spec.topology.world_size;
  return (spec.training.global_batch_size.value_or(0) + world - 1) / world;
}

std::int64_t global_batch(const Spec& spec) {
  return batch_per_rank(spec) * spec.topology.world_size;
}

Pipeline pipeline_of(const Spec& spec) {
  const bool native = spec.cost_model == CostModelKind::kNative;
  return spec.training.pipeline.value_or(native ? Pipeline::kPrefetch : Pipeline::kNone);
}

const Optimizer& optimizer_of(const Spec& spec, const Table& table) {
  return table.optimizer ? *table.optimizer : spec.training.optimizer;
}

DataType output_type_of(const Spec& spec, const Table& table) {
  const bool native = spec.cost_model == CostModelKind::kNative;
  return table.output_data_type.value_or(native ? DataType::kFp32 : table.data_type);
}

double ids_per_rank(const Spec& spec, const Table& table) {
  const std::int64_t batch = batch_per_rank(spec);
  if (table.features.empty()) return table.pooling_factor * static_cast<double>(batch);
  double ids = 0;
  for (const Feature& feature : table.features) {
    ids += feature.pooling_factor * static_cast<double>(feature.batch_size.value_or(batch));
  }
  return ids;
}

Bytes usable_hbm(const Spec& spec, int rank) {
  if (spec.topology.compute_device == ComputeDevice::kCpu) return 0;
  const DeviceFigures device = device_figures(spec.topology, rank);
  return device.hbm - device.reserved_hbm.of(device.hbm) -
         spec.training.reserved_hbm_per_sample * batch_per_rank(spec);
}

std::vector<std::size_t> table_order(const Spec& spec) {
  std::vector<std::size_t> order(spec.tables.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::size_t i) {
    return std::tie(spec.tables[i].module, spec.tables[i].name);
  });
  return order;
}

}  // namespace rowstow
