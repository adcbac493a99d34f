#pragma once

// The words of the search, for a table of 8 GiB on 4 ranks. "Row-wise over 2 ranks, cached" is an
// *option*. With a 10% cache it takes about 0.8 GiB of HBM, 8 GiB of host memory and some time:
// its *footprint* at that size. The option with all its footprints is a *candidate*. Its two shards
// are one *unit*, whose *sites* are the ranks at which it can start, 0 and 2. "This candidate, 10%,
// at rank 2" is a *choice*, and a choice for every table is an *assignment*.

#include <array>
#include <cstddef>
#include <vector>

#include "rowstow/cost_model/cost_model.hpp"
#include "rowstow/cost_model/sharding_option.hpp"
#include "rowstow/spec/spec.hpp"

namespace rowstow {

/// The two sides of a step's exposed time: computing, and then the exchange phase.
using SideTimes = std::array<double, 2>;

/// An option at one cache size, summed over all ranks.
struct Footprint {
  /// 0 for an option without a cache.
  double cache_load_factor = 0;
  double exposed_ms = 0;
  double overlapped_ms = 0;
  double hbm = 0;
  double ddr = 0;
  /// The least that a plan with this option can cost, from its slowest shard alone.
  double peak_ms = 0;
  /// Whether its largest shard fits an empty rank.
  bool fits = false;
  /// The part of `exposed_ms` in the exchange phase.
  double exchange_ms = 0;
};

/// An option with its costs.
struct Candidate {
  ShardingOption option;
  /// By increasing cache size, up to one that just fails to fit. Never empty.
  std::vector<Footprint> footprints;
  /// `SearchSpace::unit_loads` at the smallest cache.
  std::vector<Load> loads;
  /// By class of device, what each rank bears, holder or not; empty if nothing.
  std::vector<Load> every_rank;
  /// At any cache size, the least that it puts on every rank, and the least that its slowest shard
  /// adds to that.
  SideTimes floor_ms{};
  SideTimes excess_ms{};

  bool fits() const { return footprints.front().fits; }
  double smallest_cache() const { return footprints.front().cache_load_factor; }
  double largest_cache() const { return footprints.back().cache_load_factor; }
};

/// One table's part of a proposal.
struct Choice {
  /// An index into the table's candidates.
  int candidate = 0;
  double cache_load_factor = 0;
  /// Each unit's first rank; empty until placed.
  std::vector<int> ranks;

  bool operator==(const Choice&) const = default;
};

/// A choice for each of the spec's tables.
using Assignment = std::vector<Choice>;

struct RankLimits {
  Bytes hbm = 0;
  /// Ranks of a class have the same bandwidths.
  int device_class = 0;
  /// Ranks of a pool share its host memory.
  int pool = 0;
  /// What the rank bears whatever the plan.
  Load fixed;
};

/// Everything a proposer may choose from, with its costs. It refers to the spec and the model.
class SearchSpace {
 public:
  /// `options[i]` are those of `spec.tables[i]`. Of options that differ only in name, the first
  /// is kept.
  SearchSpace(const Spec& spec, const CostModel& model,
              std::vector<std::vector<ShardingOption>> options, int threads = 1);

  const Spec& spec() const { return spec_; }
  const CostModel& model() const { return model_; }
  int table_count() const { return static_cast<int>(tables_.size()); }
  int rank_count() const { return static_cast<int>(ranks_.size()); }
  int class_count() const { return static_cast<int>(classes_.size()); }
  int first_of_class(int index) const { return classes_[index].first_rank; }
  const RankLimits& rank(int index) const { return ranks_[index]; }
  /// Each pool's host memory.
  const std::vector<Bytes>& pools() const { return pools_; }
  /// The memory of all ranks, and what they bear whatever the plan.
  const Footprint& capacity() const { return capacity_; }
  const Footprint& fixed() const { return fixed_; }
  /// The least that any rank bears whatever the plan.
  SideTimes fixed_floor_ms() const;

  /// By increasing shard count.
  const std::vector<Candidate>& candidates(int table) const { return tables_[table].candidates; }
  const Candidate& candidate(int table, const Choice& choice) const {
    return candidates(table)[choice.candidate];
  }
  const CacheSizes& cache_sizes(int table) const { return tables_[table].cache_sizes; }
  /// The tables that share one rank with this one, itself included; empty if it is free.
  const std::vector<int>& colocated(int table) const { return groups_[tables_[table].group]; }
  /// The ranks that the table may use; empty for all.
  const std::vector<int>& allowed_ranks(int table) const { return tables_[table].allowed; }

  /// How many first ranks a unit can have: 0, `stride`, 2 `stride` and so on.
  int site_count(const ShardingOption& option) const {
    return option.fixed_ranks.empty() ? (rank_count() - option.span) / option.stride + 1 : 1;
  }
  /// Whether the table's `ranks` let a unit start there.
  bool allows(int table, const ShardingOption& option, int first_rank) const {
    return tables_[table].allowed.empty() || allows_listed(table, option, first_rank);
  }

  /// The load of one shard of each run, on each class of device: `[run * class_count() + class]`.
  void unit_loads(int table, const Candidate& candidate, double cache_load_factor,
                  std::vector<Load>& loads) const;

  /// Calls `visit(rank, load)` for each shard of a unit.
  template <class Visit>
  void for_each_shard(const ShardingOption& option, const std::vector<Load>& loads, int first_rank,
                      Visit visit) const {
    int position = 0;
    const Load* by_class = loads.data();
    for (const RowRun& run : option.runs) {
      for (int i = 0; i < run.count; ++i) {
        const int at = option.rank_of(first_rank, position++);
        visit(at, by_class[ranks_[at].device_class]);
      }
      by_class += classes_.size();
    }
  }

  /// Of a placed assignment; infinite if it does not fit.
  double cost(const Assignment& assignment) const;
  /// The plan's tables.
  std::vector<TablePlan> table_plans(const Assignment& assignment) const;

 private:
  struct DeviceClass {
    int first_rank = 0;
    int ranks = 0;
    /// Its ranks' share in a weighted mean of time, which no slowest rank is below. Averages 1.
    double weight = 1;
  };
  struct TableSpace {
    std::vector<Candidate> candidates;
    CacheSizes cache_sizes;
    std::vector<int> allowed;
    std::size_t group = 0;
    /// The most that any allowed rank has free.
    Bytes max_hbm = 0;
    Bytes max_ddr = 0;
  };

  void describe_ranks();
  void weigh_classes(const std::vector<std::vector<ShardingOption>>& options);
  void group_tables();
  void add_candidates(int table, std::vector<ShardingOption> options);
  void add_footprints(int table, Candidate& candidate, const std::vector<double>& sizes) const;
  void measure_sides(int table, Candidate& candidate) const;
  void compute_loads(int table, const ShardingOption& option, double cache_load_factor,
                     std::vector<Load>& loads) const;
  Footprint footprint(int table, const Candidate& candidate, const std::vector<Load>& loads) const;
  bool allows_listed(int table, const ShardingOption& option, int first_rank) const;

  const Spec& spec_;
  const CostModel& model_;
  std::vector<RankLimits> ranks_;
  std::vector<DeviceClass> classes_;
  std::vector<Bytes> pools_;
  bool equal_ranks_ = true;
  Footprint capacity_;
  Footprint fixed_;
  std::vector<TableSpace> tables_;
  /// The first is the empty group of the free tables.
  std::vector<std::vector<int>> groups_;
};

}  // namespace rowstow
