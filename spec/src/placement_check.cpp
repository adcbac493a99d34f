// Deliberately shares nothing with the enumerators: the rules are stated here a second time, so
// that a mistake in one place is caught by the other.

#include "rowstow/spec/internal/placement_check.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

namespace rowstow {
namespace {

using enum ShardingType;
using Interval = std::pair<std::int64_t, std::int64_t>;  // offset and size

template <class Value>
bool allows(const std::vector<Value>& listed, Value value) {
  return listed.empty() || std::ranges::count(listed, value) > 0;
}

/// Whether the intervals cover [0, length) without a gap or an overlap.
bool tile(const std::set<Interval>& intervals, std::int64_t length) {
  std::int64_t end = 0;
  for (const auto& [offset, size] : intervals) {
    if (offset != end) return false;
    end += size;
  }
  return end == length;
}

class TableChecker {
 public:
  TableChecker(const Spec& spec, const Table& table, const TablePlan& plan,
               std::vector<std::string>& faults)
      : spec_(spec), table_(table), plan_(plan), faults_(faults) {}

  void run() {
    check_kernel();
    check_cache();
    if (!check_shards_are_inside()) return;
    check_constraints();
    if (maps_ids(table_)) check_buckets();
    if (plan_.sharding_type == kDataParallel) {
      check_replicas();
    } else if (!check_tiling()) {
      return;
    }
    if (spec_.cost_model == CostModelKind::kTorchRec) check_torchrec_rules();
  }

 private:
  bool require(bool holds, std::string_view fault) {
    if (!holds) faults_.push_back(fmt::format("{}: {}", qualified_name(table_), fault));
    return holds;
  }

  void check_kernel() {
    const ComputeKernel kernel = plan_.compute_kernel;
    require((kernel == ComputeKernel::kDense) == (plan_.sharding_type == kDataParallel),
            "kernel dense needs sharding type data_parallel, and data_parallel needs dense");
    require(spec_.topology.compute_device == ComputeDevice::kCuda ||
                kernel == ComputeKernel::kDense || kernel == ComputeKernel::kFused,
            "the UVM kernels need compute_device cuda");
    require(plan_.exchange == Exchange::kPooled || plan_.sharding_type != kDataParallel,
            "a data_parallel table exchanges no rows, so its exchange must be pooled");
  }

  void check_cache() {
    if (plan_.compute_kernel != ComputeKernel::kFusedUvmCaching) {
      require(!plan_.cache_load_factor, "has a cache_load_factor, but its kernel has no cache");
      return;
    }
    const double factor = plan_.cache_load_factor.value_or(0);
    if (!require(factor > 0 && factor < 1, "needs a cache_load_factor above 0 and below 1")) return;
    constexpr double kRounding = 1e-6;
    const double floor = table_.constraints.min_cache_load_factor.value_or(0);
    const double exact = table_.constraints.cache_load_factor.value_or(factor);
    require(factor >= floor * (1 - kRounding),
            fmt::format("cache_load_factor {} is below the floor of {}", factor, floor));
    require(std::abs(factor - exact) <= exact * kRounding,
            fmt::format("cache_load_factor {} is not the required {}", factor, exact));
  }

  bool check_shards_are_inside() {
    for (const Shard& shard : plan_.shards) {
      const auto inside = [](std::int64_t offset, std::int64_t size, std::int64_t length) {
        return offset >= 0 && size >= 0 && offset <= length && size <= length - offset;
      };
      if (shard.rank < 0 || shard.rank >= spec_.topology.world_size) {
        return require(false, fmt::format("rank {} is outside the topology of {} ranks", shard.rank,
                                          spec_.topology.world_size));
      }
      if (!inside(shard.offset.rows, shard.size.rows, physical_rows(table_)) ||
          !inside(shard.offset.columns, shard.size.columns, table_.embedding_dim) ||
          shard.size.columns == 0) {
        return require(
            false, fmt::format("the shard at [{}, {}] of size [{}, {}] is not a "
                               "rectangle inside the table's [{}, {}]",
                               shard.offset.rows, shard.offset.columns, shard.size.rows,
                               shard.size.columns, physical_rows(table_), table_.embedding_dim));
      }
    }
    return require(!plan_.shards.empty(), "has no shards");
  }

  void check_constraints() {
    const Constraints& constraints = table_.constraints;
    require(allows(constraints.sharding_types, plan_.sharding_type),
            fmt::format("{} is not among its sharding_types", name_of(plan_.sharding_type)));
    require(allows(constraints.compute_kernels, plan_.compute_kernel),
            fmt::format("{} is not among its compute_kernels", name_of(plan_.compute_kernel)));
    require(allows(constraints.exchanges, plan_.exchange),
            fmt::format("{} is not among its exchanges", name_of(plan_.exchange)));
    const auto stray = std::ranges::find_if(
        plan_.shards, [&](const Shard& shard) { return !allows(constraints.ranks, shard.rank); });
    if (stray != plan_.shards.end()) {
      require(false, fmt::format("rank {} is not among its ranks", stray->rank));
    }
    const bool torchrec = spec_.cost_model == CostModelKind::kTorchRec;
    const std::int64_t widest = constraints.max_partition.value_or(table_.embedding_dim);
    require(std::ranges::all_of(plan_.shards,
                                [&](const Shard& shard) { return shard.size.columns <= widest; }),
            fmt::format("a shard is wider than max_partition ({})", widest));
    const std::int64_t usual = std::min<std::int64_t>(torchrec ? 128 : 1, widest);
    const std::int64_t narrowest =
        std::min(constraints.min_partition.value_or(usual), table_.embedding_dim);
    require(std::ranges::all_of(
                plan_.shards, [&](const Shard& shard) { return shard.size.columns >= narrowest; }),
            fmt::format("a column shard is narrower than min_partition ({})", narrowest));
  }

  void check_buckets() {
    require(!table_.pruning || plan_.sharding_type != kDataParallel,
            "a pruned table cannot be data_parallel");
    require(plan_.row_order == RowOrder::kIdentity,
            fmt::format("a {} table scrambles its own ids, so its row_order must be identity",
                        table_.pruning ? "pruned" : "hashed"));
    const std::int64_t unit = row_unit(table_);
    require(std::ranges::all_of(plan_.shards,
                                [&](const Shard& shard) {
                                  return shard.size.rows == 0 || shard.offset.rows % unit == 0;
                                }),
            fmt::format("its rows must be cut at multiples of {}.bucket_rows ({})",
                        table_.pruning ? "pruning" : "hashing", unit));
  }

  void check_replicas() {
    std::set<int> ranks;
    bool whole = true;
    for (const Shard& shard : plan_.shards) {
      ranks.insert(shard.rank);
      whole = whole && shard.size == Extent{physical_rows(table_), table_.embedding_dim};
    }
    require(whole && ranks.size() == plan_.shards.size() &&
                std::ssize(ranks) == spec_.topology.world_size,
            "data_parallel needs one whole copy on every rank");
  }

  bool check_tiling() {
    std::set<Interval> row_blocks;
    std::set<Interval> column_blocks;
    std::set<Interval> corners;
    std::set<int> domains;
    std::size_t filled = 0;
    for (const Shard& shard : plan_.shards) {
      column_blocks.emplace(shard.offset.columns, shard.size.columns);
      domains.insert(spec_.topology.domain_of(shard.rank));
      if (shard.size.rows == 0) continue;
      row_blocks.emplace(shard.offset.rows, shard.size.rows);
      corners.emplace(shard.offset.rows, shard.offset.columns);
      ++filled;
    }
    if (!require(tile(row_blocks, physical_rows(table_)) &&
                     tile(column_blocks, table_.embedding_dim) && corners.size() == filled &&
                     filled == row_blocks.size() * column_blocks.size(),
                 "the shards must cover the table exactly once, as row blocks by column blocks")) {
      return false;
    }
    const ShardingType type = plan_.sharding_type;
    const bool by_row = type == kRowWise || type == kTableRowWise || type == kGridShard;
    const bool by_column = type == kColumnWise || type == kTableColumnWise || type == kGridShard;
    const bool one_domain = type == kTableRowWise || type == kTableColumnWise;
    const auto broken = [&](const char* rule) { return fmt::format("{} {}", name_of(type), rule); };
    return require(by_row || plan_.shards.size() == column_blocks.size(),
                   broken("must not split rows")) &&
           require(by_column || column_blocks.size() == 1, broken("must not split columns")) &&
           require(!one_domain || domains.size() == 1, broken("must stay on one host"));
  }

  void check_torchrec_rules() {
    const ShardingType type = plan_.sharding_type;
    const bool by_domain = type == kTableRowWise || type == kGridShard;
    const bool sequence = pooling_of(table_, features_of(table_).front()) == Pooling::kNone;
    require(plan_.row_order == RowOrder::kIdentity, "TorchRec supports only row_order identity");
    require(plan_.exchange == Exchange::kPooled, "TorchRec supports only exchange pooled");
    require(type != kGridShard || !table_.constraints.sharding_types.empty(),
            "TorchRec uses grid_shard only where sharding_types names it");
    require(!sequence || !(by_domain || type == kTableColumnWise),
            "TorchRec has no such sharding type for sequence tables");
    require(spec_.topology.compute_device == ComputeDevice::kCuda || sequence ||
                !(by_domain || type == kRowWise),
            "TorchRec does not split a pooled table's rows on compute_device cpu");

    // A run is the shards of one column block, on consecutive ranks.
    const std::int64_t run = type == kRowWise || type == kDataParallel ? spec_.topology.world_size
                             : by_domain ? spec_.topology.domain_size()
                                         : 1;
    const std::int64_t rows = physical_rows(table_);
    const std::int64_t block = (rows + run - 1) / run;
    const std::int64_t width = plan_.shards[0].size.columns;
    bool even = width % 4 == 0 && std::ssize(plan_.shards) * width == run * table_.embedding_dim;
    bool in_order = true;
    for (std::int64_t i = 0; i < std::ssize(plan_.shards); ++i) {
      const Shard& shard = plan_.shards[i];
      const std::int64_t first = std::min(rows, i % run * block);
      in_order = in_order && shard.rank % run == i % run &&
                 shard.rank / run == plan_.shards[i - i % run].rank / run;
      if (type == kDataParallel) continue;
      even = even && shard.offset == Extent{first, i / run * width} &&
             shard.size == Extent{std::min(block, rows - first), width};
    }
    require(even, "TorchRec needs its own even split, in order, in widths that are multiples of 4");
    require(in_order, by_domain ? "TorchRec needs whole hosts, in rank order"
                                : "TorchRec needs one shard per rank, in rank order");
  }

  const Spec& spec_;
  const Table& table_;
  const TablePlan& plan_;
  std::vector<std::string>& faults_;
};

}  // namespace

std::vector<std::string> placement_faults(const Spec& spec, const Plan& plan) {
  std::vector<std::string> faults;
  std::map<std::pair<std::string_view, std::string_view>, const TablePlan*> unchecked;
  for (const TablePlan& entry : plan.tables) {
    if (!unchecked.try_emplace({entry.module, entry.name}, &entry).second) {
      faults.push_back(qualified_name(entry.module, entry.name) + ": is in the plan twice");
    }
  }
  std::map<std::string_view, std::set<int>> colocated_ranks;
  for (std::size_t index : table_order(spec)) {
    const Table& table = spec.tables[index];
    const auto entry = unchecked.extract({table.module, table.name});
    if (entry.empty()) {
      faults.push_back(qualified_name(table) + ": is missing from the plan");
      continue;
    }
    TableChecker(spec, table, *entry.mapped(), faults).run();
    if (table.constraints.colocate.empty()) continue;
    for (const Shard& shard : entry.mapped()->shards) {
      colocated_ranks[table.constraints.colocate].insert(shard.rank);
    }
  }
  for (const auto& [key, entry] : unchecked) {
    faults.push_back(qualified_name(entry->module, entry->name) + ": is not in the spec");
  }
  for (const auto& [label, ranks] : colocated_ranks) {
    if (ranks.size() == 1) continue;
    faults.push_back(
        fmt::format("colocate \"{}\": its tables are on {} ranks, not one", label, ranks.size()));
  }
  return faults;
}

}  // namespace rowstow
