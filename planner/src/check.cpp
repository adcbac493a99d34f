// Rates a plan from its rectangles alone, sharing no code with the search that made it.

#include "rowstow/planner/check.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "rowstow/base/internal/text.hpp"
#include "rowstow/cost_model/step_time.hpp"
#include "rowstow/spec/capacity.hpp"
#include "rowstow/spec/internal/placement_check.hpp"
#include "rowstow/spec/internal/sharding_rules.hpp"
#include "torchrec_groups.hpp"

namespace rowstow {
namespace {

std::string basis_of(const Spec& spec) {
  const Topology& topology = spec.topology;
  const std::string figures =
      topology.hardware.empty() ? "the spec's figures" : "preset " + topology.hardware;
  if (spec.cost_model == CostModelKind::kTorchRec) {
    return fmt::format("TorchRec's formulas on {}, not calibrated", figures);
  }
  const Timing& timing = topology.timing;
  if (timing.calibrated_on.empty()) return fmt::format("{}, not calibrated", figures);
  return fmt::format("calibrated on {}, with a median error of {:.1f}%", timing.calibrated_on,
                     100 * timing.fit_error);
}

class Rater {
 public:
  Rater(const Spec& spec, const Plan& plan, const CostModel& model)
      : spec_(spec), plan_(plan), model_(model) {
    std::map<std::pair<std::string_view, std::string_view>, const TablePlan*> by_name;
    for (const TablePlan& table : plan.tables) by_name[{table.module, table.name}] = &table;
    for (std::size_t index : table_order(spec)) {
      const TablePlan* table = by_name[{spec.tables[index].module, spec.tables[index].name}];
      tables_.push_back({index, table, split_of(*table, spec.topology)});
    }
  }

  double cost_ms() {
    rate();
    return result_.cost_ms;
  }

  void rate() {
    for (int rank = 0; rank < spec_.topology.world_size; ++rank) {
      result_.ranks.push_back(
          {.cost = model_.fixed_cost(rank), .usable_hbm = usable_hbm(spec_, rank)});
    }
    for (const Planned& table : tables_) add_table(table);
    add_common_costs();
    rate_time();
  }

  Evaluation run() {
    rate();
    count_misses();
    count_keys();
    if (const CostModel* stressed = model_.stressed()) {
      result_.stressed_cost_ms = Rater(spec_, plan_, *stressed).cost_ms();
    }
    add_shared_caches();
    check_memory();
    if (spec_.cost_model == CostModelKind::kTorchRec) check_torchrec_builds_it();
    note_assumptions();
    result_.basis = basis_of(spec_);
    return std::move(result_);
  }

 private:
  struct Planned {
    std::size_t index;
    const TablePlan* plan;
    Split split;
  };

  Cost cost_of(const Planned& table, const Shard& shard) const {
    return model_.shard_cost({table.index, table.split, shard.offset.rows, shard.size,
                              table.plan->cache_load_factor.value_or(0), shard.rank});
  }

  void add_table(const Planned& table) {
    TableEstimate estimate{table.plan->name, table.plan->module};
    for (const Shard& shard : table.plan->shards) {
      const Cost cost = cost_of(table, shard);
      estimate.cost += cost;
      result_.ranks[shard.rank].cost += cost;
      ++result_.ranks[shard.rank].shards;
    }
    result_.tables.push_back(std::move(estimate));
  }

  void count_misses() {
    for (std::size_t i = 0; i < tables_.size(); ++i) {
      const auto factor = tables_[i].plan->cache_load_factor;
      if (!factor) continue;
      const MissCurve curve = miss_curve(spec_, spec_.tables[tables_[i].index]);
      result_.tables[i].unique_lookups = curve.unique_lookups();
      result_.tables[i].misses = curve.misses(*factor);
    }
  }

  void count_keys() {
    for (std::size_t i = 0; i < tables_.size(); ++i) {
      const Table& table = spec_.tables[tables_[i].index];
      if (!table.hashing) continue;
      const double lost = lost_key_share(table);
      result_.tables[i].keys = {
          table.num_embeddings, id_count(table), lost,
          miss_curve(spec_, with_a_row_for_each_key(table)).miss_share(1 - lost),
          suggested_capacity(id_count(table), table.hashing->bucket_rows)};
    }
  }

  /// What tables cost the ranks that hold none of them. Ranks with the same links are done once.
  void add_common_costs() {
    std::vector<std::vector<int>> alike;
    std::vector<Bandwidths> links;
    for (int rank = 0; rank < spec_.topology.world_size; ++rank) {
      const Bandwidths own = device_figures(spec_.topology, rank).bandwidth;
      const auto index = std::ranges::find(links, own) - links.begin();
      if (index == std::ssize(links)) links.push_back(own);
      alike.resize(links.size());
      alike[index].push_back(rank);
    }
    for (const std::vector<int>& ranks : alike) {
      Cost common;
      for (std::size_t i = 0; i < tables_.size(); ++i) {
        const Cost cost = model_.every_rank_cost(tables_[i].index, tables_[i].split, ranks.front());
        common += cost;
        result_.tables[i].cost += cost * std::ssize(ranks);
      }
      for (int rank : ranks) result_.ranks[rank].cost += common;
    }
  }

  void rate_time() {
    const Rating rating = model_.rating();
    PhaseTimes slowest{};
    PhaseTimes slowest_without_prefetch{};
    const auto include = [&](PhaseTimes& maxima, const Cost& cost) {
      const PhaseTimes ms = model_.load_of(cost).ms;
      for (std::size_t i = 0; i < kPhases; ++i) maxima[i] = std::max(maxima[i], ms[i]);
      return rating(ms);
    };
    for (RankEstimate& rank : result_.ranks) {
      rank.ms = include(slowest, rank.cost);
      Cost without = rank.cost;
      without[TimeTerm::kPrefetch] = 0;
      include(slowest_without_prefetch, without);
    }
    result_.cost_ms = rating(slowest);
    double exchange_ms = 0;
    for (const RankEstimate& each : result_.ranks) {
      exchange_ms = std::max(
          exchange_ms, each.cost[TimeTerm::kForwardComms] + each.cost[TimeTerm::kBackwardComms]);
    }
    result_.step_ms = step_ms_of(
        spec_, {result_.cost_ms, exposed_ms(slowest), exchange_ms, slowest[kOverlappedPhase]});
    result_.prefetch_delay_ms = result_.cost_ms - rating(slowest_without_prefetch);
    const int rank = result_.slowest_rank = static_cast<int>(
        std::ranges::max_element(result_.ranks, {}, &RankEstimate::ms) - result_.ranks.begin());
    for (std::size_t i = 0; i < tables_.size(); ++i) {
      double& ms = result_.tables[i].ms_on_slowest_rank;
      ms = model_.every_rank_cost(tables_[i].index, tables_[i].split, rank).total_ms();
      for (const Shard& shard : tables_[i].plan->shards) {
        if (shard.rank == rank) ms += cost_of(tables_[i], shard).total_ms();
      }
    }
  }

  void add_shared_caches() {
    std::vector<std::size_t> position(tables_.size());
    for (std::size_t i = 0; i < tables_.size(); ++i) position[tables_[i].index] = i;
    for (const internal::SharedCache& cache : internal::shared_caches(spec_, plan_)) {
      Cost& cost = result_.ranks[cache.rank].cost;
      for (const auto& member : cache.members) {
        result_.tables[position[member.table]].cost.memory.hbm.cache_lines += member.padding;
        cost.memory.hbm.cache_lines += member.padding;
        cost.hbm_margin -= std::min(cost.hbm_margin, member.padding);
      }
      if (cache.lines <= cache.max_lines) continue;
      result_.faults.push_back(
          fmt::format("rank {}: the cache of {} has {:.0f} sets, and FBGEMM takes at most {:.0f}",
                      cache.rank, qualified_name(spec_.tables[cache.members.front().table]),
                      cache.lines / 32, cache.max_lines / 32));
    }
  }

  /// These leave the plan rated, so that one from TorchRec's planner can be compared.
  void check_torchrec_builds_it() {
    const bool on_gpu = spec_.topology.compute_device == ComputeDevice::kCuda;
    for (const Planned& planned : tables_) {
      const Table& table = spec_.tables[planned.index];
      const auto require = [&](bool holds, std::string_view fault) {
        if (!holds) result_.faults.push_back(fmt::format("{}: {}", qualified_name(table), fault));
      };
      require(!on_gpu || planned.plan->shards.front().size.columns <= internal::kFbgemmWidestShard,
              "a shard is wider than the 2048 columns that FBGEMM's CUDA kernels take");
      if (planned.plan->sharding_type != ShardingType::kDataParallel) continue;
      require(internal::may_be_replicated(spec_, table),
              "TorchRec's fused optimizer does not train a data_parallel table, and its "
              "sharding_types do not ask for one");
      require(on_gpu || !internal::is_sequence_table(table),
              "FBGEMM's dense kernel on compute_device cpu would pool this sequence table");
    }
    for (const internal::MixedWidths& mixed : internal::mixed_widths(spec_, plan_)) {
      std::vector<std::string> each;
      for (std::size_t i = 0; i < mixed.tables.size(); ++i) {
        each.push_back(fmt::format("{} has {}", qualified_name(spec_.tables[mixed.tables[i]]),
                                   mixed.widths[i]));
      }
      result_.faults.push_back("the column shards of an EmbeddingCollection need one width, but " +
                               internal::listed(each));
    }
  }

  void check_memory() {
    const Topology& topology = spec_.topology;
    const auto require_within = [&](const std::string& owner, const char* memory, Bytes used,
                                    Bytes margin, Bytes capacity, bool reserved = false) {
      const bool by_estimate = used <= capacity;
      if (by_estimate) used += margin;
      if (used <= capacity) return;
      result_.faults.push_back(fmt::format(
          "{}: needs {} of {}{} and has {}{}, short by {}", owner, format_bytes(used), memory,
          by_estimate ? " (including what TorchRec's estimate adds)" : "", format_bytes(capacity),
          reserved ? " after its reserve" : "", format_bytes(used - capacity)));
    };
    const int sharing = topology.ddr_per_host ? topology.local_world_size : 1;
    for (int rank = 0; rank < topology.world_size; ++rank) {
      const RankEstimate& estimate = result_.ranks[rank];
      require_within(fmt::format("rank {}", rank), "HBM", estimate.cost.memory.hbm.total(),
                     estimate.cost.hbm_margin, estimate.usable_hbm);
      if (rank % sharing == 0) {
        const Bytes capacity = usable_ddr(topology, rank);
        result_.pools.push_back({.first_rank = rank, .ranks = sharing, .capacity = capacity});
      }
      result_.pools.back().used += estimate.cost.memory.host;
      result_.pools.back().margin += estimate.cost.host_margin;
    }
    for (const PoolEstimate& pool : result_.pools) {
      require_within(
          fmt::format("{} {}", topology.ddr_per_host ? "host" : "rank", pool.first_rank / sharing),
          "host memory", pool.used.total(), pool.margin, pool.capacity,
          pool.capacity < topology.ddr_per_host.value_or(0));
    }
  }

  void note_fitted_curves() {
    std::vector<std::string> beyond;
    for (const Planned& table : tables_) {
      const Table& described = spec_.tables[table.index];
      const double cached = table.plan->cache_load_factor.value_or(0);
      if (!described.access || cached >= 1) continue;
      double measured = described.access->measured_up_to.value_or(1);
      if (measured == 1) continue;
      // A hashed table's curve is of its keys.
      measured *=
          static_cast<double>(id_count(described)) / static_cast<double>(described.num_embeddings);
      if (cached <= measured) continue;
      beyond.push_back(fmt::format("{} ({:.3g}, measured to {:.3g})", qualified_name(described),
                                   cached, measured));
    }
    if (beyond.empty()) return;
    result_.notes.push_back(
        fmt::format("These caches go beyond the load factor that the profile measured, so the cost "
                    "and its bound rest on an extrapolated curve: {}.",
                    internal::listed(beyond)));
  }

  void note_lost_keys() {
    std::vector<std::string> losses;
    for (const TableEstimate& table : result_.tables) {
      if (!table.keys || table.keys->lost_share <= kNegligibleKeyLoss) continue;
      const KeyEstimate& keys = *table.keys;
      losses.push_back(fmt::format(
          "{} ({:.3g}% of {} keys in {} rows, and {:.3g}% of those in a batch; {} rows "
          "would hold them)",
          qualified_name(table.module, table.name), 100 * keys.lost_share, keys.expected_keys,
          keys.capacity, 100 * keys.lost_share_of_batch, keys.suggested_capacity));
    }
    if (losses.empty()) return;
    result_.notes.push_back(
        fmt::format("Keys lose their rows, and what they have learnt, in these hashed tables: {}.",
                    internal::listed(losses)));
  }

  void note_assumptions() {
    result_.notes.insert(result_.notes.end(), spec_.origin.notes.begin(), spec_.origin.notes.end());
    std::vector<std::string> unprofiled;
    for (const Planned& table : tables_) {
      const Table& described = spec_.tables[table.index];
      if (is_offloaded(table.plan->compute_kernel) && !described.access) {
        unprofiled.push_back(qualified_name(described));
      }
    }
    if (!unprofiled.empty()) {
      result_.notes.push_back(
          fmt::format("These offloaded tables have no \"access\", so they are costed as uniformly "
                      "accessed: {}.",
                      internal::listed(unprofiled)));
    }
    note_lost_keys();
    note_fitted_curves();
    const auto kept =
        std::ranges::max(result_.ranks, {}, [](const auto& rank) { return rank.cost.hbm_margin; });
    if (kept.cost.hbm_margin > kept.usable_hbm / 100) {
      result_.notes.push_back(
          fmt::format("Up to {} of a rank's HBM is left free, because TorchRec's estimate counts "
                      "optimizer state in caches although FBGEMM keeps none there.",
                      format_bytes(kept.cost.hbm_margin)));
    }
    if (const Topology& topology = spec_.topology;
        (topology.domain_count() - 1) * topology.nvlink_domain_size >= topology.world_size) {
      result_.notes.push_back(
          fmt::format("NVLink domains must be equal, so {} devices are planned as {} domains of "
                      "{}. A count that "
                      "divides evenly into racks would be faster.",
                      topology.world_size, topology.domain_count(), topology.domain_size()));
    }
    if (const auto asked = spec_.training.global_batch_size;
        asked && *asked != global_batch(spec_)) {
      result_.notes.push_back(
          fmt::format("The global batch of {} is rounded up to {}, or {} per rank.", *asked,
                      global_batch(spec_), batch_per_rank(spec_)));
    }
  }

  const Spec& spec_;
  const Plan& plan_;
  const CostModel& model_;
  std::vector<Planned> tables_;
  Evaluation result_;
};

}  // namespace

Evaluation check(const Spec& spec, const Plan& plan, const CostModel& model) {
  if (auto faults = placement_faults(spec, plan); !faults.empty()) return {std::move(faults)};
  return Rater(spec, plan, model).run();
}

Evaluation check(const Spec& spec, const Plan& plan) {
  validate(spec);
  return check(spec, plan, *make_cost_model(spec));
}

}  // namespace rowstow
