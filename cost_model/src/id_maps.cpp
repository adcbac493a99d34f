#include "id_maps.hpp"

namespace rowstow::internal {

/// Scattered reads of the map, the counters that a batch adds to, and the pass over all ids.
double pruning_bytes(const Timing& timing, const TableFacts& table, const Pruning& pruning,
                     const Work& work) {
  const double scores = pruning.has_scores() ? 1 : 0;
  const double counters = scores + 1 / static_cast<double>(pruning.sample_interval);
  const double batch = work.ids * (timing.routed_id_bytes + kSectorBytes * (1 + 2 * counters)) +
                       work.distinct * kSectorBytes;
  // Four reads of the map and of what decides, and then the decay of each counter.
  const double deciding = pruning.evict_by == EvictBy::kScores ? 8 : 4;
  const double pass = work.rows * table.ids_per_row * (4 * (1 + deciding) + 2 * (4 + 8 * scores));
  return batch + pass / static_cast<double>(pruning.interval);
}

double hashing_bytes(const Timing& timing, double ids, double distinct, double admitted) {
  constexpr double kEntry = 16;
  // A key that is not at its home entry reads two sets of tags and one more entry. Hot keys come
  // first, and so are at home.
  constexpr double kAwayShare = 1.0 / 3;
  const double each_id = timing.routed_id_bytes + kSectorBytes + kEntry;
  const double each_key = kSectorBytes * (1 + 3 * kAwayShare);
  // A new key looks through both of its sets for the one to evict.
  return ids * each_id + distinct * each_key + admitted * 2 * kKeyWays * kEntry;
}

}  // namespace rowstow::internal
