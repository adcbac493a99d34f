#pragma once

#include <optional>

#include "rowstow/driver/reference_keys.hpp"
#include "rowstow/driver/reference_remap.hpp"
#include "rowstow/runtime/internal/generation_lock.hpp"
#include "rowstow/runtime/internal/manifest.hpp"
#include "rowstow/spec/spec.hpp"

namespace rowstow::driver {

/// Single rows of a checkpoint, read apart from the runtime's loading so that they can check it.
/// A runtime must have loaded the checkpoint, which proves that it is sound and fits the spec.
class CheckpointRows {
 public:
  struct Row {
    /// Adagrad's sums and Adam's second moments are `second`. State that was not loaded is empty.
    std::vector<double> weights, first, second;
  };

  CheckpointRows(const Spec& spec, const std::filesystem::path& folder, const LoadOptions& options);

  const runtime::Manifest& manifest() const { return manifest_; }
  /// By index into `spec.tables`, and id or physical row. Absent if it was not loaded.
  std::optional<Row> row(std::size_t table, std::int64_t index) const;
  void restore(std::size_t table, ReferenceRemap& remap) const;
  /// Returns the saved row of each key.
  std::unordered_map<std::int64_t, std::int64_t> restore(std::size_t index, const Table& table,
                                                         ReferenceKeys& keys) const;

 private:
  struct Loaded {
    const runtime::SavedTable* saved = nullptr;
    DataType type = DataType::kFp32;
    bool with_state = false;
  };

  void read_columns(const Loaded& table, const runtime::SavedShard& shard, std::int64_t position,
                    Row& row) const;

  runtime::Manifest manifest_;
  std::filesystem::path files_;
  runtime::GenerationLock lock_;
  std::vector<Loaded> tables_;
};

}  // namespace rowstow::driver
