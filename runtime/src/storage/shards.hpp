#pragma once

#include <vector>

#include "context.hpp"

namespace rowstow::runtime {

/// What keys a table's random numbers.
std::uint64_t table_key(const std::string& name, std::uint64_t seed);
/// The table's own, or the default.
ops::FirstValues first_values_of(const Table& table, const RuntimeOptions& options);

/// The weights, optimizer state and caches of one rank, in the order of `RankPlan::local_shards`.
class Shards {
 public:
  /// Enqueues the first values on the input stream.
  explicit Shards(Context& context) : Shards(context, nullptr) {}
  /// With a `base`, its rows and caches, as they are to be seen by the context's larger batches.
  Shards(Context& context, const Shards* base);

  int count() const { return static_cast<int>(views_.size()); }
  /// The host's copy; its pointers are to device memory.
  const ops::ShardView& operator[](int shard) const { return views_[shard]; }
  const ops::ShardView* on_device() const { return device_views_; }
  const TableGrid& table_of(int shard) const { return context_.plan.tables[views_[shard].table]; }

  /// No batch may be in flight.
  void set_frozen(int table, bool frozen);
  /// Keys later rounding and renewed rows by the options' present seed. The pipeline has settled.
  void reseed();
  /// By shard: where its changed rows are marked from now on. The pipeline has settled.
  void set_marks(const std::vector<std::uint32_t*>& marks);
  bool has_marks() const { return count() > 0 && views_[0].changed != nullptr; }

  /// Sums over the shards, and what launches need to know.
  struct Summary {
    int cached_shards = 0;
    std::int64_t keys = 0, cached_keys = 0;
    std::int64_t id_capacity = 0, cached_id_capacity = 0;
    /// Lanes for the widest row.
    int lanes = 1;
    bool any_sequence = false, any_scaled = false;
    /// A bit for each OptimizerType.
    unsigned optimizers = 0;
  };
  const Summary& summary() const { return summary_; }

  /// The replicas that train together with other ranks'. Their gradients lie in one array, with a
  /// slice for each rank to add up.
  struct Replicas {
    int count = 0;
    const int* shards = nullptr;
    std::int64_t max_rows = 0, slice = 0;
    float *gradients = nullptr, *slices = nullptr;
  };
  const Replicas& replicas() const { return replicas_; }

  struct Hashed {
    int count = 0;
    /// The most ids that these shards hear of in a step, with those of other ranks' replicas.
    std::int64_t id_capacity = 0, max_replica_ids = 0;
    ops::KeyReplicas replicas{};
  };
  const Hashed& hashed() const { return hashed_; }

 private:
  ops::ShardView describe(int shard) const;
  void allocate_rows(ops::ShardView& view, const TableGrid& grid);
  void allocate_sums(ops::ShardView& view, const TableGrid& grid);
  void add_hashed(int shard);
  void allocate_replica_gradients();
  void initialise(int shard);
  void upload_views();

  Context& context_;
  std::vector<ops::ShardView> views_;
  ops::ShardView* device_views_ = nullptr;
  Summary summary_;
  Replicas replicas_;
  Hashed hashed_;
  std::vector<ops::KeyReplica> key_replicas_;
};

}  // namespace rowstow::runtime
