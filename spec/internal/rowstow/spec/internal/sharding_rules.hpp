#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "rowstow/spec/spec.hpp"

namespace rowstow::internal {

/// TorchRec's kernels load four elements at a time.
inline constexpr std::int64_t kTorchRecWidthStep = 4;

/// FBGEMM's CUDA kernels check that no row is wider.
inline constexpr std::int64_t kFbgemmWidestShard = 2048;

/// Whether no feature of the table is pooled. Under `torchrec`, either all are or none is.
bool is_sequence_table(const Table& table);

/// Why the table cannot have this sharding type, whatever its `sharding_types` say.
std::optional<std::string_view> rule_against(const Spec& spec, const Table& table,
                                             ShardingType type);

/// The sharding types that the table's constraints list, or else the cost model's default ones.
std::vector<ShardingType> requested_types(const Spec& spec, const Table& table);

/// The kernels that the table's constraints, the type and the device all allow.
std::vector<ComputeKernel> allowed_kernels(const Spec& spec, const Table& table, ShardingType type);

/// The exchanges that the table's constraints, the type and the cost model all allow.
std::vector<Exchange> allowed_exchanges(const Spec& spec, const Table& table, ShardingType type);
/// The same, with only the first of those that run alike on this cluster.
std::vector<Exchange> distinct_exchanges(const Spec& spec, const Table& table, ShardingType type);

/// The narrowest column shard, at most the table's width.
std::int64_t narrowest_width(const Spec& spec, const Table& table);

/// The widest shard, at most the table's width.
std::int64_t widest_width(const Spec& spec, const Table& table);

/// TorchRec's fused optimizer skips replicas. So a table whose optimizer is not FBGEMM's default
/// is replicated only if its constraints name `data_parallel` or `dense`.
bool may_be_replicated(const Spec& spec, const Table& table);

}  // namespace rowstow::internal
