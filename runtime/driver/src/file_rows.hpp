#pragma once

#include "loaded_rows.hpp"
#include "rowstow/runtime/internal/weights_file.hpp"

namespace rowstow::driver {

/// Of a safetensors file.
class FileRows final : public LoadedRows {
 public:
  FileRows(const Spec& spec, const std::filesystem::path& file, const LoadOptions& options)
      : tables_(spec.tables), weights_(file, spec, options) {}

  CheckpointInfo info() const override { return {}; }
  std::optional<Row> row(std::size_t table, std::int64_t index) const override;
  void restore(std::size_t table, ReferenceRemap& remap) const override;
  std::unordered_map<std::int64_t, std::int64_t> restore(std::size_t index, const Table& table,
                                                         ReferenceKeys& keys) const override;

 private:
  std::vector<Table> tables_;
  runtime::WeightsFile weights_;
};

}  // namespace rowstow::driver
