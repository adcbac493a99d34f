// The times of TorchRec 1.9's planner, quirks included, and the memory that FBGEMM 1.9 allocates.
// docs/cost-models.md has the formulas.

#include <cmath>

#include "models.hpp"
#include "rowstow/cost_model/internal/fbgemm_cache.hpp"
#include "rowstow/spec/internal/sharding_rules.hpp"

namespace rowstow::internal {
namespace {

using enum ComputeKernel;
using enum ShardingType;
using enum TimeTerm;

constexpr double kUvmSlowdown = 10;
constexpr double kBackwardFactor = 2;
constexpr double kWeightedBackwardFactor = 3.1;
constexpr double kGradientCopyFactor = 2.455;
constexpr double kDenseUpdateFactor = 9.22;

/// Scratch memory in multiples of a shard's ids: to sort them in the backward pass, and, by
/// TorchRec's figure, to fill a cache.
constexpr Bytes kSortScratch = 5;
constexpr Bytes kCacheFillScratch = 7;

/// Bytes of an element, forward and backward.
using ElementBytes = std::array<double, 2>;

/// In one rank's batch.
struct Inputs {
  double ids = 0;
  double outputs = 0;
};

Bytes ceil_bytes(double bytes) { return static_cast<Bytes>(std::ceil(bytes)); }

struct TorchRecTable {
  double rows;
  double width;
  double element_bytes;
  double output_bytes;
  double cache_element_bytes;
  ElementBytes all_to_all;
  ElementBytes reduce_scatter;
  Inputs timed;
  Inputs all;
  /// The ids that a rank de-duplicates, so that only the distinct ones are timed.
  double deduplicated_ids;
  /// The optimizer's fp32 state: floats for each weight, and bytes for each row of a shard.
  double state_floats;
  double row_state_bytes;
  /// Optimizer state per byte of weights, in TorchRec's estimate.
  double state_factor;
  bool lfu;
  bool sequence;
  bool weighted;
  bool trained;
  MissCurve curve;
  CacheSizes cache_sizes;

  double bytes() const { return rows * width * element_bytes; }
};

double state_factor(OptimizerType optimizer, double width) {
  switch (optimizer) {
    case OptimizerType::kAdagrad: return 1;
    case OptimizerType::kRowwiseAdagrad: return 1 / width;
    case OptimizerType::kAdam: return 2;
    default: return 0;
  }
}

class TorchRecModel final : public CostModel {
 public:
  explicit TorchRecModel(const Spec& spec)
      : world_(spec.topology.world_size),
        host_size_(spec.topology.local_world_size),
        domains_(spec.topology.domain_count()),
        on_cpu_(spec.topology.compute_device == ComputeDevice::kCpu),
        pipeline_(pipeline_of(spec)),
        rates_(rates_per_ms(spec.topology)) {
    // One device has no link, but TorchRec charges its outputs all the same.
    for (Bandwidths& rate : rates_) {
      if (rate.intra_host == 0) rate.intra_host = on_cpu_ ? rate.ddr : rate.hbm;
      if (rate.inter_host == 0) rate.inter_host = rate.intra_host;
    }
    const std::vector<double> extra = kernel_rate_steps();
    tables_.reserve(spec.tables.size());
    for (const Table& table : spec.tables) tables_.push_back(facts_of(spec, table, extra));
  }

  Cost shard_cost(const ShardQuery& shard) const override {
    Cost cost;
    add_time(shard, cost);
    add_memory(shard, cost);
    return cost;
  }

  /// After de-duplication, a rank copies a row for each id, and adds up their gradients.
  Cost every_rank_cost(std::size_t index, const Split& /*split*/, int rank) const override {
    const TorchRecTable& table = tables_[index];
    Cost cost;
    cost[kLookup] = table.deduplicated_ids * (kIdBytes + 2 * table.width * table.output_bytes) /
                    (on_cpu_ ? rates_[rank].ddr : rates_[rank].hbm);
    cost[kUpdate] = table.trained ? cost[kLookup] : 0;
    return cost;
  }

  std::array<std::size_t, kTimeTerms> phases() const override { return {}; }
  Rating rating() const override { return {}; }

  CacheSizes cache_sizes(std::size_t table) const override {
    // A chord of 1/x over a ratio r lies above it by a factor of at most (1 + r)^2 / 4r.
    const double chord = (1 + kRateStep) * (1 + kRateStep) / (4 * kRateStep);
    CacheSizes sizes = tables_[table].cache_sizes;
    sizes.time_slack = pipeline_ == Pipeline::kPrefetch ? 0 : 1 - 1 / chord;
    sizes.hbm_slack = 8;
    return sizes;
  }

 private:
  static constexpr double kRateStep = 1.2;

  /// Without prefetch, compute time is a hyperbola in the load factor: these sizes follow it.
  std::vector<double> kernel_rate_steps() const {
    if (pipeline_ == Pipeline::kPrefetch || on_cpu_) return {};
    double ratio = 1;
    double inverse_ratio = 1;
    for (const Bandwidths& rate : rates_) {
      ratio = std::max(ratio, rate.hbm / rate.host_link);
      inverse_ratio = std::max(inverse_ratio, rate.host_link / rate.hbm);
    }
    std::vector<double> factors;
    for (int step = 1; std::pow(kRateStep, step) < ratio; ++step) {
      factors.push_back((std::pow(kRateStep, step) - 1) / (ratio - 1));
    }
    for (int step = 1; std::pow(kRateStep, step) < inverse_ratio; ++step) {
      factors.push_back(1 - (std::pow(kRateStep, step) - 1) / (inverse_ratio - 1));
    }
    return factors;
  }

  static TorchRecTable facts_of(const Spec& spec, const Table& table,
                                const std::vector<double>& extra) {
    const bool sequence = is_sequence_table(table);
    const TorchRecSettings& settings = table.torchrec;
    Inputs all;
    Inputs timed;
    std::int64_t seen = 0;
    for (const Feature& feature : features_of(table)) {
      const auto batch = static_cast<double>(feature.batch_size.value_or(batch_per_rank(spec)));
      all.ids += feature.pooling_factor * batch;
      all.outputs +=
          (sequence ? feature.pooling_factor : std::min(1.0, feature.pooling_factor)) * batch;
      ++seen;
      if (seen <= settings.timed_features.value_or(seen)) timed = all;
    }
    const double deduplicated_ids = sequence && settings.index_dedup ? timed.ids : 0;
    if (deduplicated_ids > 0) {
      timed.ids = timed.outputs = distinct_ids(table, zipf_of(spec, table), timed.ids);
    }
    const auto wire = [&](const std::vector<double>& given) -> ElementBytes {
      if (!given.empty()) return {given[0], given[1]};
      const Comms types = spec.training.comms.value_or(Comms{table.data_type, table.data_type});
      return {1.0 * size_of(types.forward), 1.0 * size_of(types.backward)};
    };
    const auto rows = static_cast<double>(table.num_embeddings);
    const auto width = static_cast<double>(table.embedding_dim);
    const OptimizerType optimizer = optimizer_of(spec, table).type;
    const bool rowwise = optimizer == OptimizerType::kRowwiseAdagrad;
    MissCurve curve = miss_curve(spec, table);
    const int in_flight = 1 + pipeline_shape(spec).depth;
    auto sizes = cache_sizes_of(table, curve, curve.distinct_rows(in_flight) / rows, extra);
    return {.rows = rows,
            .width = width,
            .element_bytes = static_cast<double>(size_of(table.data_type)),
            .output_bytes = 1.0 * size_of(table.output_data_type.value_or(DataType::kFp32)),
            .cache_element_bytes = 1.0 * cache_element_bytes(table),
            .all_to_all = wire(settings.all_to_all_bytes),
            .reduce_scatter = wire(settings.reduce_scatter_bytes),
            .timed = timed,
            .all = all,
            .deduplicated_ids = deduplicated_ids,
            .state_floats = rowwise ? 0 : state_factor(optimizer, width),
            .row_state_bytes = static_cast<double>(settings.extra_row_bytes + (rowwise ? 4 : 0)),
            .state_factor = state_factor(settings.estimated_optimizer.value_or(optimizer), width),
            .lfu = settings.cache_algorithm == CacheAlgorithm::kLfu,
            .sequence = sequence,
            .weighted = table.weighted,
            .trained = optimizer != OptimizerType::kNone,
            .curve = std::move(curve),
            .cache_sizes = std::move(sizes)};
  }

  /// What a shard receives and produces in one step.
  struct Traffic {
    double ids;
    double output_elements;
  };

  Traffic traffic_of(const ShardQuery& shard, const Inputs& inputs) const {
    const TorchRecTable& table = tables_[shard.table];
    const double served = shard.split.sharding_type == kDataParallel ? 1 : world_;
    const double ids = inputs.ids / shard.split.row_parts * served;
    const double outputs = table.sequence ? ids : inputs.outputs * served;
    return {ids, outputs * static_cast<double>(shard.size.columns)};
  }

  double kernel_rate(const ShardQuery& shard) const {
    const Bandwidths& rate = rates_[shard.rank];
    const double memory = on_cpu_ ? rate.ddr : rate.hbm;
    const double cached = shard.cache_load_factor;
    switch (shard.split.compute_kernel) {
      case kDense: return memory / 2;
      case kFused: return memory;
      case kFusedUvm: return rate.host_link / kUvmSlowdown;
      case kFusedUvmCaching: break;
    }
    if (pipeline_ == Pipeline::kPrefetch) return memory;
    return (cached * memory + (1 - cached) * rate.host_link) / kUvmSlowdown;
  }

  void add_time(const ShardQuery& shard, Cost& cost) const {
    const TorchRecTable& table = tables_[shard.table];
    const Bandwidths& rate = rates_[shard.rank];
    const ShardingType type = shard.split.sharding_type;
    const auto width = static_cast<double>(shard.size.columns);
    const Traffic traffic = traffic_of(shard, table.timed);
    const double kernel = kernel_rate(shard);
    const bool whole_rows = type == kTableWise || type == kColumnWise || type == kTableColumnWise;
    ElementBytes wire = whole_rows || table.sequence ? table.all_to_all : table.reduce_scatter;
    if (type == kDataParallel) wire.fill(table.element_bytes);
    const auto [forward_bytes, backward_bytes] = wire;

    const double penalty = !whole_rows ? 1 : width < 64 ? 1.75 : width < 128 ? 1.15 : 1;
    const double id_bytes = std::ceil(kIdBytes * traffic.ids) * (table.weighted ? 2 : 1);
    const double row_bytes =
        traffic.ids * (whole_rows ? std::max(width, 32.0) : width) * table.element_bytes;
    const double output_bytes = traffic.output_elements * forward_bytes;
    cost[kLookup] = (id_bytes + row_bytes + output_bytes) * penalty / kernel;

    const auto comms_ms = [&](std::size_t way) {
      if (type == kDataParallel) return 0.0;
      const double bytes = traffic.output_elements * wire[way];
      if (type != kTableRowWise && type != kGridShard) {
        return bytes / (domains_ > 1 ? rate.inter_host : rate.intra_host);
      }
      const double across = table.timed.outputs * domains_ * width * table.all_to_all[way];
      return bytes / rate.intra_host + (domains_ > 1 ? across / rate.inter_host : 0);
    };
    cost[kForwardComms] = comms_ms(0);
    if (shard.split.compute_kernel == kFusedUvmCaching) {
      cost[kPrefetch] = table.curve.misses(shard.cache_load_factor) * width * table.element_bytes /
                        (shard.split.row_parts * rate.host_link);
    }
    if (!table.trained) return;

    cost[kUpdate] = cost[kLookup] * (table.weighted ? kWeightedBackwardFactor : kBackwardFactor);
    cost[kBackwardComms] = comms_ms(1);
    if (type == kDataParallel) {
      const double nodes = std::min(world_ / host_size_, 2.0);
      const double all_reduce =
          table.bytes() * (2 * nodes - 1) / nodes / (rate.inter_host * host_size_);
      cost[kBackwardComms] = all_reduce * (world_ > 2 * host_size_ ? 2 : 1) +
                             kDenseUpdateFactor * table.bytes() / kernel;
    } else if (!whole_rows) {
      cost[kBackwardComms] +=
          kGradientCopyFactor * traffic.output_elements * backward_bytes / kernel;
    }
  }

  void add_memory(const ShardQuery& shard, Cost& cost) const {
    const TorchRecTable& table = tables_[shard.table];
    const ComputeKernel kernel = shard.split.compute_kernel;
    const bool offloaded = is_offloaded(kernel);
    TierBytes& device = on_cpu_ ? cost.memory.host : cost.memory.hbm;
    TierBytes& home = offloaded ? cost.memory.host : device;
    const auto rows = static_cast<double>(shard.size.rows);
    const double elements = rows * static_cast<double>(shard.size.columns);
    home.weights = ceil_bytes(elements * table.element_bytes);
    home.optimizer_state = ceil_bytes(elements * table.state_floats * 4);
    device.optimizer_state += ceil_bytes(rows * table.row_state_bytes);
    // TorchRec's estimate has an offloaded table's row-wise state in host memory.
    const Bytes estimated = ceil_bytes(static_cast<double>(home.weights) * table.state_factor);
    (offloaded || on_cpu_ ? cost.host_margin : cost.hbm_margin) =
        std::max<Bytes>(estimated - home.optimizer_state, 0);
    if (kernel == kFusedUvmCaching) add_cache(shard, cost);
    // A replica's gradient is whole: once as it is computed, and once in the all-reduce's bucket.
    if (kernel == kDense && table.trained) device.workspace = 2 * home.weights;
    if (table.trained || !on_cpu_) add_buffers(shard, device);
  }

  /// At the shard's own width. The checker adds what sharing the cache with wider shards takes.
  void add_cache(const ShardQuery& shard, Cost& cost) const {
    const TorchRecTable& table = tables_[shard.table];
    const auto rows = static_cast<double>(shard.size.rows);
    const auto width = static_cast<double>(shard.size.columns);
    const double lines = fbgemm_cache_lines(table.rows, shard.split.row_parts, shard.size.rows,
                                            shard.cache_load_factor);
    // A line has a tag, under LRU an age, and under prefetch a lock. A row has its table's number,
    // and under LFU a count.
    const double line_metadata = (table.lfu ? 8 : 16) + (pipeline_ == Pipeline::kPrefetch ? 4 : 0);
    const double line_bytes = width * table.cache_element_bytes;
    cost.memory.hbm.cache_lines = ceil_bytes(lines * line_bytes);
    cost.memory.hbm.cache_metadata =
        ceil_bytes(lines * line_metadata + rows * (table.lfu ? 12 : 4));
    // TorchRec's estimate caches optimizer state too. The margin stays linear in the load factor.
    const double estimated = width * table.element_bytes * (1 + table.state_factor) + 16;
    const double counted = line_bytes + line_metadata + table.row_state_bytes + (table.lfu ? 8 : 0);
    cost.hbm_margin =
        ceil_bytes(rows * shard.cache_load_factor * std::max(estimated - counted, 0.0));
  }

  void add_buffers(const ShardQuery& shard, TierBytes& device) const {
    const TorchRecTable& table = tables_[shard.table];
    const Traffic traffic = traffic_of(shard, table.all);
    // A shard without rows gets no ids, but still sends its zeros to be summed.
    const Bytes ids = shard.size.rows == 0 ? 0 : ceil_bytes(traffic.ids * kIdBytes);
    if (shard.size.rows > 0 || !table.sequence) {
      device.exchange = ceil_bytes(traffic.output_elements * table.output_bytes);
    }
    const bool prefetched = !on_cpu_ && pipeline_ == Pipeline::kPrefetch;
    const int batches = prefetched ? 3 : !on_cpu_ && pipeline_ == Pipeline::kSparseDist ? 2 : 1;
    device.pipeline = batches * (table.weighted ? ids + ids / 2 : ids);
    if (on_cpu_) return;
    const Bytes sort = table.trained ? kSortScratch : 0;
    const Bytes fill = shard.split.compute_kernel == kFusedUvmCaching ? kCacheFillScratch : 0;
    device.workspace += ids * (prefetched ? sort + fill : std::max(sort, fill));
  }

  double world_;
  double host_size_;
  double domains_;
  bool on_cpu_;
  Pipeline pipeline_;
  std::vector<Bandwidths> rates_;
  std::vector<TorchRecTable> tables_;
};

}  // namespace

std::unique_ptr<CostModel> make_torchrec_model(const Spec& spec) {
  return std::make_unique<TorchRecModel>(spec);
}

}  // namespace rowstow::internal
