#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "rowstow/driver/host_batch.hpp"
#include "rowstow/driver/reference_keys.hpp"
#include "rowstow/driver/reference_remap.hpp"
#include "rowstow/runtime/runtime.hpp"

namespace rowstow::driver {

class LoadedRows;

/// The worst difference from the reference.
struct Deviation {
  /// As a multiple of what rounding can explain.
  double ratio = 0;
  std::string where;
  std::int64_t values = 0;

  bool within_rounding() const { return ratio <= 1; }
  void merge(const Deviation& other);
};

/// Training by the formulas alone: in double precision, with no shards, caches or ranks, and none
/// of the runtime's code but for the first values. It keeps only the rows that are used, each with
/// a bound on how far the runtime's rounding may have moved it.
class Reference {
 public:
  /// Values that the runtime should produce.
  struct Expected {
    std::size_t feature = 0;
    std::int64_t row = 0;
    std::vector<double> values;
    double slack = 0;
  };

  Reference(Spec spec, const RuntimeOptions& options);

  /// Before the first step: goes on from a checkpoint that a runtime has loaded with these options.
  /// Rows are read from its files when they are first used, and no save removes those meanwhile.
  void start_from(const std::filesystem::path& checkpoint, const LoadOptions& options);
  /// After the last step: reads what `compare_weights` still needs, and lets go of the files.
  void release_checkpoint();

  /// Before a training step's lookups: gives hashed tables the keys of all ranks' batches.
  void admit(std::span<const HostBatch> batches);
  std::vector<Expected> forward(const HostBatch& batch);
  /// One for each id, with the id's position as its row.
  std::vector<Expected> weight_gradients(const HostBatch& batch, const HostMatrix& gradient);
  /// Adds one rank's gradient to the step's.
  void backward(const HostBatch& batch, const HostMatrix& gradient);
  void update(const StepOptions& options);

  Deviation compare(const std::vector<Expected>& expected, const HostMatrix& output) const;
  Deviation compare(const std::vector<Expected>& expected, std::span<const float> gradients) const;
  /// Over what this rank holds of the rows that were used.
  Deviation compare_weights(Runtime& runtime) const;
  /// The block must be of the present step.
  Deviation compare(const ScoreBlock& block) const;

  std::int64_t step() const { return step_; }

 private:
  struct Row {
    std::vector<double> weights, first, second;
    /// Errors that may all lean one way, and the sum and squares of random ones.
    double drift = 0, jitter = 0, jitter_squares = 0;

    double slack() const;
  };
  /// One id in a batch.
  struct Lookup {
    std::size_t feature, position;
    std::int64_t id, row, output_row;
    double weight, share;
  };

  /// Calls `bag(feature, output_row, lookups)` for each row of the output.
  template <class Visit>
  void for_output_rows(const HostBatch& batch, Visit bag);
  std::int64_t row_of(std::size_t table, std::int64_t id);
  Row& row(std::size_t table, std::int64_t index);
  Row first_row(std::size_t table, std::int64_t index, std::int64_t step) const;
  const TableOptions& options_of(std::size_t table) const;
  bool trains(std::size_t table) const;
  double score_of(const HostBatch& batch, const Lookup& lookup) const;
  void update_row(const Table& table, const Optimizer& optimizer, double rate, Row& row,
                  const std::vector<double>& gradient) const;
  /// The relative error of a value that has crossed the wire.
  double wire_error(const Table& table, bool forward) const;

  Spec spec_;
  RuntimeOptions options_;
  BatchLayout layout_;
  std::int64_t step_ = 0, skipped_steps_ = 0;
  std::shared_ptr<const LoadedRows> checkpoint_;
  /// By table: if it is pruned, its remap table and the ids that were looked up.
  std::vector<std::optional<ReferenceRemap>> remaps_;
  std::vector<std::set<std::int64_t>> used_;
  /// By table: if it is hashed, its keys, and the saved rows of those that have kept theirs.
  std::vector<std::optional<ReferenceKeys>> keys_;
  std::vector<std::unordered_map<std::int64_t, std::int64_t>> saved_rows_;
  /// By table, and by row or key.
  std::vector<std::unordered_map<std::int64_t, Row>> rows_;
  std::vector<std::unordered_map<std::int64_t, std::vector<double>>> gradients_;
};

}  // namespace rowstow::driver
