#include "rowstow/spec/layout.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "rowstow/spec/error.hpp"

namespace rowstow {
namespace {

// Sizes of the runtime's records. It checks every array that it carves against these sums.
constexpr Bytes kId = 8, kOffset = 4, kCallerOffset = 8, kFloat = 4;
/// Per id and batch: its use, the address of its row, its sorted position and its run.
constexpr Bytes kLookupRecords = 16 + 8 + 4 + 16;
/// Per cached id and batch: the run's line, the id's run and a late fill.
constexpr Bytes kCachedRecords = 8 + 4 + 4;
/// Per id, once: two buffers of keys and of positions, and CUB's share.
constexpr Bytes kSortRecords = 2 * (8 + 4) + sort_workspace_bytes(1) - sort_workspace_bytes(0);
/// Per cached id, once: the list of a set's misses, and a move.
constexpr Bytes kMissRecords = 4 + 16;
constexpr Bytes kTrail = 8, kTag = 8, kLineUse = 8, kSet = 16, kTally = 64, kFault = 32;
constexpr Bytes kTableView = 128, kFeatureView = 64, kPieceView = 48, kShardView = 384,
                kSegmentView = 64, kArrivalView = 32, kMergeView = 56, kMergeInput = 16;
/// Per piece or arrival, and batch: its two counts, and where its sequence rows lie in each pass.
constexpr Bytes kCounts = 2 * 4, kParcelStarts = 2 * 8;
/// Of a pruned table: per id, per row, per shard and per exported id.
constexpr Bytes kMapEntry = 1, kUtility = 4, kScore = 8, kFreshFlag = 1, kLedgerView = 192,
                kScoreRecord = 16;
/// Aligns one matrix of a message.
constexpr Bytes kMatrixPadding = 32;
/// Guard and alignment of an array that all tables share.
constexpr Bytes kArrayPadding = 512;

/// How many of the hottest rows may be expected to fall into one scrambled block.
constexpr double kHotRows = 3;

std::int64_t rounded_up(double count) { return static_cast<std::int64_t>(std::ceil(count - 1e-9)); }

MemoryBytes in_tiers(MemoryBytes bytes, bool on_cpu) {
  if (on_cpu) bytes.host += std::exchange(bytes.hbm, {});
  return bytes;
}

}  // namespace

bool fills_hosts(const std::vector<int>& ranks, const Topology& topology) {
  const int local = topology.domain_size();
  if (local <= 1 || local == topology.world_size || std::ssize(ranks) % local != 0) return false;
  for (int i = 0; i < std::ssize(ranks); ++i) {
    const bool follows =
        i % local == 0 ? i == 0 || ranks[i] > ranks[i - 1] : ranks[i] == ranks[i - 1] + 1;
    if (!follows || ranks[i] % local != i % local) return false;
  }
  return true;
}

Split split_of(const TablePlan& table, const Topology& topology) {
  // Naming every field makes a new one fail to compile until it is carried over.
  const auto& [name, module, type, kernel, load_factor, row_order, shards] = table;
  Split split{.sharding_type = type, .compute_kernel = kernel, .row_order = row_order};
  if (type == ShardingType::kDataParallel || shards.empty()) return split;
  std::map<std::int64_t, std::vector<const Shard*>> columns;
  for (const Shard& shard : shards) columns[shard.offset.columns].push_back(&shard);
  split.column_parts = static_cast<int>(columns.size());
  split.row_parts = static_cast<int>((shards.size() + columns.size() - 1) / columns.size());
  split.fills_hosts = std::ranges::all_of(columns, [&](auto& column) {
    std::ranges::sort(column.second, {}, [](const Shard* shard) { return shard->offset.rows; });
    std::vector<int> ranks;
    for (const Shard* shard : column.second) {
      if (shard->size.rows == 0) return false;
      ranks.push_back(shard->rank);
    }
    return fills_hosts(ranks, topology);
  });
  return split;
}

PipelineShape pipeline_shape(const Spec& spec) {
  const Pipeline pipeline = pipeline_of(spec);
  if (pipeline == Pipeline::kNone) return {};
  PipelineShape shape;
  shape.depth = pipeline == Pipeline::kPrefetch ? spec.training.prefetch_depth : 0;
  shape.lookahead = std::max({spec.training.lookahead.value_or(0), shape.depth, 1});
  shape.window = shape.lookahead + (spec.topology.world_size > 1 ? 2 : 1);
  shape.slots = shape.window + 1;
  return shape;
}

std::int64_t cache_slots(std::int64_t shard_rows, double load_factor) {
  if (shard_rows == 0) return 0;
  const std::int64_t sets = rounded_up(load_factor * static_cast<double>(shard_rows) / kCacheWays);
  return std::max<std::int64_t>(sets, 1) * kCacheWays;
}

TableLayout::TableLayout(const Spec& spec, const Table& table, const IdBytes& per_id)
    : ids_(table.num_embeddings),
      rows_(physical_rows(table)),
      dim_(table.embedding_dim),
      features_(std::max<std::int64_t>(std::ssize(table.features), 1)),
      element_bytes_(size_of(table.data_type)),
      output_bytes_(size_of(output_type_of(spec, table))),
      wire_bytes_(output_bytes_),
      per_id_(per_id),
      world_size_(spec.topology.world_size),
      domain_size_(spec.topology.domain_size()),
      slots_(pipeline_shape(spec).slots),
      optimizer_(optimizer_of(spec, table).type),
      padded_(table.padding_idx.has_value()),
      weighted_(table.weighted),
      worst_case_(table.max_pooling_factor.has_value()),
      on_cpu_(spec.topology.compute_device == ComputeDevice::kCpu),
      zipf_(zipf_of(spec, table)) {
  if (table.pruning) {
    buckets_.emplace(ids_, *table.pruning);
    score_bytes_ = table.pruning->has_scores() ? kScore : 0;
  }
  if (const auto& comms = spec.training.comms) {
    wire_bytes_ = std::max(size_of(comms->forward), size_of(comms->backward));
  }
  const std::int64_t batch = batch_per_rank(spec);
  const auto add = [&](std::int64_t samples, Pooling pooling) {
    bags_ += samples;
    sequence_ = sequence_ || pooling == Pooling::kNone;
    pooled_bags_ += pooling == Pooling::kNone ? 0 : samples;
  };
  if (table.features.empty()) add(batch, table.pooling);
  for (const Feature& feature : table.features) {
    add(feature.batch_size.value_or(batch), pooling_of(table, feature));
  }
  const double ids = ids_per_rank(spec, table);
  id_capacity_ = rounded_up(worst_case_ ? *table.max_pooling_factor * static_cast<double>(bags_)
                                        : spec.training.id_headroom * ids);
  hot_share_ = zipf_.exponent() > 0 ? zipf_.top_share(kHotRows) : 0;
}

bool TableLayout::is_direct(const Split& split) const {
  return split.sharding_type == ShardingType::kDataParallel ||
         (world_size_ == 1 && split.row_parts == 1 && split.column_parts == 1);
}

bool TableLayout::reduces_in_host(const Split& split) const {
  return pooled_bags_ > 0 && split.row_parts > 1 && domain_size_ > 1 && domain_size_ < world_size_;
}

double TableLayout::busiest_share(const Split& split, std::int64_t shard_rows) const {
  if (shard_rows >= rows_) return 1;
  if (shard_rows == 0) return 0;
  const auto rows = static_cast<double>(shard_rows);
  const double even = buckets_ ? static_cast<double>(buckets_->position_at_cut(shard_rows)) /
                                     static_cast<double>(ids_)
                               : rows / static_cast<double>(rows_);
  if (zipf_.exponent() == 0) return even;
  if (split.row_order == RowOrder::kIdentity && !buckets_) {
    return std::min(zipf_.top_share(rows), 1.0);
  }
  return std::min(hot_share_ + (1 - hot_share_) * even, 1.0);
}

std::int64_t TableLayout::shard_id_capacity(const Split& split, std::int64_t shard_rows) const {
  if (shard_rows == 0) return 0;
  if (world_size_ == 1 || split.sharding_type == ShardingType::kDataParallel) return id_capacity_;
  const std::int64_t all = id_capacity_ * world_size_;
  if (worst_case_ || shard_rows >= rows_) return all;
  // A block's count is binomial, so a small one needs more than the headroom: six deviations.
  const double expected = busiest_share(split, shard_rows) * static_cast<double>(all);
  return std::min(all, rounded_up(expected + 6 * std::sqrt(expected)) + 16);
}

MemoryBytes TableLayout::every_rank_bytes(const Split& split) const {
  const Bytes columns = split.column_parts;
  const Bytes pieces = split.row_parts * columns;
  const bool direct = is_direct(split);
  MemoryBytes bytes;

  const Bytes input = id_capacity_ * (kId + per_id_.weight + per_id_.score) +
                      bags_ * kCallerOffset + features_ * kOffset;
  const Bytes trail = weighted_ || ((sequence_ || padded_) && !direct) ? id_capacity_ * kTrail : 0;
  bytes.host.pipeline = slots_ * (input + pieces * kCounts);
  bytes.hbm.pipeline =
      slots_ * (input + trail + bags_ * kOffset + pieces * (kOffset + kCounts + kParcelStarts));

  // Each id goes once to every column block, and its weight's gradient comes back.
  bytes.hbm.exchange = columns * id_capacity_ * (kId + 2 * per_id_.weight + per_id_.score) +
                       pieces * bags_ * kOffset * (world_size_ > 1 ? 2 : 1);
  // Whether each feature has a gradient, from every rank.
  bytes.hbm.exchange += features_ * world_size_;
  bytes.hbm.workspace = kTableView + features_ * kFeatureView + pieces * (kPieceView + kId) +
                        sort_workspace_bytes(pieces * bags_) - sort_workspace_bytes(0);
  if (!direct && sequence_) {
    bytes.hbm.exchange += id_capacity_ * dim_ * wire_bytes_ + pieces * kMatrixPadding;
  }
  if (!direct && pooled_bags_ > 0) {
    Bytes sums = std::min<Bytes>(split.row_parts, rows_);
    if (reduces_in_host(split)) {
      // One sum from each group of a host's shards, and the shards of one group on our own host.
      const Bytes hosts = world_size_ / domain_size_;
      sums = std::min(sums, hosts + sums / domain_size_ + domain_size_);
    }
    // Where the shards fill hosts, those that come from our own host count with our own shard.
    const Bytes matrices = split.fills_hosts ? split.row_parts / domain_size_ : sums;
    bytes.hbm.exchange +=
        matrices * (pooled_bags_ * dim_ * wire_bytes_ + features_ * columns * kMatrixPadding);
    bytes.hbm.workspace += features_ * columns * (kMergeView + sums * kMergeInput);
  }
  return in_tiers(bytes, on_cpu_);
}

MemoryBytes TableLayout::shard_bytes(const Split& split, Extent size, double load_factor) const {
  MemoryBytes bytes;
  if (size.rows == 0) return bytes;
  const bool replica = split.sharding_type == ShardingType::kDataParallel;
  const bool cached = split.compute_kernel == ComputeKernel::kFusedUvmCaching;
  const bool trains = optimizer_ != OptimizerType::kNone;
  const Bytes sources = replica ? 1 : world_size_;
  const Bytes ids = shard_id_capacity(split, size.rows);
  const Bytes row = size.columns * element_bytes_;
  const Bytes state = state_floats(optimizer_, size.columns) * kFloat;

  TierBytes& home = is_offloaded(split.compute_kernel) ? bytes.host : bytes.hbm;
  home.weights = padded_bytes(size.rows * row);
  home.optimizer_state = padded_bytes(size.rows * state);
  if (cached) {
    const Bytes lines = cache_slots(size.rows, load_factor);
    bytes.hbm.cache_lines = padded_bytes(lines * row) + padded_bytes(lines * state);
    bytes.hbm.cache_metadata = padded_bytes(lines * kTag) + padded_bytes(lines * kLineUse) +
                               padded_bytes(lines / kCacheWays * kSet);
  }

  bytes.host.pipeline = slots_ * (sources * kCounts + kTally);
  bytes.hbm.pipeline = slots_ * (ids * (kLookupRecords + (cached ? kCachedRecords : 0)) +
                                 sources * (bags_ * kOffset + kCounts + kParcelStarts) + kTally);
  bytes.hbm.workspace = ids * (kSortRecords + (cached ? kMissRecords : 0)) + kShardView +
                        sources * (features_ * kSegmentView + kArrivalView) +
                        sort_workspace_bytes(sources * bags_) - sort_workspace_bytes(0);
  if (trains) {
    bytes.hbm.workspace += padded_bytes((ids / kGradientGroup + 2) * size.columns * kFloat);
  }

  if (per_id_.position > 0) {
    bytes.hbm.pipeline += slots_ * ids * (per_id_.position + per_id_.score);
    bytes.hbm.workspace += kLedgerView;
  }
  if (buckets_) {
    const Bytes mapped = buckets_->position_at_cut(size.rows);
    bytes.hbm.pruning = padded_bytes(mapped * kMapEntry) + padded_bytes(mapped * kUtility) +
                        padded_bytes(mapped * score_bytes_) + padded_bytes(size.rows * kFreshFlag);
  }

  Bytes& exchange = bytes.hbm.exchange;
  if (world_size_ > 1) exchange += ids * (kId + 2 * per_id_.weight) + sources * bags_ * kOffset;
  if (world_size_ > 1 && !replica && sequence_) {
    exchange += ids * size.columns * wire_bytes_ + sources * kMatrixPadding;
  }
  if (world_size_ > 1 && !replica && pooled_bags_ > 0) {
    // The sums for this rank itself are among those that every rank receives.
    Bytes matrices = sources - 1;
    if (reduces_in_host(split)) {
      // The k shards of a group take turns, so each adds k sums for every k-th rank.
      const Bytes relayed = sources + std::min(split.row_parts, domain_size_) - 1;
      if (split.fills_hosts) {
        matrices += sources - 1;
      } else if (split.row_parts <= domain_size_) {
        // A host then has one group, which relays nothing to that host's ranks.
        matrices += relayed - (domain_size_ - split.row_parts + 1);
      } else {
        matrices += relayed + 1;
      }
      bytes.hbm.workspace += features_ * (sources * kMergeView + relayed * kMergeInput);
    }
    exchange += matrices * (pooled_bags_ * size.columns * wire_bytes_ + features_ * kMatrixPadding);
  }
  if (optimizer_ == OptimizerType::kRowwiseAdagrad && split.column_parts > 1) {
    exchange += padded_bytes(split.column_parts * ids * kFloat);
  }
  if (replica && trains && world_size_ > 1) {
    // Dense gradients with a flag per row, and the slices that this rank adds up.
    exchange += 2 * (size.rows * (size.columns + 1) + 4) * kFloat;
  }
  return in_tiers(bytes, on_cpu_);
}

Layout::Layout(const Spec& spec) {
  TableLayout::IdBytes per_id{};
  for (const Table& table : spec.tables) {
    if (table.weighted) per_id.weight = kFloat;
    if (table.pruning) per_id.position = kId;
    if (table.pruning && table.pruning->has_scores()) per_id.score = kFloat;
  }
  tables_.reserve(spec.tables.size());
  for (const Table& table : spec.tables) tables_.push_back({spec, table, per_id});

  // A skipped id reads a row of zeros.
  Bytes widest = 0;
  for (const Table& table : spec.tables) widest = std::max(widest, table.embedding_dim);
  const Bytes world = spec.topology.world_size;
  const Bytes slots = pipeline_shape(spec).slots;
  const Bytes gather = world > 1 ? (world + 1) * kGatherChunkBytes : 0;
  fixed_.hbm.pipeline = slots * (24 * kArrayPadding + world * kFault);
  fixed_.hbm.exchange = 16 * kArrayPadding + gather + 2 * world * 4 * kFloat + world * kOffset;
  fixed_.hbm.workspace = 24 * kArrayPadding + sort_workspace_bytes(0) + widest * kFloat;
  fixed_.host.pipeline = slots * (8 * kArrayPadding + world * kFault);
  fixed_.host.workspace = 4 * kArrayPadding + kRowStagingBytes + gather;
  if (per_id.position > 0) {
    fixed_.hbm.pipeline += slots * 4 * kArrayPadding;
    fixed_.hbm.workspace += 3 * kArrayPadding;
  }
  if (per_id.score > 0) {
    fixed_.hbm.pruning = fixed_.host.pruning =
        kScoreRingEntries * padded_bytes(kScoreRingIds * kScoreRecord);
    fixed_.hbm.exchange += 2 * kArrayPadding;
    fixed_.host.pipeline += slots * kArrayPadding;
  }
  fixed_ = in_tiers(fixed_, spec.topology.compute_device == ComputeDevice::kCpu);
}

std::vector<MemoryBytes> plan_bytes(const Spec& spec, const Plan& plan) {
  std::map<std::pair<std::string, std::string>, const TablePlan*> planned;
  for (const TablePlan& table : plan.tables) planned[{table.module, table.name}] = &table;

  const Layout layout(spec);
  MemoryBytes common = layout.fixed_bytes();
  std::vector<MemoryBytes> ranks(spec.topology.world_size);
  for (std::size_t i = 0; i < spec.tables.size(); ++i) {
    const TablePlan* table = planned[{spec.tables[i].module, spec.tables[i].name}];
    if (table == nullptr) {
      throw InputError("the plan has no table " + qualified_name(spec.tables[i]));
    }
    const Split split = split_of(*table, spec.topology);
    common += layout.table(i).every_rank_bytes(split);
    for (const Shard& shard : table->shards) {
      ranks.at(shard.rank) +=
          layout.table(i).shard_bytes(split, shard.size, table->cache_load_factor.value_or(0));
    }
  }
  for (MemoryBytes& rank : ranks) rank += common;
  return ranks;
}

MemoryBytes rank_bytes(const Spec& spec, const Plan& plan, int rank) {
  return plan_bytes(spec, plan).at(rank);
}

}  // namespace rowstow
