#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "rowstow/spec/enums.hpp"

namespace rowstow {

struct Optimizer {
  OptimizerType type = OptimizerType::kSgd;
  double learning_rate = 0.01;
  double epsilon = 1e-8;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double weight_decay = 0;
  /// Row-wise Adagrad only; Adam's decay is always decoupled.
  WeightDecayMode weight_decay_mode = WeightDecayMode::kL2;
  /// What both Adagrads' sums of squares start at.
  double initial_accumulator_value = 0;

  bool operator==(const Optimizer&) const = default;
};

/// One input that looks a table up.
struct Feature {
  std::string name;
  /// Mean ids per sample.
  double pooling_factor = 1;
  /// Samples per rank, where they differ from the training batch.
  std::optional<std::int64_t> batch_size;
  /// Overrides the table's.
  std::optional<Pooling> pooling;

  bool operator==(const Feature&) const = default;
};

struct MissPoint {
  /// Cache size as a share of the table's rows; in a hashed table's `access`, of its keys.
  double load_factor = 0;
  /// Share of a batch's distinct rows that miss under LRU.
  double miss_share = 0;

  bool operator==(const MissPoint&) const = default;
};

/// Of the ids of neighbouring samples, which in a real log are far from independent.
struct DistinctPoint {
  double lookups = 0;
  double distinct = 0;

  bool operator==(const DistinctPoint&) const = default;
};

/// How a table's ids are distributed: a Zipf exponent, or a miss curve.
struct Access {
  /// The k-th most frequent row is drawn in proportion to k^-zipf.
  std::optional<double> zipf;
  /// Distinct rows in one global batch.
  double unique_lookups = 0;
  std::vector<MissPoint> miss_curve;

  // Where the curve and the points were taken, if not at the spec's own figures. They are
  // re-derived for those.
  std::optional<std::int64_t> global_batch_size;
  std::optional<std::int64_t> num_embeddings;
  /// Summed over the table's features.
  std::optional<double> pooling_factor;

  /// Measured means, by rising `lookups`. They overrule the law where an exchange is sized or
  /// timed.
  std::vector<DistinctPoint> distinct_ids;
  /// The load factor beyond which the curve is fitted, not measured.
  std::optional<double> measured_up_to;

  bool operator==(const Access&) const = default;
};

/// What the planner may do with a table. An empty list allows everything.
struct Constraints {
  std::vector<ShardingType> sharding_types;
  std::vector<ComputeKernel> compute_kernels;
  /// Narrowest column shard.
  std::optional<std::int64_t> min_partition;
  std::optional<double> min_cache_load_factor;
  std::optional<double> cache_load_factor;
  std::vector<int> ranks;
  /// Tables with the same non-empty label share one rank.
  std::string colocate;
  /// Widest shard. Below the table's width, its columns must be split.
  std::optional<std::int64_t> max_partition;
  std::vector<Exchange> exchanges;

  bool operator==(const Constraints&) const = default;
};

/// What decides which ids keep a row.
enum class EvictBy { kOccurrences, kScores };
constexpr auto names_of(EvictBy) { return name_list("occurrences", "scores"); }

/// Lets a table's ids share fewer rows. Its intervals count updates.
struct Pruning {
  std::int64_t physical_rows = 0;
  /// Rows pass from cold ids to hot ones after every step whose number is a multiple of this.
  std::int64_t interval = 1000;
  /// Occurrences are counted in one step out of this many, picked by a hash of its number.
  std::int64_t sample_interval = 10;
  /// Multiplies utilities and scores after each reassignment.
  double decay = 0.5;
  EvictBy evict_by = EvictBy::kOccurrences;
  /// Keeps and exports scores even if they do not decide.
  bool keep_scores = false;
  /// At most 256. Shards are cut at multiples of it.
  std::int64_t bucket_rows = 256;

  bool has_scores() const { return keep_scores || evict_by == EvictBy::kScores; }
  bool operator==(const Pruning&) const = default;
};

/// Which key leaves a hashed table when a new one needs its row.
enum class KeyEviction { kAge, kFrequency };
constexpr auto names_of(KeyEviction) { return name_list("age", "frequency"); }

/// The rows in one set of a hashed table, and the most in one bucket.
inline constexpr int kKeyWays = 32, kMaxKeyBucketRows = 1 << 16;

/// Makes a table's ids any 64-bit keys, and `num_embeddings` its capacity. A *sighting* of a key is
/// a training batch that holds it, on any rank and however often.
struct Hashing {
  /// A key gets a row at this sighting.
  std::int64_t admit_after = 1;
  KeyEviction evict_by = KeyEviction::kAge;
  /// A key's frequency is halved for each stretch of this many batches without it.
  std::int64_t half_life = 10000;
  /// A power of two. A key only uses rows of its bucket, and shards are cut between buckets.
  std::int64_t bucket_rows = 1024;
  /// The distinct keys that all of training brings, which `access` describes. It sizes buffers and
  /// caches, and changes no result.
  std::optional<std::int64_t> expected_keys;

  /// Whether keys wait for a row, in a second table as large as the first.
  bool has_candidates() const { return admit_after > 1; }
  bool operator==(const Hashing&) const = default;
};

enum class CacheAlgorithm { kLru, kLfu };
constexpr auto names_of(CacheAlgorithm) { return name_list("lru", "lfu"); }

/// How TorchRec and FBGEMM are set up for a table. Only the `torchrec` cost model reads it.
struct TorchRecSettings {
  CacheAlgorithm cache_algorithm = CacheAlgorithm::kLru;
  /// The table's own type if absent.
  std::optional<DataType> cache_data_type;
  /// Kept on the device for each row of a shard, beside the optimizer's usual state.
  std::int64_t extra_row_bytes = 0;
  /// The one whose state TorchRec's estimate counts, if not the table's own: it misses an optimizer
  /// in `fused_params`.
  std::optional<OptimizerType> estimated_optimizer;
  /// TorchRec's planner times one input for each pooling factor that it is given, so only the
  /// first of the features. All of them if absent. Memory always counts all.
  std::optional<std::int64_t> timed_features;
  /// Bytes of an element on the wire, forward and backward. If empty, `training.comms` says.
  std::vector<double> all_to_all_bytes;
  std::vector<double> reduce_scatter_bytes;
  /// The sharder's `use_index_dedup`: a rank sends each distinct id of a sequence table once.
  bool index_dedup = false;

  bool operator==(const TorchRecSettings&) const = default;
};

struct Table {
  std::string name;
  std::int64_t num_embeddings = 0;
  std::int64_t embedding_dim = 0;
  /// A table is known by its module and name together.
  std::string module;
  DataType data_type = DataType::kFp32;
  std::optional<DataType> output_data_type;
  Pooling pooling = Pooling::kSum;
  bool weighted = false;
  /// Mean ids per sample; unused if `features` is not empty.
  double pooling_factor = 1;
  /// The inputs of a shared table.
  std::vector<Feature> features;
  /// Sizes each feature's buffers for this many ids per sample, instead of by `id_headroom`.
  std::optional<double> max_pooling_factor;
  std::optional<Access> access;
  /// Overrides the training optimizer.
  std::optional<Optimizer> optimizer;
  Constraints constraints;
  std::optional<Pruning> pruning;
  std::optional<Hashing> hashing;
  /// An id that is not trained, and is left out of its bag. A negative one counts from the end,
  /// unless it is a hashed table's key.
  std::optional<std::int64_t> padding_idx;
  TorchRecSettings torchrec;

  bool operator==(const Table&) const = default;
};

/// The rows that a plan places: one for each id, unless the table is pruned.
inline std::int64_t physical_rows(const Table& table) {
  return table.pruning ? table.pruning->physical_rows : table.num_embeddings;
}

/// How many different ids there are. Unless it says, a hashed table is taken to get 90% full.
inline std::int64_t id_count(const Table& table) {
  if (!table.hashing) return table.num_embeddings;
  return table.hashing->expected_keys.value_or(
      std::max<std::int64_t>(1, table.num_embeddings * 9 / 10));
}

/// Whether the table spreads its ids over its rows by itself, so that a plan does not reorder them.
inline bool maps_ids(const Table& table) { return table.pruning || table.hashing; }

/// A plan cuts the table's rows at multiples of this.
inline std::int64_t row_unit(const Table& table) {
  if (table.hashing) return table.hashing->bucket_rows;
  return table.pruning ? table.pruning->bucket_rows : 1;
}

/// The id that the table's `padding_idx` stands for.
inline std::optional<std::int64_t> padding_id(const Table& table) {
  if (!table.padding_idx || table.hashing || *table.padding_idx >= 0) return table.padding_idx;
  return *table.padding_idx + table.num_embeddings;
}

inline Pooling pooling_of(const Table& table, const Feature& feature) {
  return feature.pooling.value_or(table.pooling);
}

/// "module.name", or the name alone.
std::string qualified_name(const std::string& module, const std::string& name);
inline std::string qualified_name(const Table& table) {
  return qualified_name(table.module, table.name);
}

/// The listed features, or the one that is named after the table.
std::vector<Feature> features_of(const Table& table);
/// Mean ids per sample, over all features.
double total_pooling_factor(const Table& table);

}  // namespace rowstow
