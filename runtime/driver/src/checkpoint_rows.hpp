#pragma once

#include "loaded_rows.hpp"
#include "rowstow/runtime/internal/generation_lock.hpp"
#include "rowstow/runtime/internal/manifest.hpp"
#include "rowstow/spec/spec.hpp"

namespace rowstow::driver {

/// Of a checkpoint.
class CheckpointRows final : public LoadedRows {
 public:
  CheckpointRows(const Spec& spec, const std::filesystem::path& folder, const LoadOptions& options);

  CheckpointInfo info() const override { return info_of(manifest_); }
  std::optional<Row> row(std::size_t table, std::int64_t index) const override;
  void restore(std::size_t table, ReferenceRemap& remap) const override;
  std::unordered_map<std::int64_t, std::int64_t> restore(std::size_t index, const Table& table,
                                                         ReferenceKeys& keys) const override;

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
