#include "rowstow/cost_model/stress.hpp"

#include <algorithm>

#include "models.hpp"
#include "rowstow/spec/capacity.hpp"
#include "rowstow/spec/zipf.hpp"

namespace rowstow {
namespace {

Access flatter_access(const Spec& spec, Table table) {
  table.pruning.reset();  // an `access` describes ids
  const Zipf law = zipf_of(spec, table);
  const Zipf flatter(static_cast<double>(table.num_embeddings),
                     std::max(0.0, law.exponent() - Stress::kFlatter));
  const double ids = ids_per_rank(spec, table);
  const Topology& topology = spec.topology;
  const Access stated = table.access.value_or(Access{});
  Access access{.zipf = flatter.exponent()};
  if (ids == 0) return access;
  if (!stated.zipf) {
    const MissCurve curve = internal::measured_curve_at(
        spec, table, law, Stress::kBags * ids * topology.world_size, flatter);
    access = {.unique_lookups = curve.unique_lookups(), .miss_curve = curve.points()};
  }
  if (stated.distinct_ids.empty()) return access;
  for (int ranks : {1, topology.domain_size(), topology.world_size}) {
    const double lookups = Stress::kBags * ids * ranks;
    if (!access.distinct_ids.empty() && access.distinct_ids.back().lookups == lookups) continue;
    access.distinct_ids.push_back(
        {lookups, distinct_ids(table, law, ids * ranks) * flatter.distinct_rows(lookups) /
                      law.distinct_rows(ids * ranks)});
  }
  return access;
}

}  // namespace

Spec under_stress(const Spec& spec) {
  Spec stressed = spec;
  stressed.topology.bandwidth.host_link *= Stress::kHostLink;
  for (DeviceOverride& device : stressed.topology.devices)
    device.bandwidth.host_link *= Stress::kHostLink;
  for (Table& table : stressed.tables) {
    if (table.access) table.access = flatter_access(spec, with_a_row_for_each_key(table));
    table.pooling_factor *= Stress::kBags;
    for (Feature& feature : table.features) feature.pooling_factor *= Stress::kBags;
  }
  return stressed;
}

}  // namespace rowstow
