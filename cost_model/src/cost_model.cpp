#include "rowstow/cost_model/cost_model.hpp"

#include <numeric>

#include "models.hpp"
#include "rowstow/spec/internal/device_fields.hpp"

namespace rowstow {
namespace internal {

std::vector<Bandwidths> rates_per_ms(const Topology& topology) {
  std::vector<Bandwidths> rates;
  for (int rank = 0; rank < topology.world_size; ++rank) {
    Bandwidths& bandwidth = rates.emplace_back(device_figures(topology, rank).bandwidth);
    for (const auto& [key, rate] : kBandwidthFields) bandwidth.*rate /= 1000;
  }
  return rates;
}

std::vector<double> cache_load_factors(const Table& table, const MissCurve& curve, double needed,
                                       const std::vector<double>& extra) {
  // A load factor must stay below 1.
  constexpr double kSmallest = 1e-9;
  constexpr double kLargest = 1 - 1e-9;
  const Constraints& constraints = table.constraints;
  if (constraints.cache_load_factor) return {*constraints.cache_load_factor};

  const double floor = std::max(kSmallest, constraints.min_cache_load_factor.value_or(needed));
  if (floor >= kLargest) {
    // The cache would be the whole table, which only makes sense where `fused` is ruled out.
    const auto& kernels = constraints.compute_kernels;
    if (kernels.empty() || std::ranges::count(kernels, ComputeKernel::kFused) > 0) return {};
    return {std::max(kLargest, constraints.min_cache_load_factor.value_or(0))};
  }
  std::vector<double> factors = extra;
  for (const MissPoint& point : curve.points()) factors.push_back(point.load_factor);
  std::erase_if(factors, [&](double factor) { return factor <= floor || factor >= kLargest; });
  factors.insert(factors.end(), {floor, kLargest});
  std::ranges::sort(factors);
  factors.erase(std::unique(factors.begin(), factors.end()), factors.end());
  return factors;
}

}  // namespace internal

double Cost::total_ms() const { return std::accumulate(ms.begin(), ms.end(), 0.0); }

Cost& Cost::operator+=(const Cost& other) {
  for (std::size_t term = 0; term < kTimeTerms; ++term) ms[term] += other.ms[term];
  memory += other.memory;
  hbm_margin += other.hbm_margin;
  host_margin += other.host_margin;
  return *this;
}

Cost Cost::operator*(std::int64_t copies) const {
  Cost product = *this;
  for (double& term : product.ms) term *= static_cast<double>(copies);
  for (const auto& [name, item] : kMemoryItems) {
    product.memory.hbm.*item *= copies;
    product.memory.host.*item *= copies;
  }
  product.hbm_margin *= copies;
  product.host_margin *= copies;
  return product;
}

Load CostModel::load_of(const Cost& cost) const {
  Load load{.hbm = cost.memory.hbm.total() + cost.hbm_margin,
            .ddr = cost.memory.host.total() + cost.host_margin};
  const auto phase_of = phases();
  for (std::size_t term = 0; term < kTimeTerms; ++term) load.ms[phase_of[term]] += cost.ms[term];
  return load;
}

std::unique_ptr<CostModel> make_cost_model(const Spec& spec) {
  if (spec.cost_model == CostModelKind::kNative) return internal::make_native_model(spec);
  return internal::make_torchrec_model(spec);
}

}  // namespace rowstow
