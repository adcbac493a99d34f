#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "rowstow/runtime/batch.hpp"
#include "rowstow/runtime/checkpoint.hpp"
#include "rowstow/runtime/counters.hpp"
#include "rowstow/runtime/export.hpp"
#include "rowstow/runtime/options.hpp"
#include "rowstow/runtime/scores.hpp"
#include "rowstow/runtime/state.hpp"
#include "rowstow/spec/layout.hpp"

namespace rowstow {

/// One rank's share of the tables, trained under a plan.
///
///     while (runtime.in_flight() < runtime.window()) runtime.prefetch(next_batch());
///     runtime.forward(output, stream);
///     runtime.backward(gradient, {}, stream);
///
/// These three only enqueue work. Any thread may call, but one at a time; an overlap is refused.
/// The thread's current device stays as it is. All ranks make the same calls
/// in the same order, except those marked local. Misuse throws InputError and changes nothing.
class Runtime {
 public:
  /// Allocates exactly `rank_bytes(spec, plan, rank)` and initialises the weights. If it fails on
  /// one rank it throws on all, and the collectives can be used again.
  Runtime(const Spec& spec, const Plan& plan, RuntimeOptions options = {});
  Runtime(Runtime&&) noexcept;
  Runtime& operator=(Runtime&&) noexcept;
  ~Runtime();

  // Local.
  const BatchLayout& layout() const;
  Device& device() const;
  int rank() const;
  /// The most batches that may be in flight, and the number that hides the most work.
  int window() const;
  /// Batches handed over and not finished.
  int in_flight() const;
  /// Calls of `backward` that have counted, including any that loss scaling skipped.
  std::int64_t step() const;
  /// The bytes that arrays really take of those that were allocated, with guards and alignment.
  MemoryBytes carved_bytes() const;

  /// Hands over a later batch, whose rows are then found and fetched in the background.
  void prefetch(const Batch& batch, Stream stream = nullptr);
  /// Looks up the oldest batch. `output` is `layout().output_bytes` of device memory, aligned to
  /// 16 bytes, and is valid for later work on the stream.
  void forward(void* output, Stream stream = nullptr);
  /// Updates the rows of the batch that `forward` looked up, and finishes it. `gradient` is laid
  /// out as the output is.
  void backward(const void* gradient, const StepOptions& options = {}, Stream stream = nullptr);
  /// Finishes the oldest batch without an update, before or after `forward`.
  void skip(Stream stream = nullptr);

  // For batches that are given by feature. The spans list every feature, in the layout's order.

  /// Hands over a batch of any size, to be looked up before those in flight. It waits, takes
  /// buffers beyond the plan's, and brings rows into a cache only if no batch is in flight. If it
  /// throws BatchError, the batches in flight stay sound.
  void prepend(const Batch& batch, Stream stream = nullptr);
  /// Without outputs it looks nothing up, and only lets `backward` follow.
  void forward_features(std::span<const FeatureRows> outputs, Stream stream = nullptr);
  /// A row that only features without a gradient used is left as it is.
  void backward_features(std::span<const FeatureRows> gradients, const StepOptions& options = {},
                         Stream stream = nullptr);
  /// What `StepOptions::weight_gradients` would receive, without the update.
  void weight_gradients(std::span<const FeatureRows> gradients, float* result,
                        Stream stream = nullptr);

  /// Waits for all enqueued work, and throws BatchError if any batch was refused.
  void synchronize();
  /// Local. Throws what has already gone wrong in the background, without waiting.
  void poll();
  /// Drops all batches in flight, so that training can go on after a BatchError.
  void recover();
  /// Local. Covers the batches that the device has finished, without waiting for more.
  Counters counters();
  /// Local. Shows the blocks of scores that have reached the host, without waiting for more. Each
  /// is valid during its visit, which must not call the runtime. An update exports one block of
  /// this rank's rows, unless `kScoreRingEntries` are waiting here.
  void take_scores(const std::function<void(const ScoreBlock&)>& visit);

  /// Only with no batch in flight.
  void set_frozen(const std::string& table, bool frozen);

  // These wait for enqueued work, and may be called with batches in flight.

  /// Local. `values` is host memory with a whole row for each id. Only the rows and columns that
  /// this rank holds are filled in or taken. A write is refused if two different ids share a row,
  /// or a value is not finite in the table's type. A key without a row reads zeros, and writing it
  /// is refused.
  void read_rows(const std::string& table, std::span<const std::int64_t> ids,
                 std::span<float> values);
  void write_rows(const std::string& table, std::span<const std::int64_t> ids,
                  std::span<const float> values);
  /// Local. Each id's row in the plan's order, or -1 if this rank holds none of it.
  std::vector<std::int64_t> rows_of(const std::string& table, std::span<const std::int64_t> ids);
  /// Local. The keys of a hashed table that have a row on this rank, in rising order.
  std::vector<std::int64_t> keys(const std::string& table);
  /// Makes a hashed table forget its keys, and gives each of these a row with first values. All
  /// ranks give all keys. Nothing changes if they repeat or do not fit.
  void set_keys(const std::string& table, std::span<const std::int64_t> keys);
  /// Local. Whole rows of a part from row `first`, of which this rank fills in or takes what it
  /// holds. A ledger is written in one piece.
  void read_part(const std::string& table, TablePart part, std::int64_t first,
                 std::span<std::uint32_t> words);
  void write_part(const std::string& table, TablePart part, std::int64_t first,
                  std::span<const std::uint32_t> words);
  /// Local; all ranks must set the same.
  TrainingProgress progress();
  void set_progress(const TrainingProgress& progress);
  /// The spec, with each table's `pooling_factor` and `access` as they were observed: in the
  /// batches since the last call, and in a pruned table's utilities. Its buffers hold those
  /// batches.
  Spec observed_spec();
  /// Of all weights on all ranks; equal weights give the same sum under any plan.
  std::uint64_t weights_checksum();
  /// Every rank's bytes, by rank: for a trainer's small metrics.
  std::vector<std::string> all_gather(const std::string& bytes);

  /// Writes weights, optimizer state, step, keys and pruning state into a folder that all ranks
  /// share, and replaces the checkpoint there whole or not at all.
  void save(const std::filesystem::path& folder, const Metadata& metadata = {},
            const SaveOptions& options = {});
  /// Throws what `save` would be refused for, so that a trainer can ask before its first step.
  void check_save(const std::filesystem::path& folder, const SaveOptions& options = {});
  /// From a checkpoint of any plan and world size, or only weights from a safetensors file. Nothing
  /// changes unless all of it is sound.
  CheckpointInfo load(const std::filesystem::path& folder, const LoadOptions& options = {});

  /// Writes the weights for serving, into a folder that all ranks share, and replaces the file
  /// whole or not at all. For deltas, the first export allocates a bit for each row beyond the
  /// plan's bytes.
  ExportInfo export_weights(const std::filesystem::path& file, const ExportOptions& options = {});
  /// Writes only what has changed since the last export, full or not, in that one's type.
  ExportInfo export_delta(const std::filesystem::path& file);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace rowstow
