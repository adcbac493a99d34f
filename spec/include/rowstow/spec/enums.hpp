#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <string_view>

namespace rowstow {

enum class CostModelKind { kNative, kTorchRec };
enum class ComputeDevice { kCuda, kCpu };
enum class DataType { kFp32, kFp16, kBf16 };
/// `kNone` is a sequence table: one output row per id.
enum class Pooling { kSum, kMean, kNone };
/// `kNone` is inference.
enum class OptimizerType { kSgd, kAdagrad, kRowwiseAdagrad, kAdam, kNone };
enum class WeightDecayMode { kL2, kDecoupled };
enum class Pipeline { kNone, kSparseDist, kPrefetch };
enum class ShardingType {
  kDataParallel,
  kTableWise,
  kColumnWise,
  kRowWise,
  kTableRowWise,
  kTableColumnWise,
  kGridShard
};
/// Where rows live: HBM (`kDense` for replicas, `kFused`), host memory, or host memory behind an
/// HBM cache.
enum class ComputeKernel { kDense, kFused, kFusedUvm, kFusedUvmCaching };
enum class RowOrder { kIdentity, kScrambled };
/// What crosses the wire: an output for each bag or sequence id; each distinct row of a rank's
/// batch; or each distinct row of the batches of a link domain.
enum class Exchange { kPooled, kRows, kHostRows };

template <class... Names>
constexpr auto name_list(Names... names) {
  return std::array<std::string_view, sizeof...(Names)>{names...};
}

// The names in specs and plans, in each enum's order.
constexpr auto names_of(CostModelKind) { return name_list("native", "torchrec"); }
constexpr auto names_of(ComputeDevice) { return name_list("cuda", "cpu"); }
constexpr auto names_of(DataType) { return name_list("fp32", "fp16", "bf16"); }
constexpr auto names_of(Pooling) { return name_list("sum", "mean", "none"); }
constexpr auto names_of(OptimizerType) {
  return name_list("sgd", "adagrad", "rowwise_adagrad", "adam", "none");
}
constexpr auto names_of(WeightDecayMode) { return name_list("l2", "decoupled"); }
constexpr auto names_of(Pipeline) { return name_list("none", "sparse_dist", "prefetch"); }
constexpr auto names_of(ShardingType) {
  return name_list("data_parallel", "table_wise", "column_wise", "row_wise", "table_row_wise",
                   "table_column_wise", "grid_shard");
}
constexpr auto names_of(ComputeKernel) {
  return name_list("dense", "fused", "fused_uvm", "fused_uvm_caching");
}
constexpr auto names_of(Exchange) { return name_list("pooled", "rows", "host_rows"); }
constexpr auto names_of(RowOrder) { return name_list("identity", "scrambled"); }

template <class Enum>
concept NamedEnum = requires(Enum value) {
  names_of(value);
};

template <NamedEnum Enum>
constexpr std::string_view name_of(Enum value) {
  return names_of(value)[static_cast<std::size_t>(value)];
}

/// Every value of the enum, in order.
template <NamedEnum Enum>
constexpr auto all_values() {
  std::array<Enum, names_of(Enum{}).size()> values{};
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<Enum>(i);
  return values;
}

template <NamedEnum Enum>
constexpr std::optional<Enum> from_name(std::string_view name) {
  for (Enum value : all_values<Enum>()) {
    if (name_of(value) == name) return value;
  }
  return std::nullopt;
}

/// Bytes per element.
constexpr int size_of(DataType type) {
  switch (type) {
    case DataType::kFp32: return 4;
    case DataType::kFp16:
    case DataType::kBf16: return 2;
  }
  return 0;
}

/// Whether the rows live in host memory, with or without a cache in HBM.
constexpr bool is_offloaded(ComputeKernel kernel) {
  return kernel == ComputeKernel::kFusedUvm || kernel == ComputeKernel::kFusedUvmCaching;
}

}  // namespace rowstow
