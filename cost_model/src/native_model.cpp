// What rowstow's own runtime takes. docs/cost-models.md has the formulas.

#include <cmath>

#include "models.hpp"
#include "row_exchange.hpp"
#include "rowstow/cost_model/internal/memory_slowdown.hpp"
#include "rowstow/cost_model/step_time.hpp"

namespace rowstow::internal {
namespace {

using enum ComputeKernel;
using enum TimeTerm;

/// Sets fill unevenly, so pinned rows may take only this share of a cache.
constexpr double kPinnedShare = 0.75;

class NativeModel final : public CostModel {
 public:
  explicit NativeModel(const Spec& spec)
      : layout_(spec),
        timing_(spec.topology.timing),
        world_(spec.topology.world_size),
        domain_size_(spec.topology.domain_size()),
        dense_ms_(dense_ms_of(spec)),
        routes_ahead_(timing_.overlaps && pipeline_of(spec) != Pipeline::kNone),
        overlaps_(timing_.overlaps && pipeline_of(spec) == Pipeline::kPrefetch) {
    const double touched = timing_.on_chip_saving > 0 ? touched_bytes(spec) : 0;
    const double slowdown = memory_slowdown(timing_, touched, spec.topology.local_world_size);
    for (const Bandwidths& rate : rates_per_ms(spec.topology)) {
      ms_per_byte_.push_back(ms_per_byte_of(rate, spec.topology.compute_device, slowdown));
    }
    tables_.reserve(spec.tables.size());
    for (std::size_t i = 0; i < spec.tables.size(); ++i) {
      tables_.push_back(facts_of(spec, spec.tables[i], layout_.table(i)));
      any_trained_ = any_trained_ || tables_.back().trained();
    }
  }

  Cost shard_cost(const ShardQuery& shard) const override {
    Cost cost;
    if (shard.size.rows == 0) return cost;
    cost.memory =
        layout_.table(shard.table).shard_bytes(shard.split, shard.size, shard.cache_load_factor);
    const Work work = work_of(shard);
    add_forward(shard, work, cost);
    if (shard.split.compute_kernel == kFusedUvmCaching) add_cache(shard, work, cost);
    if (const auto& pruning = tables_[shard.table].pruning)
      add_pruning(shard, *pruning, work, cost);
    if (tables_[shard.table].trained()) add_update(shard, work, cost);
    if (world_ > 1 && shard.split.sharding_type == ShardingType::kDataParallel) {
      add_all_reduce(shard, work, cost);
    } else if (world_ > 1) {
      if (layout_.table(shard.table).deduplicates(shard.split)) {
        row_exchange(shard.table, shard.rank).add_owner(shard, cost);
      } else {
        add_exchange(shard, work, cost);
      }
      if (shares_squares(shard)) add_squares(shard, work, cost);
    }
    return cost;
  }

  Cost every_rank_cost(std::size_t index, const Split& split, int rank) const override {
    const TableFacts& table = tables_[index];
    const TableLayout& layout = layout_.table(index);
    const double per_byte = ms_per_byte_[rank].memory;
    const auto bags = static_cast<double>(layout.bags());
    const double ids = table.traffic.ids_per_rank();
    Cost cost{.memory = layout.every_rank_bytes(split)};
    if (layout.deduplicates(split)) {
      row_exchange(index, rank).add_source(split, cost);
      return cost;
    }
    cost[kInput] = per_byte * split.column_parts *
                   (timing_.routed_id_bytes * ids + timing_.bag_bytes * bags * split.row_parts);
    if (layout.is_direct(split)) return cost;

    // What arrives is added up and put in the caller's order; gradients go the other way.
    const auto merge_ms = [&](double wire_bytes) {
      const auto of_rows = [&](double rows, double sums) {
        return per_byte * timing_.merge * (rows * table.width) *
               (sums * wire_bytes + table.output_bytes);
      };
      return of_rows(ids * table.sequence_share, 1) +
             of_rows(table.pooled_bags, split.row_parts / group_size(index, split));
    };
    cost[kForwardComms] = merge_ms(table.forward_bytes);
    if (table.trained()) cost[kBackwardComms] = merge_ms(table.backward_bytes);
    return cost;
  }

  Cost fixed_cost(int /*rank*/) const override {
    Cost cost{.memory = layout_.fixed_bytes()};
    cost[kInput] = timing_.step_us * kMsPerMicrosecond;
    if (world_ == 1) return cost;
    const double collective = (timing_.collective_us + timing_.message_us * (world_ - 1) +
                               (world_ > domain_size_ ? timing_.network_us : 0)) *
                              kMsPerMicrosecond;
    cost[kInput] += 2 * collective;  // the counts, and then the ids
    cost[kForwardComms] = collective;
    // The gradients, and the two rounds of the all-reduce that all tables share.
    if (any_trained_) cost[kBackwardComms] = 3 * collective;
    return cost;
  }

  std::array<std::size_t, kTimeTerms> phases() const override {
    // In the order of TimeTerm. Both directions of the exchange wait for the same rank. Where ids
    // travel beside the step, no collective stands between an update and the next lookup.
    return {0,
            overlaps_ ? kOverlappedPhase : 0,
            0,
            kExchangePhase,
            kExchangePhase,
            routes_ahead_ ? 0U : 2U};
  }
  Rating rating() const override { return {.cover_ms = overlaps_ ? dense_ms_ : 0}; }

  CacheSizes cache_sizes(std::size_t index) const override {
    // Both ends of a chord are rounded up to whole sets, and each of five arrays is padded.
    const TableFacts& table = tables_[index];
    const Bytes line = layout_.table(index).line_bytes(static_cast<std::int64_t>(table.width));
    return {.load_factors = table.load_factors,
            .hbm_slack = kCacheWays * (line + 17) + 5 * padded_bytes(256)};
  }

  std::vector<std::int64_t> hot_rows(std::size_t table, RowOrder order) const override {
    return tables_[table].traffic.hot_rows(order);
  }

 private:
  MsPerByte ms_per_byte_of(const Bandwidths& rate, ComputeDevice device, double slowdown) const {
    const bool on_cpu = device == ComputeDevice::kCpu;
    MsPerByte per_byte{.memory = slowdown / (on_cpu ? rate.ddr : rate.hbm),
                       .host = slowdown / (on_cpu ? rate.ddr : rate.host_link),
                       .in_domain = world_ > 1 ? slowdown * timing_.wire / rate.intra_host : 0,
                       .across_domains = world_ > domain_size_
                                             ? slowdown * timing_.network_wire / rate.inter_host
                                             : 0};
    per_byte.all_peers =
        (domain_size_ - 1) * per_byte.in_domain + (world_ - domain_size_) * per_byte.across_domains;
    return per_byte;
  }

  RowExchange row_exchange(std::size_t table, int rank) const {
    return {timing_,
            ms_per_byte_[rank],
            tables_[table],
            layout_.table(table),
            domain_size_,
            world_ / domain_size_,
            static_cast<double>(tables_.size())};
  }

  /// How many row shards add their sums on one host.
  double group_size(std::size_t table, const Split& split) const {
    return layout_.table(table).reduces_in_host(split)
               ? std::min<double>(split.row_parts, domain_size_)
               : 1;
  }

  Work work_of(const ShardQuery& shard) const {
    const TableFacts& table = tables_[shard.table];
    const TableLayout& layout = layout_.table(shard.table);
    const auto [ids, distinct] = table.traffic.of(shard);
    const double sources = shard.split.sharding_type == ShardingType::kDataParallel ? 1 : world_;
    const auto columns = static_cast<double>(shard.size.columns);
    double from_host = shard.split.compute_kernel == kFusedUvm ? 1 : 0;
    if (shard.split.compute_kernel == kFusedUvmCaching && table.pinned_factor > 0) {
      // Rows that find no line free are served from where they are.
      from_host = std::max(0.0, 1 - shard.cache_load_factor / table.pinned_factor);
    }
    Work work{.ids = ids,
              .distinct = distinct,
              .sources = sources,
              .sequence_outputs = ids * table.sequence_share,
              .pooled_outputs = sources * table.pooled_bags,
              .columns = columns,
              .row_bytes = in_sectors(columns * table.element_bytes),
              .line_bytes = in_sectors(static_cast<double>(layout.line_bytes(shard.size.columns))),
              .output_bytes = in_sectors(columns * table.output_bytes),
              .gradient_bytes = in_sectors(columns * table.output_bytes),
              .bags = sources * static_cast<double>(layout.bags()),
              .from_host = from_host};
    if (!layout.deduplicates(shard.split)) return work;
    // Each source's requests are a sequence of one bag.
    work.sequence_outputs = ids;
    work.pooled_outputs = 0;
    work.output_bytes = in_sectors(layout.row_format().row_bytes(shard.size.columns));
    work.gradient_bytes = in_sectors(layout.row_format().gradient_bytes(shard.size.columns));
    work.bags = sources;
    return work;
  }

  void add_forward(const ShardQuery& shard, const Work& work, Cost& cost) const {
    const MsPerByte& per_byte = ms_per_byte_[shard.rank];
    cost[kInput] = timing_.shard_us * kMsPerMicrosecond +
                   per_byte.memory *
                       (timing_.sorted_id_bytes * work.ids +
                        timing_.sorted_row_bytes * work.distinct + timing_.bag_bytes * work.bags);

    const double first = work.distinct * work.row_bytes;
    const double repeated = (work.ids - work.distinct) * work.row_bytes;
    cost[kLookup] = per_byte.memory * lookup_bytes(timing_, work.ids, work.distinct, work.row_bytes,
                                                   work.outputs() * work.output_bytes) +
                    per_byte.host * work.from_host *
                        (timing_.host_read * first + timing_.host_repeat * repeated);
  }

  void add_cache(const ShardQuery& shard, const Work& work, Cost& cost) const {
    const TableFacts& table = tables_[shard.table];
    const MsPerByte& per_byte = ms_per_byte_[shard.rank];
    const double misses = work.distinct * table.traffic.curve().miss_share(shard.cache_load_factor);
    const double passages = timing_.host_read + (table.trained() ? timing_.host_write : 0);
    cost[kLookup] += per_byte.memory * timing_.cached_id_bytes * work.ids;
    cost[kPrefetch] =
        per_byte.memory * (timing_.probe_bytes * work.distinct + timing_.miss_bytes * misses) +
        per_byte.host * passages * misses * work.line_bytes;
  }

  /// Scattered reads of the map, the counters that a batch adds to, and a step's share of the pass
  /// over all ids that reassigns rows.
  void add_pruning(const ShardQuery& shard, const Pruning& pruning, const Work& work,
                   Cost& cost) const {
    const double scores = pruning.has_scores() ? 1 : 0;
    const double counters = scores + 1 / static_cast<double>(pruning.sample_interval);
    const double batch = work.ids * (timing_.routed_id_bytes + kSectorBytes * (1 + 2 * counters)) +
                         work.distinct * kSectorBytes;
    // Four reads of the map and of what decides, and then the decay of each counter.
    const double deciding = pruning.evict_by == EvictBy::kScores ? 8 : 4;
    const double pass = static_cast<double>(shard.size.rows) * tables_[shard.table].ids_per_row *
                        (4 * (1 + deciding) + 2 * (4 + 8 * scores));
    cost[kInput] +=
        ms_per_byte_[shard.rank].memory * (batch + pass / static_cast<double>(pruning.interval));
  }

  /// Device-memory bytes for updating these rows from gradients that are already added up.
  double update_bytes(const TableFacts& table, const Work& work, double rows) const {
    const double rounded = table.element_bytes < kFloatBytes ? work.columns : 0;
    const bool rowwise = table.optimizer == OptimizerType::kRowwiseAdagrad;
    return rows * (timing_.updated_row_bytes + (rowwise ? timing_.rowwise_bytes : 0) +
                   timing_.update * 2 * work.line_bytes + timing_.rounding_bytes * rounded);
  }

  void add_update(const ShardQuery& shard, const Work& work, Cost& cost) const {
    const TableFacts& table = tables_[shard.table];
    const MsPerByte& per_byte = ms_per_byte_[shard.rank];
    const double gradient_pass =
        gradient_pass_bytes(timing_, work.ids, work.outputs(), work.gradient_bytes);
    double bytes = gradient_pass + update_bytes(table, work, work.distinct);
    if (shares_squares(shard)) bytes += gradient_pass;
    if (table.weighted && !layout_.table(shard.table).deduplicates(shard.split)) {
      bytes += gradient_pass + timing_.repeat_read * work.ids * work.row_bytes;
    }
    cost[kUpdate] = per_byte.memory * bytes + per_byte.host * work.from_host * work.distinct *
                                                  work.line_bytes *
                                                  (timing_.host_read + timing_.host_write);
  }

  bool shares_squares(const ShardQuery& shard) const {
    return tables_[shard.table].optimizer == OptimizerType::kRowwiseAdagrad &&
           shard.split.column_parts > 1;
  }

  /// Charged to the shard's rank: no rank receives more than the busiest one sends.
  void add_exchange(const ShardQuery& shard, const Work& work, Cost& cost) const {
    const TableFacts& table = tables_[shard.table];
    const MsPerByte& per_byte = ms_per_byte_[shard.rank];
    const double ids_per_source = work.ids / world_;
    const auto bags = static_cast<double>(layout_.table(shard.table).bags());
    cost[kInput] += per_byte.all_peers *
                    (ids_per_source * layout_.table(shard.table).id_bytes() + bags * kOffsetBytes);

    const double group = group_size(shard.table, shard.split);
    double ms_per_byte = per_byte.all_peers / group;
    if (group > 1) {
      ms_per_byte += world_ * ((1 - 1 / group) * per_byte.in_domain +
                               (1 + 1 / group) * timing_.merge * per_byte.memory);
    }
    // Only pooled sums can be added up inside a host.
    const double ms_per_element_byte =
        ms_per_byte * (work.pooled_outputs / world_ * work.columns) +
        per_byte.all_peers * (work.sequence_outputs / world_ * work.columns);
    cost[kForwardComms] = ms_per_element_byte * table.forward_bytes;
    if (!table.trained()) return;
    cost[kBackwardComms] = ms_per_element_byte * table.backward_bytes;
    if (table.weighted) cost[kBackwardComms] += per_byte.all_peers * ids_per_source * kFloatBytes;
  }

  void add_squares(const ShardQuery& shard, const Work& work, Cost& cost) const {
    const MsPerByte& per_byte = ms_per_byte_[shard.rank];
    const bool one_domain = shard.split.sharding_type == ShardingType::kTableColumnWise;
    const double link = one_domain ? per_byte.in_domain : per_byte.all_peers / (world_ - 1);
    cost[kBackwardComms] += link * (shard.split.column_parts - 1) * work.ids * kFloatBytes;
  }

  /// Replicas add up dense gradients, and then each updates every row that any of them saw.
  void add_all_reduce(const ShardQuery& shard, const Work& work, Cost& cost) const {
    const TableFacts& table = tables_[shard.table];
    if (!table.trained()) return;
    const MsPerByte& per_byte = ms_per_byte_[shard.rank];
    const double dense = static_cast<double>(shard.size.rows) * (work.columns + 1) * kFloatBytes;
    cost[kBackwardComms] =
        dense * (2 * per_byte.all_peers / world_ + 3 * timing_.merge * per_byte.memory);
    cost[kUpdate] +=
        per_byte.memory * update_bytes(table, work, table.traffic.curve().unique_lookups());
  }

  Layout layout_;
  Timing timing_;
  double world_;
  double domain_size_;
  double dense_ms_;
  bool routes_ahead_;
  bool overlaps_;
  bool any_trained_ = false;
  std::vector<MsPerByte> ms_per_byte_;
  std::vector<TableFacts> tables_;
};

}  // namespace

TableFacts facts_of(const Spec& spec, const Table& table, const TableLayout& layout) {
  TableTraffic traffic(spec, table, layout);
  const double pinned = traffic.curve().distinct_rows(1 + pipeline_shape(spec).depth) /
                        static_cast<double>(physical_rows(table));
  auto factors = cache_load_factors(table, traffic.curve(), pinned / kPinnedShare, {pinned});
  const DataType output = output_type_of(spec, table);
  const Comms comms = spec.training.comms.value_or(Comms{output, output});
  double sequence_ids = 0;
  double pooled_bags = 0;
  for (const Feature& feature : features_of(table)) {
    const auto bags = static_cast<double>(feature.batch_size.value_or(batch_per_rank(spec)));
    if (pooling_of(table, feature) == Pooling::kNone) {
      sequence_ids += feature.pooling_factor * bags;
    } else {
      pooled_bags += bags;
    }
  }
  const double sequence_share = sequence_ids > 0 ? sequence_ids / traffic.ids_per_rank() : 0;
  return {.traffic = std::move(traffic),
          .width = static_cast<double>(table.embedding_dim),
          .element_bytes = static_cast<double>(size_of(table.data_type)),
          .output_bytes = static_cast<double>(size_of(output)),
          .forward_bytes = static_cast<double>(size_of(comms.forward)),
          .backward_bytes = static_cast<double>(size_of(comms.backward)),
          .optimizer = optimizer_of(spec, table).type,
          .sequence_share = sequence_share,
          .pooled_bags = pooled_bags,
          .weighted = table.weighted,
          .pinned_factor = pinned,
          .load_factors = std::move(factors),
          .pruning = table.pruning,
          .ids_per_row = static_cast<double>(table.num_embeddings) /
                         static_cast<double>(physical_rows(table))};
}

std::unique_ptr<CostModel> make_native_model(const Spec& spec) {
  return std::make_unique<NativeModel>(spec);
}

}  // namespace rowstow::internal
