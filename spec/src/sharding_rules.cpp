#include "rowstow/spec/internal/sharding_rules.hpp"

#include <algorithm>
#include <set>

namespace rowstow::internal {

using enum ShardingType;

namespace {

/// Why no shard of this type can be narrow enough.
std::optional<std::string_view> rule_against_width(const Spec& spec, const Table& table,
                                                   ShardingType type) {
  const std::int64_t widest = widest_width(spec, table);
  if (widest == table.embedding_dim) return std::nullopt;
  const bool asked = widest == table.constraints.max_partition;
  if (type != kColumnWise && type != kTableColumnWise && type != kGridShard) {
    return asked ? "keeps rows whole, but they are wider than max_partition"
                 : "keeps rows whole, but FBGEMM's CUDA kernels take at most 2048 columns";
  }
  const std::int64_t step = spec.cost_model == CostModelKind::kTorchRec ? kTorchRecWidthStep : 1;
  for (std::int64_t width = narrowest_width(spec, table); width <= widest; ++width) {
    if (table.embedding_dim % width == 0 && width % step == 0) return std::nullopt;
  }
  return asked
             ? "finds no shard width from min_partition to max_partition that divides embedding_dim"
             : "finds no shard width from min_partition to FBGEMM's 2048 that divides "
               "embedding_dim";
}

}  // namespace

bool is_sequence_table(const Table& table) {
  if (table.features.empty()) return table.pooling == Pooling::kNone;
  return std::ranges::all_of(table.features, [&](const Feature& feature) {
    return pooling_of(table, feature) == Pooling::kNone;
  });
}

std::optional<std::string_view> rule_against(const Spec& spec, const Table& table,
                                             ShardingType type) {
  const Topology& topology = spec.topology;
  const bool torchrec = spec.cost_model == CostModelKind::kTorchRec;
  const bool by_domain = type == kTableRowWise || type == kGridShard;
  const bool by_row = by_domain || type == kRowWise;
  if (torchrec && is_sequence_table(table) && (by_domain || type == kTableColumnWise)) {
    return "is not offered by TorchRec for sequence tables (pooling none)";
  }
  if (torchrec && by_row && !is_sequence_table(table) &&
      topology.compute_device == ComputeDevice::kCpu) {
    return "is not offered by TorchRec for pooled tables on compute_device cpu";
  }
  if (torchrec && type == kDataParallel && is_sequence_table(table) &&
      topology.compute_device == ComputeDevice::kCpu) {
    return "would pool a sequence table, in FBGEMM's dense kernel on compute_device cpu";
  }
  if (type == kDataParallel && !may_be_replicated(spec, table)) {
    return "is not trained by TorchRec's fused optimizer, so sharding_types must ask for it";
  }
  if (allowed_exchanges(spec, table, type).empty()) {
    return "takes only the exchange pooled, which constraints.exchanges rules out";
  }
  if (const auto rule = rule_against_width(spec, table, type)) return rule;
  if (table.pruning && type == kDataParallel) {
    return "cannot be pruned, since no one rank sees all lookups of a row";
  }
  const int spanned = by_domain                         ? topology.domain_size()
                      : by_row || type == kDataParallel ? topology.world_size
                                                        : 1;
  if (!table.constraints.colocate.empty() && spanned > 1) {
    return "spans ranks, but colocate keeps the table on one";
  }
  if (table.constraints.ranks.empty()) return std::nullopt;

  const std::set<int> ranks(table.constraints.ranks.begin(), table.constraints.ranks.end());
  const bool everywhere = type == kDataParallel || (torchrec && type == kRowWise);
  if (everywhere && std::ssize(ranks) < topology.world_size) {
    return "uses every rank, but constraints.ranks allows only some";
  }
  std::vector<int> allowed_in_domain(topology.domain_count());
  for (int rank : ranks) ++allowed_in_domain[topology.domain_of(rank)];
  if (by_domain && std::ranges::max(allowed_in_domain) < topology.domain_size()) {
    return "needs a whole host, but constraints.ranks covers none";
  }
  return std::nullopt;
}

std::vector<ShardingType> requested_types(const Spec& spec, const Table& table) {
  const auto& listed = table.constraints.sharding_types;
  std::vector<ShardingType> types;
  for (ShardingType type : all_values<ShardingType>()) {
    const bool by_default = type != kGridShard || spec.cost_model == CostModelKind::kNative;
    if (listed.empty() ? by_default : std::ranges::count(listed, type) > 0) types.push_back(type);
  }
  return types;
}

std::vector<ComputeKernel> allowed_kernels(const Spec& spec, const Table& table,
                                           ShardingType type) {
  using enum ComputeKernel;
  std::vector<ComputeKernel> kernels{kFused, kFusedUvm, kFusedUvmCaching};
  if (spec.topology.compute_device == ComputeDevice::kCpu) kernels = {kFused};
  if (type == kDataParallel) kernels = {kDense};
  const auto& listed = table.constraints.compute_kernels;
  std::erase_if(kernels, [&](ComputeKernel kernel) {
    return !listed.empty() && std::ranges::count(listed, kernel) == 0;
  });
  return kernels;
}

std::vector<Exchange> allowed_exchanges(const Spec& spec, const Table& table, ShardingType type) {
  const bool only_pooled = type == kDataParallel || spec.cost_model == CostModelKind::kTorchRec;
  const auto& listed = table.constraints.exchanges;
  std::vector<Exchange> exchanges;
  for (Exchange exchange : all_values<Exchange>()) {
    if (only_pooled && exchange != Exchange::kPooled) break;
    if (listed.empty() || std::ranges::count(listed, exchange) > 0) exchanges.push_back(exchange);
  }
  return exchanges;
}

std::vector<Exchange> distinct_exchanges(const Spec& spec, const Table& table, ShardingType type) {
  const Topology& topology = spec.topology;
  const bool relays = topology.domain_size() > 1 && topology.domain_count() > 1;
  const Exchange last_distinct = topology.world_size == 1 ? Exchange::kPooled
                                 : relays                 ? Exchange::kHostRows
                                                          : Exchange::kRows;
  std::vector<Exchange> exchanges = allowed_exchanges(spec, table, type);
  const auto twins = [&](Exchange a, Exchange b) {
    return std::min(a, last_distinct) == std::min(b, last_distinct);
  };
  exchanges.erase(std::unique(exchanges.begin(), exchanges.end(), twins), exchanges.end());
  return exchanges;
}

std::int64_t narrowest_width(const Spec& spec, const Table& table) {
  const std::int64_t fallback = spec.cost_model == CostModelKind::kTorchRec ? 128 : 1;
  const Constraints& limits = table.constraints;
  return std::min(limits.min_partition.value_or(std::min(fallback, widest_width(spec, table))),
                  table.embedding_dim);
}

std::int64_t widest_width(const Spec& spec, const Table& table) {
  const bool fbgemm_cuda = spec.cost_model == CostModelKind::kTorchRec &&
                           spec.topology.compute_device == ComputeDevice::kCuda;
  const std::int64_t whole = table.embedding_dim;
  return std::min({whole, table.constraints.max_partition.value_or(whole),
                   fbgemm_cuda ? kFbgemmWidestShard : whole});
}

bool may_be_replicated(const Spec& spec, const Table& table) {
  const Optimizer& optimizer = optimizer_of(spec, table);
  return spec.cost_model != CostModelKind::kTorchRec || optimizer == Optimizer{} ||
         optimizer.type == OptimizerType::kNone ||
         std::ranges::count(table.constraints.sharding_types, kDataParallel) > 0 ||
         std::ranges::count(table.constraints.compute_kernels, ComputeKernel::kDense) > 0;
}

}  // namespace rowstow::internal
