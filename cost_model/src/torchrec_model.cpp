// The figures of TorchRec 1.9's planner, quirks included. docs/cost-models.md has the formulas.

#include <cmath>

#include "models.hpp"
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

Bytes ceil_bytes(double bytes) { return static_cast<Bytes>(std::ceil(bytes)); }

struct TorchRecTable {
  double rows;
  double width;
  double element_bytes;
  double output_bytes;
  /// In one rank's batch.
  double ids;
  double outputs;
  /// Optimizer state per byte of weights.
  double state_factor;
  bool sequence;
  bool weighted;
  bool trained;
  MissCurve curve;
  std::vector<double> load_factors;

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
        local_(spec.topology.local_world_size),
        hosts_(spec.topology.host_count()),
        on_cpu_(spec.topology.compute_device == ComputeDevice::kCpu),
        pipeline_(pipeline_of(spec)),
        comms_(spec.training.comms),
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

  std::array<std::size_t, kTimeTerms> phases() const override { return {}; }
  Rating rating() const override { return {}; }

  CacheSizes cache_sizes(std::size_t table) const override {
    // A chord of 1/x over a ratio r lies above it by a factor of at most (1 + r)^2 / 4r.
    const double chord = (1 + kRateStep) * (1 + kRateStep) / (4 * kRateStep);
    return {tables_[table].load_factors, pipeline_ == Pipeline::kPrefetch ? 0 : 1 - 1 / chord,
            /*hbm_slack=*/8};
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
    double outputs = 0;
    for (const Feature& feature : features_of(table)) {
      outputs += (sequence ? feature.pooling_factor : std::min(1.0, feature.pooling_factor)) *
                 static_cast<double>(feature.batch_size.value_or(batch_per_rank(spec)));
    }
    const auto rows = static_cast<double>(table.num_embeddings);
    const auto width = static_cast<double>(table.embedding_dim);
    const OptimizerType optimizer = optimizer_of(spec, table).type;
    MissCurve curve = miss_curve(spec, table);
    const int in_flight = 1 + pipeline_shape(spec).depth;
    auto factors = cache_load_factors(table, curve, curve.distinct_rows(in_flight) / rows, extra);
    return {.rows = rows,
            .width = width,
            .element_bytes = static_cast<double>(size_of(table.data_type)),
            .output_bytes = static_cast<double>(size_of(output_type_of(spec, table))),
            .ids = ids_per_rank(spec, table),
            .outputs = outputs,
            .state_factor = state_factor(optimizer, width),
            .sequence = sequence,
            .weighted = table.weighted,
            .trained = optimizer != OptimizerType::kNone,
            .curve = std::move(curve),
            .load_factors = std::move(factors)};
  }

  /// What a shard receives and produces in one step.
  struct Traffic {
    double ids;
    double output_elements;
  };

  Traffic traffic_of(const ShardQuery& shard) const {
    const TorchRecTable& table = tables_[shard.table];
    const double served = shard.split.sharding_type == kDataParallel ? 1 : world_;
    const double ids = table.ids / shard.split.row_parts * served;
    const double outputs = table.sequence ? ids : table.outputs * served;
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
    const Traffic traffic = traffic_of(shard);
    const double kernel = kernel_rate(shard);
    const bool quantised = comms_ && type != kDataParallel;
    const double forward_bytes = quantised ? size_of(comms_->forward) : table.element_bytes;
    const double backward_bytes = quantised ? size_of(comms_->backward) : table.element_bytes;

    const bool whole_rows = type == kTableWise || type == kColumnWise || type == kTableColumnWise;
    const double penalty = !whole_rows ? 1 : width < 64 ? 1.75 : width < 128 ? 1.15 : 1;
    const double id_bytes = std::ceil(kIdBytes * traffic.ids) * (table.weighted ? 2 : 1);
    const double row_bytes =
        traffic.ids * (whole_rows ? std::max(width, 32.0) : width) * table.element_bytes;
    const double output_bytes = traffic.output_elements * forward_bytes;
    cost[kLookup] = (id_bytes + row_bytes + output_bytes) * penalty / kernel;

    double ms_per_wire_byte =
        traffic.output_elements / (hosts_ > 1 ? rate.inter_host : rate.intra_host);
    if (type == kDataParallel) ms_per_wire_byte = 0;
    if (type == kTableRowWise || type == kGridShard) {
      ms_per_wire_byte = traffic.output_elements / rate.intra_host;
      if (hosts_ > 1) ms_per_wire_byte += table.outputs * hosts_ * width / rate.inter_host;
    }
    cost[kForwardComms] = ms_per_wire_byte * forward_bytes;
    if (shard.split.compute_kernel == kFusedUvmCaching) {
      cost[kPrefetch] = table.curve.misses(shard.cache_load_factor) * width * table.element_bytes /
                        (shard.split.row_parts * rate.host_link);
    }
    if (!table.trained) return;

    cost[kUpdate] = cost[kLookup] * (table.weighted ? kWeightedBackwardFactor : kBackwardFactor);
    cost[kBackwardComms] = ms_per_wire_byte * backward_bytes;
    if (type == kDataParallel) {
      const double nodes = std::min(hosts_, 2.0);
      const double all_reduce =
          table.bytes() * (2 * nodes - 1) / nodes / (rate.inter_host * local_);
      cost[kBackwardComms] =
          all_reduce * (hosts_ > 2 ? 2 : 1) + kDenseUpdateFactor * table.bytes() / kernel;
    } else if (!whole_rows) {
      cost[kBackwardComms] +=
          kGradientCopyFactor * traffic.output_elements * backward_bytes / kernel;
    }
  }

  /// The shard's share of `table_bytes`, and its optimizer state.
  TierBytes stored(const ShardQuery& shard, double table_bytes) const {
    const TorchRecTable& table = tables_[shard.table];
    // The wider type keeps a whole quotient whole, as Python's integer arithmetic does.
    using Wide = long double;
    const Wide share = Wide{table_bytes} *
                       (static_cast<Wide>(shard.size.rows) * shard.size.columns) /
                       (Wide{table.rows} * table.width);
    const Bytes weights = ceil_bytes(static_cast<double>(share));
    return {.weights = weights,
            .optimizer_state = ceil_bytes(static_cast<double>(weights) * table.state_factor)};
  }

  void add_memory(const ShardQuery& shard, Cost& cost) const {
    const TorchRecTable& table = tables_[shard.table];
    const ComputeKernel kernel = shard.split.compute_kernel;
    TierBytes& device = on_cpu_ ? cost.memory.host : cost.memory.hbm;
    const bool offloaded = kernel == kFusedUvm || kernel == kFusedUvmCaching;
    (offloaded ? cost.memory.host : device) = stored(shard, table.bytes());
    if (kernel == kFusedUvmCaching) {
      const double cached = shard.cache_load_factor;
      device.cache_lines = stored(shard, std::nearbyint(table.bytes() * cached)).total();
      if (table.trained) {
        device.cache_metadata =
            ceil_bytes(static_cast<double>(shard.size.rows) * (4 + cached * 16));
      }
    }
    if (shard.size.rows == 0 || !table.trained) return;

    const Traffic traffic = traffic_of(shard);
    const Bytes ids = ceil_bytes(traffic.ids * kIdBytes);
    if (on_cpu_ || pipeline_ == Pipeline::kNone) {
      device.pipeline = ids;
      device.exchange = ceil_bytes(traffic.output_elements * table.output_bytes);
    } else if (pipeline_ == Pipeline::kSparseDist) {
      device.pipeline = 2 * ids;
    } else {
      device.pipeline = (kernel == kFusedUvmCaching ? 10 : 3) * ids;
    }
  }

  double world_;
  double local_;
  double hosts_;
  bool on_cpu_;
  Pipeline pipeline_;
  std::optional<Comms> comms_;
  std::vector<Bandwidths> rates_;
  std::vector<TorchRecTable> tables_;
};

}  // namespace

std::unique_ptr<CostModel> make_torchrec_model(const Spec& spec) {
  return std::make_unique<TorchRecModel>(spec);
}

}  // namespace rowstow::internal
