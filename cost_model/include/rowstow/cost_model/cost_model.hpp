#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "rowstow/cost_model/load.hpp"
#include "rowstow/cost_model/miss_curve.hpp"
#include "rowstow/spec/layout.hpp"
#include "rowstow/spec/plan.hpp"
#include "rowstow/spec/spec.hpp"

namespace rowstow {

/// What time is spent on. `kInput` sends ids and finds their rows; `kPrefetch` fills caches.
enum class TimeTerm { kInput, kPrefetch, kLookup, kForwardComms, kBackwardComms, kUpdate };
constexpr auto names_of(TimeTerm) {
  return name_list("input", "prefetch", "lookup", "forward_comms", "backward_comms", "update");
}
inline constexpr std::size_t kTimeTerms = names_of(TimeTerm{}).size();

struct MemoryItem {
  const char* name;
  Bytes TierBytes::*bytes;
};
inline constexpr std::array<MemoryItem, 9> kMemoryItems{
    {{"weights", &TierBytes::weights},
     {"optimizer_state", &TierBytes::optimizer_state},
     {"cache_lines", &TierBytes::cache_lines},
     {"cache_metadata", &TierBytes::cache_metadata},
     {"pipeline", &TierBytes::pipeline},
     {"exchange", &TierBytes::exchange},
     {"workspace", &TierBytes::workspace},
     {"pruning", &TierBytes::pruning},
     {"keys", &TierBytes::keys}}};

/// Time and memory, item by item.
struct Cost {
  std::array<double, kTimeTerms> ms{};
  MemoryBytes memory;
  /// Never allocated, but kept free: what TorchRec's own estimate counts beyond `memory`.
  Bytes hbm_margin = 0;
  Bytes host_margin = 0;

  double& operator[](TimeTerm term) { return ms[static_cast<std::size_t>(term)]; }
  double operator[](TimeTerm term) const { return ms[static_cast<std::size_t>(term)]; }
  double total_ms() const;
  Cost& operator+=(const Cost& other);
  Cost operator*(std::int64_t copies) const;
};

/// A shard as a cost model sees it.
struct ShardQuery {
  /// An index into `spec.tables`.
  std::size_t table = 0;
  Split split;
  std::int64_t first_row = 0;
  Extent size;
  /// Used only by `kFusedUvmCaching`.
  double cache_load_factor = 0;
  /// Ranks with the same bandwidths give the same cost.
  int rank = 0;
};

/// The sizes that a table's cache may have.
struct CacheSizes {
  /// Increasing, from the smallest to the largest; empty if a cache is of no use. With the size,
  /// time never grows and memory never shrinks.
  std::vector<double> load_factors;
  /// The same for all sizes that a valid plan may have, also those below the planner's floor.
  std::vector<double> valid_factors;
  /// Between neighbouring sizes, a shard's time is below the straight line by at most this share,
  double time_slack = 0;
  /// and its HBM by at most this much.
  Bytes hbm_slack = 0;
  /// Where a long miss curve was thinned, time may be lower still, by this share of what the
  /// largest valid size saves over the smallest.
  double saving_slack = 0;
};

/// What no tiling of a table into at least so many row and column blocks can cost less than.
struct LeastCost {
  /// Summed over the shards. Each part's time grows by one factor from one rank to another, and
  /// the first part has all the memory.
  std::vector<Cost> parts;
  Cost every_rank;
  /// Some column block's shard computes for this long, however the rows are cut.
  double hottest_ms = 0;
};

/// What a shard costs, and what a placed plan costs. Searches and the lower bound rely on nothing
/// more. Every function may be called from several threads at once.
class CostModel {
 public:
  virtual ~CostModel() = default;

  virtual Cost shard_cost(const ShardQuery& shard) const = 0;
  /// What the table costs each rank, whether or not that holds a shard of it.
  virtual Cost every_rank_cost(std::size_t /*table*/, const Split& /*split*/, int /*rank*/) const {
    return {};
  }
  /// For a query of the whole table, whose split has the least numbers of blocks and the most
  /// blocks for each sum. The default holds if cost is convex in a shard's size, wherever it lies.
  virtual LeastCost least_cost(const ShardQuery& whole) const;
  /// What a rank bears whatever the plan.
  virtual Cost fixed_cost(int /*rank*/) const { return {}; }

  /// The phase in which each term's time is spent.
  virtual std::array<std::size_t, kTimeTerms> phases() const = 0;
  virtual Rating rating() const = 0;

  virtual CacheSizes cache_sizes(std::size_t table) const = 0;
  /// Rows that make their row shard cost more than another of its size, under the exchange
  /// `pooled`.
  virtual std::vector<std::int64_t> hot_rows(std::size_t /*table*/, RowOrder /*order*/) const {
    return {};
  }

  /// The same model for the spec `under_stress`, of which only the times count; or null.
  virtual const CostModel* stressed() const { return nullptr; }

  Load load_of(const Cost& cost) const;
};

/// The model that a valid spec names. It keeps no reference to the spec.
std::unique_ptr<CostModel> make_cost_model(const Spec& spec);

}  // namespace rowstow
