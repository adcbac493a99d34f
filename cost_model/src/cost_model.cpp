#include "rowstow/cost_model/cost_model.hpp"

#include <numeric>

#include "models.hpp"
#include "rowstow/spec/internal/device_fields.hpp"
#include "rowstow/spec/internal/simplify_curve.hpp"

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

namespace {

// A load factor must stay below 1.
constexpr double kSmallestFactor = 1e-9;
constexpr double kLargestFactor = 1 - 1e-9;

std::vector<double> factors_from(double floor, std::vector<double> factors) {
  if (floor >= kLargestFactor) return {floor};
  std::erase_if(factors,
                [&](double factor) { return factor <= floor || factor >= kLargestFactor; });
  factors.insert(factors.end(), {floor, kLargestFactor});
  std::ranges::sort(factors);
  factors.erase(std::unique(factors.begin(), factors.end()), factors.end());
  return factors;
}

}  // namespace

CacheSizes cache_sizes_of(const Table& table, const MissCurve& curve, double needed,
                          std::vector<double> corners) {
  const Constraints& constraints = table.constraints;
  if (const auto exact = constraints.cache_load_factor) return {{*exact}, {*exact}};

  constexpr std::size_t kMaxPoints = 80;
  std::vector<MissPoint> points = curve.points();
  double tolerance = 0;
  while (points.size() > kMaxPoints) {
    tolerance = std::max(1e-6, 2 * tolerance);
    points = simplify_curve(curve.points(), tolerance);
  }
  for (const MissPoint& point : points) corners.push_back(point.load_factor);

  const auto stated = constraints.min_cache_load_factor;
  const double floor = std::max(kSmallestFactor, stated.value_or(needed));
  CacheSizes sizes{factors_from(floor, corners),
                   factors_from(std::max(kSmallestFactor, stated.value_or(0)), corners)};
  if (floor >= kLargestFactor) {
    // The cache would be the whole table, which only makes sense where `fused` is ruled out.
    const auto& kernels = constraints.compute_kernels;
    sizes.load_factors = {std::max(kLargestFactor, stated.value_or(0))};
    if (kernels.empty() || std::ranges::count(kernels, ComputeKernel::kFused) > 0) {
      sizes.load_factors.clear();
    }
  }
  const double saved = curve.miss_share(sizes.valid_factors.front()) - curve.miss_share(1);
  // Either end of a straight line may lie off the curve's kept points.
  if (saved > 0) sizes.saving_slack = std::min(1.0, 2 * tolerance / saved);
  return sizes;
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

LeastCost CostModel::least_cost(const ShardQuery& whole) const {
  ShardQuery mean = whole;
  mean.size = {whole.size.rows / whole.split.row_parts,
               whole.size.columns / whole.split.column_parts};
  return {{shard_cost(mean) * (std::int64_t{whole.split.row_parts} * whole.split.column_parts)},
          every_rank_cost(whole.table, whole.split, whole.rank)};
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
