#pragma once

// Finds a spec's tables in an export, or in the state dict of a PyTorch model.

#include "rowstow/runtime/internal/export_format.hpp"
#include "rowstow/spec/spec.hpp"

namespace rowstow::runtime {

/// Whether a load takes the path for such a file, and not for a checkpoint's folder.
bool is_weights_file(const std::filesystem::path& path);

/// Null for what the table lacks, and all null if it is not loaded.
struct TableTensors {
  const TensorEntry *rows = nullptr, *keys = nullptr, *map = nullptr;
};

class WeightsFile {
 public:
  /// Reads the header. Throws InputError unless each wanted table has one tensor of its shape.
  WeightsFile(const std::filesystem::path& path, const Spec& spec, const LoadOptions& options);

  const SafetensorsFile& file() const { return file_; }
  /// By index into `spec.tables`.
  const TableTensors& operator[](std::size_t table) const { return tables_[table]; }
  /// The tables that were found, and an export's step.
  const CheckpointInfo& info() const { return info_; }

  std::vector<std::int64_t> read_keys(std::size_t table) const;

 private:
  SafetensorsFile file_;
  std::vector<TableTensors> tables_;
  CheckpointInfo info_;
};

}  // namespace rowstow::runtime
