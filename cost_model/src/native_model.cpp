// What rowstow's own runtime takes. docs/cost-models.md has the formulas.

#include <cmath>
#include <mutex>

#include "id_maps.hpp"
#include "models.hpp"
#include "row_exchange.hpp"
#include "rowstow/cost_model/internal/memory_slowdown.hpp"
#include "rowstow/cost_model/step_time.hpp"
#include "rowstow/cost_model/stress.hpp"

namespace rowstow::internal {
namespace {

using enum ComputeKernel;
using enum TimeTerm;

class NativeModel final : public CostModel {
 public:
  explicit NativeModel(const Spec& spec)
      : spec_(spec),
        layout_(spec),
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
    for (auto rate : {&MsPerByte::memory, &MsPerByte::host, &MsPerByte::in_domain,
                      &MsPerByte::across_domains}) {
      const auto [least, most] = std::ranges::minmax(ms_per_byte_, {}, rate);
      if (least.*rate != most.*rate) unequal_rates_.push_back(rate);
    }
    tables_.reserve(spec.tables.size());
    for (std::size_t i = 0; i < spec.tables.size(); ++i) {
      tables_.push_back(facts_of(spec, spec.tables[i], layout_.table(i)));
      any_trained_ = any_trained_ || tables_.back().trained();
      any_hashed_ = any_hashed_ || tables_.back().hashed;
    }
  }

  Cost shard_cost(const ShardQuery& shard) const override {
    Cost cost;
    if (shard.size.rows == 0) return cost;
    cost.memory =
        layout_.table(shard.table).shard_bytes(shard.split, shard.size, shard.cache_load_factor);
    add_time(shard, work_of(shard), ms_per_byte_[shard.rank], cost);
    return cost;
  }

  /// Time is linear in a shard's rows and in its columns, but for three things: rows are read in
  /// whole sectors, a gradient's first read is dearer, and sums may or may not be added in a
  /// domain.
  LeastCost least_cost(const ShardQuery& whole) const override {
    const Split& split = whole.split;
    const TableLayout& layout = layout_.table(whole.table);
    Work work = work_of(whole, split.row_parts, split.column_parts);
    if (timing_.gradient > timing_.repeat_gradient) {
      work.first_gradients =
          std::min(work.sequence_outputs + work.pooled_outputs / split.row_parts, work.ids);
    } else if (split.row_parts > 1 || split.sharding_type != ShardingType::kTableWise) {
      work.first_gradients = work.ids;
    }
    Work apart = work;
    apart.group = 1;
    LeastCost least{.every_rank = every_rank_cost(whole.table, split, whole.rank)};
    for (const MsPerByte& part : parts_of(ms_per_byte_[whole.rank])) {
      Cost cost;
      add_time(whole, work, part, cost);
      if (work.group > 1) {
        Cost other;
        add_time(whole, apart, part, other);
        if (other.total_ms() < cost.total_ms()) cost = other;
      }
      least.parts.push_back(cost * (std::int64_t{split.row_parts} * split.column_parts));
    }
    if (!layout.deduplicates(split)) {
      work.ids = tables_[whole.table].traffic.hottest_ids();
      work.sequence_outputs = work.ids * tables_[whole.table].sequence_share;
      work.first_gradients = std::min(work.outputs(), work.ids);
      work.distinct = work.rows = 0;
      Cost cost;
      add_time(whole, work, ms_per_byte_[whole.rank], cost);
      least.hottest_ms = cost[kInput] + cost[kLookup] + cost[kUpdate];
    }
    const auto& pruning = tables_[whole.table].pruning;
    const Bytes rounding =
        (split.compute_kernel == kFusedUvmCaching ? cache_rounding_bytes(whole.table) : 0) +
        (tables_[whole.table].hashed ? kKeyRoundingBytes : 0);
    // A hashed table's last bucket may have a single row.
    set_least_bytes(layout, whole, pruning ? pruning->bucket_rows : 1, domain_size_, rounding,
                    least);
    return least;
  }

  Cost every_rank_cost(std::size_t index, const Split& split, int rank) const override {
    const TableFacts& table = tables_[index];
    const TableLayout& layout = layout_.table(index);
    const double per_byte = ms_per_byte_[rank].memory;
    const auto bags = static_cast<double>(layout.bags());
    const double ids = table.traffic.ids_per_rank();
    Cost cost{.memory = layout.every_rank_bytes(split)};
    if (layout.deduplicates(split)) {
      row_exchange(index, ms_per_byte_[rank]).add_source(split, cost);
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
    cost[kInput] = timing_.step_us * kMsPerMicrosecond * (any_hashed_ ? 1 + kHashingStepShare : 1);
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
    CacheSizes sizes = tables_[index].cache_sizes;
    sizes.hbm_slack = cache_rounding_bytes(index);
    return sizes;
  }

  std::vector<std::int64_t> hot_rows(std::size_t table, RowOrder order) const override {
    return tables_[table].traffic.hot_rows(order);
  }

  const CostModel* stressed() const override {
    std::call_once(stressed_once_, [this] { stressed_ = make_native_model(under_stress(spec_)); });
    return stressed_.get();
  }

 private:
  /// A cache is rounded up to whole sets, and each of its five arrays is padded.
  Bytes cache_rounding_bytes(std::size_t table) const {
    const Bytes line =
        layout_.table(table).line_bytes(static_cast<std::int64_t>(tables_[table].width));
    return kCacheWays * (line + 17) + 5 * padded_bytes(256);
  }

  /// Adds up to `whole`: first the rates that all ranks share, and then each other one alone.
  std::vector<MsPerByte> parts_of(const MsPerByte& whole) const {
    std::vector<MsPerByte> parts{whole};
    for (double MsPerByte::*rate : unequal_rates_) {
      parts.push_back({.microsecond = 0});
      std::swap(parts.back().*rate, parts.front().*rate);
    }
    for (MsPerByte& part : parts) add_up_peers(part);
    return parts;
  }

  void add_up_peers(MsPerByte& per_byte) const {
    per_byte.all_peers =
        (domain_size_ - 1) * per_byte.in_domain + (world_ - domain_size_) * per_byte.across_domains;
  }

  MsPerByte ms_per_byte_of(const Bandwidths& rate, ComputeDevice device, double slowdown) const {
    const bool on_cpu = device == ComputeDevice::kCpu;
    MsPerByte per_byte{.memory = slowdown / (on_cpu ? rate.ddr : rate.hbm),
                       .host = slowdown / (on_cpu ? rate.ddr : rate.host_link),
                       .in_domain = world_ > 1 ? slowdown * timing_.wire / rate.intra_host : 0,
                       .across_domains = world_ > domain_size_
                                             ? slowdown * timing_.network_wire / rate.inter_host
                                             : 0};
    add_up_peers(per_byte);
    return per_byte;
  }

  RowExchange row_exchange(std::size_t table, const MsPerByte& per_byte) const {
    return {timing_,
            per_byte,
            tables_[table],
            layout_.table(table),
            domain_size_,
            world_ / domain_size_,
            static_cast<double>(tables_.size())};
  }

  /// How many row shards add their sums on one host.
  double group_size(std::size_t table, const Split& split) const {
    if (!layout_.table(table).reduces_in_host(split)) return 1;
    return split.blocks_per_sum > 0 ? split.blocks_per_sum
                                    : std::min<double>(split.row_parts, domain_size_);
  }

  /// Of the mean piece, if the shard is cut further into so many row and column blocks. No cut of
  /// its columns reads fewer sectors.
  Work work_of(const ShardQuery& shard, double row_blocks = 1, double column_blocks = 1) const {
    const TableFacts& table = tables_[shard.table];
    const TableLayout& layout = layout_.table(shard.table);
    const ShardTraffic traffic = table.traffic.of(shard);
    const double ids = traffic.ids / row_blocks;
    const double sources = shard.split.sharding_type == ShardingType::kDataParallel ? 1 : world_;
    const double columns = static_cast<double>(shard.size.columns) / column_blocks;
    const auto sectors = [&](double bytes) {
      return std::max(in_sectors(bytes * column_blocks - 1e-6) / column_blocks, kSectorBytes);
    };
    // These sizes are linear in the columns, which need not be whole here.
    const auto for_columns = [&](auto bytes_of) {
      return static_cast<double>(bytes_of(0)) +
             static_cast<double>(bytes_of(1) - bytes_of(0)) * columns;
    };
    double from_host = shard.split.compute_kernel == kFusedUvm ? 1 : 0;
    if (shard.split.compute_kernel == kFusedUvmCaching && table.pinned_factor > 0) {
      // Rows that find no line free are served from where they are.
      from_host = std::max(0.0, 1 - shard.cache_load_factor / table.pinned_factor);
    }
    Work work{.ids = ids,
              .distinct = traffic.distinct_rows / row_blocks,
              .sources = sources,
              .sequence_outputs = ids * table.sequence_share,
              .pooled_outputs = sources * table.pooled_bags,
              .columns = columns,
              .row_bytes = sectors(columns * table.element_bytes),
              .line_bytes = sectors(for_columns([&](int n) { return layout.line_bytes(n); })),
              .output_bytes = sectors(columns * table.output_bytes),
              .gradient_bytes = sectors(columns * table.output_bytes),
              .bags = sources * static_cast<double>(layout.bags()),
              .from_host = from_host,
              .rows = static_cast<double>(shard.size.rows) / row_blocks,
              .group = group_size(shard.table, shard.split)};
    if (layout.deduplicates(shard.split)) {
      // Each source's requests are a sequence of one bag.
      const RowFormat& format = layout.row_format();
      const ShardRequests requests = table.traffic.requests(shard);
      work.requests = {requests.per_near_rank / row_blocks, requests.per_far_domain / row_blocks};
      work.wire_row_bytes = for_columns([&](int n) { return format.row_bytes(n); });
      work.wire_gradient_bytes = for_columns([&](int n) { return format.gradient_bytes(n); });
      work.sequence_outputs = ids;
      work.pooled_outputs = 0;
      work.output_bytes = sectors(work.wire_row_bytes);
      work.gradient_bytes = sectors(work.wire_gradient_bytes);
      work.bags = sources;
    }
    work.first_gradients = std::min(work.outputs(), ids);
    return work;
  }

  void add_time(const ShardQuery& shard, const Work& work, const MsPerByte& per_byte,
                Cost& cost) const {
    const TableFacts& table = tables_[shard.table];
    add_forward(work, per_byte, cost);
    if (shard.split.compute_kernel == kFusedUvmCaching) add_cache(shard, work, per_byte, cost);
    if (table.pruning)
      cost[kInput] += per_byte.memory * pruning_bytes(timing_, table, *table.pruning, work);
    if (table.hashed) add_hashing(shard, work, per_byte, cost);
    if (table.trained()) add_update(shard, work, per_byte, cost);
    if (world_ == 1) return;
    if (shard.split.sharding_type == ShardingType::kDataParallel) {
      return add_all_reduce(shard, work, per_byte, cost);
    }
    if (layout_.table(shard.table).deduplicates(shard.split)) {
      row_exchange(shard.table, per_byte).add_owner(work, cost);
    } else {
      add_exchange(shard, work, per_byte, cost);
    }
    if (shares_squares(shard)) add_squares(shard, work, per_byte, cost);
  }

  void add_forward(const Work& work, const MsPerByte& per_byte, Cost& cost) const {
    cost[kInput] = timing_.shard_us * per_byte.microsecond +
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

  void add_cache(const ShardQuery& shard, const Work& work, const MsPerByte& per_byte,
                 Cost& cost) const {
    const TableFacts& table = tables_[shard.table];
    const double misses = work.distinct * table.traffic.curve().miss_share(shard.cache_load_factor);
    const double passages = timing_.host_read + (table.trained() ? timing_.host_write : 0);
    cost[kLookup] += per_byte.memory * timing_.cached_id_bytes * work.ids;
    cost[kPrefetch] =
        per_byte.memory * (timing_.probe_bytes * work.distinct + timing_.miss_bytes * misses) +
        per_byte.host * passages * misses * work.line_bytes;
  }

  /// In the steady state, the keys that are admitted are those that had lost their rows.
  void add_hashing(const ShardQuery& shard, const Work& work, const MsPerByte& per_byte,
                   Cost& cost) const {
    const TableFacts& table = tables_[shard.table];
    const MissCurve& curve = table.traffic.curve();
    // A replica admits the keys of all ranks.
    const bool told = shard.split.sharding_type == ShardingType::kDataParallel && world_ > 1;
    const double ids = told ? work.ids * world_ : work.ids;
    const double distinct = told ? std::min(ids, curve.unique_lookups()) : work.distinct;
    const double admitted = table.trained() ? distinct * curve.miss_share(1) : 0;
    const double per_row_byte = shard.split.compute_kernel == kFusedUvm
                                    ? per_byte.host * timing_.host_write
                                    : per_byte.memory * timing_.output;
    cost[kInput] += per_byte.memory * hashing_bytes(timing_, ids, distinct, admitted) +
                    per_row_byte * admitted * work.line_bytes;
    if (told) cost[kInput] += per_byte.all_peers * told_key_bytes(layout_.table(shard.table));
  }

  /// Device-memory bytes for updating these rows from gradients that are already added up.
  double update_bytes(const TableFacts& table, const Work& work, double rows) const {
    const double rounded = table.element_bytes < kFloatBytes ? work.columns : 0;
    const bool rowwise = table.optimizer == OptimizerType::kRowwiseAdagrad;
    return rows * (timing_.updated_row_bytes + (rowwise ? timing_.rowwise_bytes : 0) +
                   timing_.update * 2 * work.line_bytes + timing_.rounding_bytes * rounded);
  }

  void add_update(const ShardQuery& shard, const Work& work, const MsPerByte& per_byte,
                  Cost& cost) const {
    const TableFacts& table = tables_[shard.table];
    const double gradient_pass =
        gradient_pass_bytes(timing_, work.ids, work.first_gradients, work.gradient_bytes);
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
  void add_exchange(const ShardQuery& shard, const Work& work, const MsPerByte& per_byte,
                    Cost& cost) const {
    const TableFacts& table = tables_[shard.table];
    const double ids_per_source = work.ids / world_;
    const auto bags = static_cast<double>(layout_.table(shard.table).bags());
    cost[kInput] += per_byte.all_peers *
                    (ids_per_source * layout_.table(shard.table).id_bytes() + bags * kOffsetBytes);

    const double group = work.group;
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

  void add_squares(const ShardQuery& shard, const Work& work, const MsPerByte& per_byte,
                   Cost& cost) const {
    const bool one_domain = shard.split.sharding_type == ShardingType::kTableColumnWise;
    const double link = one_domain ? per_byte.in_domain : per_byte.all_peers / (world_ - 1);
    cost[kBackwardComms] += link * (shard.split.column_parts - 1) * work.ids * kFloatBytes;
  }

  /// Replicas add up dense gradients, and then each updates every row that any of them saw.
  void add_all_reduce(const ShardQuery& shard, const Work& work, const MsPerByte& per_byte,
                      Cost& cost) const {
    const TableFacts& table = tables_[shard.table];
    if (!table.trained()) return;
    const double dense = work.rows * (work.columns + 1) * kFloatBytes;
    cost[kBackwardComms] =
        dense * (2 * per_byte.all_peers / world_ + 3 * timing_.merge * per_byte.memory);
    cost[kUpdate] +=
        per_byte.memory * update_bytes(table, work, table.traffic.curve().unique_lookups());
  }

  Spec spec_;
  mutable std::once_flag stressed_once_;
  mutable std::unique_ptr<CostModel> stressed_;
  Layout layout_;
  Timing timing_;
  double world_;
  double domain_size_;
  double dense_ms_;
  bool routes_ahead_;
  bool overlaps_;
  bool any_trained_ = false;
  bool any_hashed_ = false;
  std::vector<MsPerByte> ms_per_byte_;
  std::vector<double MsPerByte::*> unequal_rates_;
  std::vector<TableFacts> tables_;
};

}  // namespace

std::unique_ptr<CostModel> make_native_model(const Spec& spec) {
  return std::make_unique<NativeModel>(spec);
}

}  // namespace rowstow::internal
