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
/// Per cached id, once: whether it leads its set, and a move.
constexpr Bytes kMissRecords = 1 + 16;
constexpr Bytes kDestination = 8, kTagAndMiss = 4 + 4, kLineUse = 8, kSet = 12, kShardCounters = 64,
                kFault = 32;
constexpr Bytes kTableView = 128, kFeatureView = 64, kSendSplit = 48, kShardView = 384,
                kSegmentView = 64, kRecvSplit = 32, kMergeView = 56, kMergeInput = 16;
/// Per send or receive split, and batch: its two counts, and where its sequence rows lie in each
/// pass.
constexpr Bytes kCounts = 2 * 4, kPayloadStarts = 2 * 8;
/// Of a pruned table: per id, per row, per shard and per exported id.
constexpr Bytes kMapEntry = 1, kUtility = 4, kScore = 8, kFreshFlag = 1, kRemapView = 192,
                kScoreRecord = 16;
/// Of a hashed table. Per row: its entry and tag. Per id and batch: what it touched, and what it
/// changed. Per id, once: its miss, and its two cells of a set.
constexpr Bytes kKeyEntry = 16, kKeyTag = 1, kTouch = 16, kKeyChange = 40, kKeyMiss = 32 + 2 * 4;
constexpr Bytes kKeyView = 192, kKeyCounts = 16;
/// Of a de-duplicated table. Per id and batch: its use, its sorted position and its run's number.
/// Per distinct id and batch: its run and its destination.
constexpr Bytes kUseRecords = 16 + 4 + 4, kRunRecords = 16 + kDestination, kAddress = 8;
constexpr Bytes kRowsView = 96;
/// Aligns one matrix of a message.
constexpr Bytes kMatrixPadding = 32;
/// Guard and alignment of an array that all tables share.
constexpr Bytes kArrayPadding = 512;

/// How many of the hottest rows may be expected to fall into one scrambled block.
constexpr double kHotRows = 3;

std::int64_t rounded_up(double count) { return static_cast<std::int64_t>(std::ceil(count - 1e-9)); }

/// The first run of each window of sorted ids.
Bytes window_bytes(std::int64_t ids) { return (ids / kGradientGroup + 1) * kOffset; }

MemoryBytes in_tiers(MemoryBytes bytes, bool on_cpu) {
  if (on_cpu) bytes.host += std::exchange(bytes.hbm, {});
  return bytes;
}

}  // namespace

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
  // A tag has 32 bits for a row's number within its set.
  return std::max(sets, (shard_rows >> 31) + 1) * kCacheWays;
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
      hashing_(table.hashing),
      world_size_(spec.topology.world_size),
      domain_size_(spec.topology.domain_size()),
      slots_(pipeline_shape(spec).slots),
      optimizer_(optimizer_of(spec, table).type),
      padded_(table.padding_idx.has_value()),
      weighted_(table.weighted),
      worst_case_(table.max_pooling_factor.has_value()),
      on_cpu_(spec.topology.compute_device == ComputeDevice::kCpu),
      zipf_(zipf_of(spec, table)),
      headroom_(spec.training.id_headroom) {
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
  if (world_size_ == 1) return;

  const auto among = [&](int ranks) { return distinct_ids(table, zipf_, ids * ranks); };
  distinct_ = {among(1), among(domain_size_), among(world_size_)};
  if (ids > 0) headroom_ = std::max(headroom_, static_cast<double>(id_capacity_) / ids);
  relay_capacity_ = room_for(distinct_.of_rank / domain_size_, distinct_capacity());
  const DataType output = output_type_of(spec, table);
  const Comms comms = spec.training.comms.value_or(Comms{output, output});
  const bool trains = optimizer_ != OptimizerType::kNone;
  const bool moves_by_itself =
      optimizer_ == OptimizerType::kAdam || optimizer_of(spec, table).weight_decay != 0;
  row_format_ = {
      .row_type = element_bytes_ <= size_of(comms.forward) ? table.data_type : comms.forward,
      .gradient_type = comms.backward,
      .trains = trains,
      .scaled = trains && (comms.backward == DataType::kFp16 || moves_by_itself),
      .counted = table.pruning.has_value()};
}

Exchange TableLayout::exchange_of(const Split& split) const {
  if (world_size_ == 1 || is_direct(split)) return Exchange::kPooled;
  const bool relays = domain_size_ > 1 && domain_size_ < world_size_;
  return split.exchange == Exchange::kHostRows && !relays ? Exchange::kRows : split.exchange;
}

std::int64_t TableLayout::room_for(double expected, std::int64_t limit) const {
  return std::min(limit, rounded_up(headroom_ * expected + 4 * std::sqrt(expected)) + 4);
}

std::int64_t TableLayout::request_capacity(const Split& split) const {
  const bool relayed = exchange_of(split) == Exchange::kHostRows;
  if (!deduplicates(split)) return id_capacity_;
  return std::min(most_distinct(),
                  id_capacity_ + (relayed ? (domain_size_ - 1) * relay_capacity_ : 0));
}

bool TableLayout::is_direct(const Split& split) const {
  return split.sharding_type == ShardingType::kDataParallel ||
         (world_size_ == 1 && split.row_parts == 1 && split.column_parts == 1);
}

bool TableLayout::reduces_in_host(const Split& split) const {
  return !deduplicates(split) && pooled_bags_ > 0 && split.row_parts > 1 && domain_size_ > 1 &&
         domain_size_ < world_size_;
}

double TableLayout::even_share(std::int64_t shard_rows) const {
  const std::int64_t ids = buckets_ ? buckets_->position_at_cut(shard_rows) : shard_rows;
  return static_cast<double>(ids) / static_cast<double>(ids_);
}

double TableLayout::busiest_share(const Split& split, std::int64_t shard_rows) const {
  if (shard_rows >= rows_) return 1;
  if (shard_rows == 0) return 0;
  const auto rows = static_cast<double>(shard_rows);
  double even = even_share(shard_rows);
  // The number of keys that hash into a block is binomial: four deviations.
  if (hashing_) even = std::min(even + 4 * std::sqrt(even / zipf_.rows()), 1.0);
  if (zipf_.exponent() == 0) return even;
  if (!spreads(split)) return std::min(zipf_.top_share(rows), 1.0);
  return std::min(hot_share_ + (1 - hot_share_) * even, 1.0);
}

double TableLayout::busiest_distinct_share(const Split& split, std::int64_t shard_rows) const {
  if (spreads(split)) return even_share(shard_rows);
  const double all_its_rows = static_cast<double>(shard_rows) / std::max(distinct_.of_rank, 1.0);
  return std::min(busiest_share(split, shard_rows), all_its_rows);
}

std::int64_t TableLayout::shard_id_capacity(const Split& split, std::int64_t shard_rows) const {
  if (shard_rows == 0) return 0;
  if (world_size_ == 1 || split.sharding_type == ShardingType::kDataParallel) return id_capacity_;
  const std::int64_t all = id_capacity_ * world_size_;
  // A block's count is binomial, so a small one needs more than the headroom: six deviations.
  const auto bound = [](double share, std::int64_t ids) {
    const double expected = share * static_cast<double>(ids);
    return std::min(ids, rounded_up(expected + 6 * std::sqrt(expected)) + 16);
  };
  const std::int64_t each_id = worst_case_ ? all : bound(busiest_share(split, shard_rows), all);
  if (!deduplicates(split)) return each_id;
  // Even if no id repeats, each source asks for a row at most once, however hot it is.
  std::int64_t rows = buckets_ ? buckets_->position_at_cut(shard_rows) : shard_rows;
  if (hashing_) rows = kAnyKeys;
  const bool spread = !worst_case_ && spreads(split);
  const std::int64_t asked = spread ? bound(even_share(shard_rows), id_capacity_) : id_capacity_;
  return std::min(each_id, world_size_ * std::min(rows, asked));
}

Bytes TableLayout::source_payload_bytes(const Split& split) const {
  const Bytes row = std::max(row_format_.row_bytes(dim_),
                             row_format_.gradient_bytes(dim_) + 2 * (split.column_parts - 1));
  // Its own rows, those that it asks of the owners, and as a relay those in both directions.
  const bool relayed = exchange_of(split) == Exchange::kHostRows;
  const Bytes payloads =
      1 + Bytes{split.row_parts} * split.column_parts + (relayed ? 2 * domain_size_ : 0);
  return room_for(distinct_.of_rank, distinct_capacity()) *
             (row_format_.row_bytes(dim_) + (relayed ? 3 : 1) * row) +
         payloads * kMatrixPadding;
}

Bytes TableLayout::owner_payload_bytes(const Split& split, Extent size) const {
  const int others = world_size_ - 1;
  double rows = others * distinct_.of_rank;
  if (exchange_of(split) == Exchange::kHostRows) {
    const int other_domains = world_size_ / domain_size_ - 1;
    rows = (domain_size_ - 1) * distinct_.of_rank + other_domains * distinct_.of_domain;
  }
  // All sources have the same hot rows, so their counts in one block vary together.
  const double from_each = rows / others * busiest_distinct_share(split, size.rows);
  const Bytes room =
      std::min(others * room_for(from_each, id_capacity_), shard_id_capacity(split, size.rows));
  return room * std::max(row_format_.row_bytes(size.columns),
                         row_format_.gradient_bytes(size.columns)) +
         others * kMatrixPadding;
}

MemoryBytes TableLayout::deduplication_bytes(const Split& split) const {
  // Plans without such a table have none of these arrays, so each table pays for their padding.
  constexpr Bytes kPadding = padded_bytes(1) + 32;
  const Bytes splits = Bytes{split.row_parts} * split.column_parts;
  const Bytes runs = distinct_capacity();
  const Bytes sorting =
      kSortRecords * id_capacity_ + sort_workspace_bytes(bags_) - sort_workspace_bytes(0);
  MemoryBytes bytes;
  Bytes payloads = 1;
  Bytes each_batch = id_capacity_ * (kUseRecords + kAddress) + runs * kRunRecords +
                     bags_ * kOffset + kShardCounters + window_bytes(id_capacity_) + 22 * kPadding;
  bytes.hbm.exchange = bags_ * kOffset + id_capacity_ * (kId + 2 * per_id_.weight + per_id_.score) +
                       (per_id_.score > 0 ? runs * kScore : 0) + source_payload_bytes(split) +
                       10 * kPadding;
  bytes.hbm.workspace = sorting + kTableView + kShardView + kSendSplit + kRowsView +
                        features_ * (kFeatureView + kSegmentView) + 28 * kPadding;
  bytes.hbm.workspace += padded_bytes((id_capacity_ / kGradientGroup + 2) * dim_ * kFloat);
  if (padded_) {
    each_batch += chunks() * kOffset;
    bytes.hbm.exchange += chunks() * kOffset;
    bytes.hbm.workspace += sort_workspace_bytes(chunks()) - sort_workspace_bytes(0);
  }
  if (row_format_.counted) {
    each_batch +=
        split.column_parts * request_capacity(split) * row_format_.count_bytes() + splits * kOffset;
    bytes.hbm.workspace += splits * kId;
  }
  if (exchange_of(split) == Exchange::kHostRows) {
    const Bytes peers = domain_size_ - 1;
    const Bytes listed = runs + peers * relay_capacity_;
    payloads += 2 * domain_size_;
    each_batch += listed * (kUseRecords + kRunRecords) + window_bytes(listed) + kShardCounters +
                  domain_size_ * kOffset;
    // The lists' entries and lengths, and a word that aligns each message.
    bytes.hbm.exchange += (listed + peers * relay_capacity_) * (kId + row_format_.count_bytes()) +
                          (4 * peers + 1) * kId;
    bytes.hbm.workspace += peers * relay_capacity_ * kSortRecords + kShardView +
                           domain_size_ * (kSegmentView + kSendSplit);
    if (row_format_.trains && domain_size_ > kGradientGroup) {
      bytes.hbm.workspace += padded_bytes((listed / kGradientGroup + 2) * dim_ * kFloat);
    }
  }
  bytes.host.pipeline = slots_ * payloads * kCounts;
  bytes.hbm.pipeline = slots_ * (each_batch + payloads * (kCounts + kPayloadStarts));
  return bytes;
}

MemoryBytes TableLayout::every_rank_bytes(const Split& split) const {
  const Bytes columns = split.column_parts;
  const Bytes splits = split.row_parts * columns;
  const bool pooled = !is_direct(split) && !deduplicates(split);
  // A de-duplicated table's ids travel as one bag.
  const Bytes sent_bags = deduplicates(split) ? 1 : bags_;
  MemoryBytes bytes;

  const Bytes input = id_capacity_ * (kId + per_id_.weight + per_id_.score) +
                      bags_ * kCallerOffset + features_ * kOffset;
  const Bytes destinations =
      weighted_ || ((sequence_ || padded_) && pooled) ? id_capacity_ * kDestination : 0;
  bytes.host.pipeline = slots_ * (input + splits * kCounts);
  bytes.hbm.pipeline = slots_ * (input + destinations + bags_ * kOffset +
                                 splits * (kOffset + kCounts + kPayloadStarts));

  // Each id goes once to every column block, and its weight's gradient comes back.
  bytes.hbm.exchange =
      columns * request_capacity(split) * (kId + 2 * per_id_.weight + per_id_.score) +
      splits * sent_bags * kOffset * (world_size_ > 1 ? 2 : 1);
  // Whether each feature has a gradient, from every rank.
  bytes.hbm.exchange += features_ * world_size_;
  bytes.hbm.workspace = kTableView + features_ * kFeatureView + splits * (kSendSplit + kId) +
                        sort_workspace_bytes(splits * sent_bags) - sort_workspace_bytes(0);
  if (pooled && sequence_) {
    bytes.hbm.exchange += id_capacity_ * dim_ * wire_bytes_ + splits * kMatrixPadding;
  }
  if (pooled && pooled_bags_ > 0) {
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
  if (deduplicates(split)) {
    bytes += deduplication_bytes(split);
  } else if (split.row_parts > 1 || padded_) {
    // The counts of each block's chunks, and their scan.
    const Bytes counters = split.row_parts * chunks();
    bytes.hbm.exchange += counters * kOffset * (world_size_ > 1 ? 2 : 1);
    bytes.hbm.pipeline += world_size_ > 1 ? 0 : slots_ * counters * kOffset;
    bytes.hbm.workspace += sort_workspace_bytes(counters) - sort_workspace_bytes(0);
  }
  return in_tiers(bytes, on_cpu_);
}

TierBytes TableLayout::hashing_bytes(std::int64_t shard_rows, std::int64_t ids,
                                     bool replica) const {
  const Bytes entries =
      (shard_rows + kKeyWays - 1) / kKeyWays * kKeyWays * (hashing_->has_candidates() ? 2 : 1);
  const Bytes buckets = (shard_rows + hashing_->bucket_rows - 1) / hashing_->bucket_rows;
  // Replicas admit alike because each is told all keys.
  const Bytes told = replica && world_size_ > 1 ? world_size_ * (ids + 2) : 0;
  return {.pipeline = slots_ * ((ids + told) * (kTouch + kKeyChange) + told * kId),
          .workspace = (ids + told) * kKeyMiss,
          .keys = padded_bytes(entries * kKeyEntry) + padded_bytes(entries * kKeyTag) +
                  padded_bytes(buckets * kOffset)};
}

MemoryBytes TableLayout::shard_bytes(const Split& split, Extent size, double load_factor) const {
  MemoryBytes bytes;
  if (size.rows == 0) return bytes;
  const bool replica = split.sharding_type == ShardingType::kDataParallel;
  const bool cached = split.compute_kernel == ComputeKernel::kFusedUvmCaching;
  const bool trains = optimizer_ != OptimizerType::kNone;
  const bool pooled = world_size_ > 1 && !replica && !deduplicates(split);
  const Bytes sent_bags = deduplicates(split) ? 1 : bags_;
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
    bytes.hbm.cache_metadata = padded_bytes(lines * kTagAndMiss) + padded_bytes(lines * kLineUse) +
                               padded_bytes(lines / kCacheWays * kSet);
  }

  bytes.host.pipeline = slots_ * (sources * kCounts + kShardCounters);
  bytes.hbm.pipeline =
      slots_ * (ids * (kLookupRecords + (cached ? kCachedRecords : 0)) + window_bytes(ids) +
                sources * (sent_bags * kOffset + kCounts + kPayloadStarts) + kShardCounters);
  bytes.hbm.workspace = ids * (kSortRecords + (cached ? kMissRecords : 0)) + kShardView +
                        sources * (features_ * kSegmentView + kRecvSplit) +
                        sort_workspace_bytes(sources * sent_bags) - sort_workspace_bytes(0);
  if (trains || (pooled_bags_ > 0 && !deduplicates(split))) {
    bytes.hbm.workspace += padded_bytes((ids / kGradientGroup + 2) * size.columns * kFloat);
  }

  if (per_id_.position > 0) {
    bytes.hbm.pipeline += slots_ * ids * (per_id_.position + per_id_.score);
    bytes.hbm.workspace += kRemapView;
  }
  if (per_id_.key_counts > 0) {
    bytes.hbm.pipeline += slots_ * per_id_.key_counts;
    bytes.host.pipeline += slots_ * per_id_.key_counts;
    bytes.hbm.workspace += kKeyView;
  }
  if (hashing_) bytes.hbm += hashing_bytes(size.rows, ids, replica);
  if (buckets_) {
    const Bytes mapped = buckets_->position_at_cut(size.rows);
    bytes.hbm.pruning = padded_bytes(mapped * kMapEntry) + padded_bytes(mapped * kUtility) +
                        padded_bytes(mapped * score_bytes_) + padded_bytes(size.rows * kFreshFlag);
  }

  Bytes& exchange = bytes.hbm.exchange;
  if (world_size_ > 1) exchange += ids * (kId + 2 * per_id_.weight) + sources * sent_bags * kOffset;
  if (deduplicates(split)) exchange += owner_payload_bytes(split, size);
  if (deduplicates(split) && row_format_.counted) {
    bytes.hbm.pipeline += slots_ * (ids * row_format_.count_bytes() + sources * kOffset);
    bytes.hbm.workspace += sources * kId;
  }
  if (pooled && sequence_) {
    exchange += ids * size.columns * wire_bytes_ + sources * kMatrixPadding;
  }
  if (pooled && pooled_bags_ > 0) {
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
    if (maps_ids(table)) per_id.position = kId;
    if (table.hashing) per_id.key_counts = kKeyCounts;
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
  // The gaps that align each peer's ids, weights, scores and lengths; and its first received bag.
  const Bytes gaps = kMessageAlignment * world;
  fixed_.hbm.exchange += gaps * (2 * kId + 4 * kFloat + 3 * kOffset);
  fixed_.hbm.pipeline += slots * gaps * kOffset;
  fixed_.hbm.workspace += world * kOffset + sort_workspace_bytes(gaps) - sort_workspace_bytes(0);
  if (per_id.position > 0) {
    fixed_.hbm.pipeline += slots * 4 * kArrayPadding;
    fixed_.hbm.workspace += 3 * kArrayPadding;
  }
  if (per_id.key_counts > 0) {
    fixed_.hbm.pipeline += slots * 6 * kArrayPadding;
    fixed_.host.pipeline += slots * kArrayPadding;
    fixed_.hbm.workspace += 4 * kArrayPadding;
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
