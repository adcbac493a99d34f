#pragma once

// How many bytes the runtime takes. Its allocator and the `native` cost model both ask here.
//
//   bytes(rank) = Layout::fixed_bytes()
//               + the sum over all tables of TableLayout::every_rank_bytes(split)
//               + the sum over the rank's shards of TableLayout::shard_bytes(split, size, factor)
//
// exactly. No term depends on where other shards lie, so a few are upper bounds, and the runtime's
// arrays take a little less: see Runtime::carved_bytes.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "rowstow/spec/buckets.hpp"
#include "rowstow/spec/plan.hpp"
#include "rowstow/spec/spec.hpp"
#include "rowstow/spec/zipf.hpp"

namespace rowstow {

/// Lines in one set of a cache.
inline constexpr int kCacheWays = 32;
/// A bag's rows, and a row's gradients, are added in groups of this many.
inline constexpr int kGradientGroup = 64;
/// A GPU sorts a table's ids by block in chunks of this many.
inline constexpr int kChunkIds = 256;
/// Each peer's ids and lengths start at a multiple of this many.
inline constexpr int kMessageAlignment = 4;
/// The pinned buffer through which rows are read, written, saved and loaded.
inline constexpr Bytes kRowStagingBytes = kMiB;
/// What one rank contributes to one round of a small all-gather.
inline constexpr Bytes kGatherChunkBytes = 4 * kKiB;
/// The ring through which scores are exported: its entries, and the ids in each.
inline constexpr int kScoreRingEntries = 4, kScoreRingIds = 16384;

/// What an array of this size takes, with its guard and alignment.
constexpr Bytes padded_bytes(Bytes bytes) { return bytes == 0 ? 0 : (bytes + 32 + 255) & ~255; }
/// A bound on the workspace that CUB needs to sort or scan this many items.
constexpr Bytes sort_workspace_bytes(std::int64_t items) { return 128 * kKiB + 2 * items; }

/// The bytes in one tier of memory.
struct TierBytes {
  Bytes weights = 0;
  Bytes optimizer_state = 0;
  /// Cached weights and their optimizer state.
  Bytes cache_lines = 0;
  Bytes cache_metadata = 0;
  /// What each batch in flight keeps.
  Bytes pipeline = 0;
  Bytes exchange = 0;
  Bytes workspace = 0;
  /// Address maps, utilities and scores.
  Bytes pruning = 0;
  /// The keys of hashed tables, with their ages and frequencies.
  Bytes keys = 0;

  constexpr Bytes total() const {
    return weights + optimizer_state + cache_lines + cache_metadata + pipeline + exchange +
           workspace + pruning + keys;
  }
  constexpr TierBytes& operator+=(const TierBytes& other) {
    weights += other.weights;
    optimizer_state += other.optimizer_state;
    cache_lines += other.cache_lines;
    cache_metadata += other.cache_metadata;
    pipeline += other.pipeline;
    exchange += other.exchange;
    workspace += other.workspace;
    pruning += other.pruning;
    keys += other.keys;
    return *this;
  }
  bool operator==(const TierBytes&) const = default;
};

/// On a CPU topology everything is in `host`.
struct MemoryBytes {
  TierBytes hbm;
  TierBytes host;

  constexpr MemoryBytes& operator+=(const MemoryBytes& other) {
    hbm += other.hbm;
    host += other.host;
    return *this;
  }
  friend constexpr MemoryBytes operator+(MemoryBytes a, const MemoryBytes& b) { return a += b; }
  bool operator==(const MemoryBytes&) const = default;
};

/// How a table is cut, without saying which ranks hold the pieces.
struct Split {
  ShardingType sharding_type = ShardingType::kTableWise;
  ComputeKernel compute_kernel = ComputeKernel::kFused;
  /// Empty row blocks count. Both are 1 for replicas.
  int row_parts = 1;
  int column_parts = 1;
  RowOrder row_order = RowOrder::kIdentity;
  /// Whether each column block's row blocks, none of them empty, fill whole hosts of several in
  /// rank order. Then the sums that each rank handles are known; otherwise there is room for the
  /// most.
  bool fills_hosts = false;
  Exchange exchange = Exchange::kPooled;
  /// The mean number of row blocks that add their sums in one link domain, if that is fewer than
  /// both `row_parts` and a domain's ranks; else 0.
  double blocks_per_sum = 0;

  bool operator==(const Split&) const = default;
};

/// Without a topology it does not tell whether the table fills hosts.
Split split_of(const TablePlan& table, const Topology& topology = {});
/// `Split::blocks_per_sum` for these shards.
double blocks_per_sum(const std::vector<Shard>& shards, int row_parts, const Topology& topology);
/// For the ranks of a column block's row blocks, in the order of their rows.
bool fills_hosts(const std::vector<int>& ranks, const Topology& topology);

/// How far the training step is unrolled.
struct PipelineShape {
  /// How many batches early rows are fetched; 0 unless the pipeline is `prefetch`.
  int depth = 0;
  /// How many batches early ids are de-duplicated.
  int lookahead = 0;
  /// Batches handed over and not finished. Several ranks need one more, to agree on sizes.
  int window = 1;
  /// Sets of buffers: one more than the window, so that the host can run a step ahead.
  int slots = 2;
};

PipelineShape pipeline_shape(const Spec& spec);

/// Lines in the cache of a shard: its share of the rows, rounded up to whole sets.
std::int64_t cache_slots(std::int64_t shard_rows, double load_factor);

/// fp32 values of optimizer state for a row of this many columns.
constexpr std::int64_t state_floats(OptimizerType optimizer, std::int64_t columns) {
  switch (optimizer) {
    case OptimizerType::kAdagrad: return columns;
    case OptimizerType::kRowwiseAdagrad: return 1;
    case OptimizerType::kAdam: return 2 * columns;
    default: return 0;
  }
}

/// The ids that one step is expected to have, each counted once.
struct DistinctIds {
  double of_rank = 0, of_domain = 0, of_all = 0;
};

/// How the `rows` and `host_rows` exchanges put a table on the wire.
struct RowFormat {
  /// A row travels in the table's own type, unless the wire's is narrower.
  DataType row_type{}, gradient_type{};
  /// Whether gradients travel at all.
  bool trains = false;
  /// Whether each summed gradient brings a 2-byte scale. It keeps fp16 from overflowing, and is 0
  /// for a row without a gradient, which Adam and weight decay must leave alone.
  bool scaled = false;
  /// A pruned table's id brings its count and its sum of scores.
  bool counted = false;

  int row_bytes(std::int64_t columns) const {
    return static_cast<int>(columns) * size_of(row_type);
  }
  int gradient_bytes(std::int64_t columns) const {
    return trains ? static_cast<int>(columns) * size_of(gradient_type) + (scaled ? 2 : 0) : 0;
  }
  int count_bytes() const { return counted ? 16 : 0; }
};

/// One table's constants. Its functions do not allocate.
class TableLayout {
 public:
  /// What each rank takes for the table, whether or not it holds a shard.
  MemoryBytes every_rank_bytes(const Split& split) const;
  /// What a shard adds to its rank: nothing if it has no rows, and never less for a larger load
  /// factor, which only `kFusedUvmCaching` uses.
  MemoryBytes shard_bytes(const Split& split, Extent size, double load_factor = 0) const;

  /// Bags in one rank's batch, over all features.
  std::int64_t bags() const { return bags_; }
  /// The most ids that one rank's batch may hold.
  std::int64_t id_capacity() const { return id_capacity_; }
  /// The chunks that these may fill, as each feature starts a new one.
  std::int64_t chunks() const { return id_capacity_ / kChunkIds + features_ + 1; }
  const Zipf& zipf() const { return zipf_; }
  /// The share of the table's ids that the busiest block of this many rows is expected to get.
  /// Under the identity order the most frequent rows are taken to be neighbours.
  double busiest_share(const Split& split, std::int64_t shard_rows) const;
  /// The most ids that a shard may get in one step, from all ranks.
  std::int64_t shard_id_capacity(const Split& split, std::int64_t shard_rows) const;
  /// One row of a shard with its optimizer state: what a miss or a write-back moves.
  Bytes line_bytes(std::int64_t columns) const {
    return columns * element_bytes_ + 4 * state_floats(optimizer_, columns);
  }
  /// Whether lookups write the caller's output directly, so that nothing is exchanged.
  bool is_direct(const Split& split) const;
  /// Whether row shards on one host add their sums before these cross the network.
  bool reduces_in_host(const Split& split) const;

  /// The exchange that runs. With one rank or replicas there is nothing to send, so it is `pooled`;
  /// and `host_rows` is `rows` unless there are several link domains of several ranks.
  Exchange exchange_of(const Split& split) const;
  bool deduplicates(const Split& split) const { return exchange_of(split) != Exchange::kPooled; }
  /// All 0 with one rank.
  const DistinctIds& distinct() const { return distinct_; }
  const RowFormat& row_format() const { return row_format_; }
  /// What an owner gets for each id: the id, and a weight and a score if any table has them.
  int id_bytes() const { return 8 + per_id_.weight + per_id_.score; }
  /// The most distinct ids in one rank's batch.
  std::int64_t distinct_capacity() const { return std::min(id_capacity_, most_distinct()); }
  /// Under `host_rows`, the ids in the message that a rank sends to each other rank of its domain.
  /// The message always has this size. Ids that do not fit go to their owners directly.
  std::int64_t relay_capacity() const { return relay_capacity_; }
  /// The most ids that one rank asks of all row blocks together.
  std::int64_t request_capacity(const Split& split) const;
  /// The share of a rank's distinct ids that the busiest block of this many rows is expected to
  /// get.
  double busiest_distinct_share(const Split& split, std::int64_t shard_rows) const;
  /// The wire buffer that is planned for a de-duplicated table: on every rank, and for a shard. A
  /// batch with more distinct rows than that spills into host memory.
  Bytes source_payload_bytes(const Split& split) const;
  Bytes owner_payload_bytes(const Split& split, Extent size) const;

  /// The caller's own output for the table, which is in none of the sums; its gradient is as large.
  Bytes output_bytes() const {
    return ((sequence_ ? id_capacity_ : 0) + pooled_bags_) * dim_ * output_bytes_;
  }

 private:
  friend class Layout;
  static constexpr std::int64_t kAnyKeys = std::int64_t{1} << 40;
  /// What every id of the spec takes because some table is weighted, keeps scores, is pruned or is
  /// hashed.
  struct IdBytes {
    int weight, score, position;
    /// For each shard, not each id.
    int key_counts;
  };
  TableLayout(const Spec& spec, const Table& table, const IdBytes& per_id);
  double even_share(std::int64_t shard_rows) const;
  /// A hashed table may be sent more keys than it has rows.
  std::int64_t most_distinct() const { return hashing_ ? kAnyKeys : ids_; }
  /// Whether the ids of a block of rows are spread evenly, whatever their values.
  bool spreads(const Split& split) const {
    return split.row_order == RowOrder::kScrambled || buckets_ || hashing_;
  }
  /// What hashing adds to `shard_bytes`.
  TierBytes hashing_bytes(std::int64_t shard_rows, std::int64_t ids, bool replica) const;
  /// Room for an expected number of distinct ids, with headroom.
  std::int64_t room_for(double expected, std::int64_t limit) const;
  /// What de-duplicating on the source adds to `every_rank_bytes`.
  MemoryBytes deduplication_bytes(const Split& split) const;

  /// `rows_` are the physical ones.
  std::int64_t ids_, rows_, dim_, features_, bags_ = 0, pooled_bags_ = 0, id_capacity_ = 0;
  int element_bytes_, output_bytes_, wire_bytes_;
  IdBytes per_id_;
  /// Of a pruned table: its buckets, and the bytes of each id's score.
  std::optional<Buckets> buckets_;
  int score_bytes_ = 0;
  std::optional<Hashing> hashing_;
  int world_size_, domain_size_, slots_;
  OptimizerType optimizer_;
  /// `sequence_` if any feature is one.
  bool sequence_ = false, padded_, weighted_, worst_case_, on_cpu_;
  Zipf zipf_;
  /// The share of lookups that go to the few hottest rows.
  double hot_share_ = 0;
  DistinctIds distinct_;
  RowFormat row_format_;
  /// How many times the expected ids the buffers hold.
  double headroom_;
  std::int64_t relay_capacity_ = 0;
};

/// The layout of a valid spec. It keeps no reference to the spec.
class Layout {
 public:
  explicit Layout(const Spec& spec);

  /// What each rank takes whatever the tables.
  const MemoryBytes& fixed_bytes() const { return fixed_; }
  /// By index into `spec.tables`.
  const TableLayout& table(std::size_t index) const { return tables_[index]; }

 private:
  MemoryBytes fixed_;
  std::vector<TableLayout> tables_;
};

/// The whole sum for each rank, under a plan without placement faults.
std::vector<MemoryBytes> plan_bytes(const Spec& spec, const Plan& plan);
MemoryBytes rank_bytes(const Spec& spec, const Plan& plan, int rank);

}  // namespace rowstow
