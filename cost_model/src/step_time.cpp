#include "rowstow/cost_model/step_time.hpp"

#include <algorithm>

#include "models.hpp"

namespace rowstow {
namespace {

/// The time that is saved by running the links beside the device.
double hidden_ms(const Spec& spec, double device_ms, double link_ms) {
  const Timing& timing = spec.topology.timing;
  if (!timing.overlaps || pipeline_of(spec) == Pipeline::kNone) return 0;
  return timing.dense_overlap * std::min(device_ms, link_ms);
}

}  // namespace

double dense_ms_of(const Spec& spec) {
  const auto& dense = spec.training.dense;
  if (!dense) return spec.training.dense_ms;
  const Timing& timing = spec.topology.timing;
  const double flops = dense->flops_per_sample * static_cast<double>(batch_per_rank(spec));
  return timing.dense_us / 1e3 + 1e3 * flops / (timing.dense_efficiency * spec.topology.peak_flops);
}

double all_reduce_ms_of(const Spec& spec) {
  const Topology& topology = spec.topology;
  const auto& dense = spec.training.dense;
  if (!dense || dense->parameters == 0 || topology.world_size == 1) return 0;
  if (spec.training.optimizer.type == OptimizerType::kNone) return 0;
  const Timing& timing = topology.timing;
  const auto bytes = static_cast<double>(dense->parameters * size_of(dense->gradient_data_type));
  const double members = topology.domain_size();
  const double domains = topology.domain_count();
  // A reduce-scatter inside each domain, and then one of each member's part across the domains.
  double ms_per_byte = 0;
  for (const Bandwidths& rate : internal::rates_per_ms(topology)) {
    const double inside = (1 - 1 / members) * timing.wire / rate.intra_host;
    const double across =
        domains > 1 ? (1 - 1 / domains) / members * timing.network_wire / rate.inter_host : 0;
    ms_per_byte = std::max(ms_per_byte, inside + across);
  }
  const double latency_us = timing.collective_us + timing.message_us * (topology.world_size - 1) +
                            (domains > 1 ? timing.network_us : 0);
  return 2 * (bytes * ms_per_byte + latency_us / 1e3);  // the all-gather goes the same way back
}

double step_ms_of(const Spec& spec, const EmbeddingTimes& times) {
  if (!spec.training.dense) return times.cost_ms + spec.training.dense_ms;
  const double device_ms = dense_ms_of(spec) + times.exposed_ms - times.exchange_ms;
  const double link_ms = all_reduce_ms_of(spec) + times.exchange_ms;
  return std::max({device_ms + link_ms - hidden_ms(spec, device_ms, link_ms), times.overlapped_ms,
                   times.cost_ms});
}

double least_step_ms(const Spec& spec, double cost_ms) {
  if (!spec.training.dense) return cost_ms + spec.training.dense_ms;
  // The most is hidden where the exchange makes the device's and the links' work equal.
  const double balanced = (dense_ms_of(spec) + cost_ms - all_reduce_ms_of(spec)) / 2;
  const double all_exposed =
      step_ms_of(spec, {cost_ms, cost_ms, std::clamp(balanced, 0.0, cost_ms)});
  // If prefetch sets the cost, the all-reduce may hide behind it.
  return std::min(all_exposed, cost_ms + dense_ms_of(spec));
}

}  // namespace rowstow
