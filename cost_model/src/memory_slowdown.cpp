#include "rowstow/cost_model/internal/memory_slowdown.hpp"

#include "rowstow/cost_model/miss_curve.hpp"
#include "rowstow/spec/layout.hpp"

namespace rowstow::internal {

double touched_bytes(const Spec& spec) {
  const Layout layout(spec);
  double bytes = 0;
  for (std::size_t i = 0; i < spec.tables.size(); ++i) {
    const Table& table = spec.tables[i];
    bytes += miss_curve(spec, table).unique_lookups() *
             static_cast<double>(layout.table(i).line_bytes(table.embedding_dim));
  }
  return bytes / spec.topology.world_size;
}

double memory_slowdown(const Timing& timing, double touched_bytes, int local_world_size) {
  // The device that overlaps nothing is the CPU, whose ranks share one chip.
  const double sharers = timing.overlaps ? 1 : local_world_size;
  const double on_chip =
      timing.on_chip_bytes / (timing.on_chip_bytes + sharers * touched_bytes + 1);
  return (1 - timing.on_chip_saving * on_chip) * (1 + timing.crowding * (local_world_size - 1));
}

}  // namespace rowstow::internal
