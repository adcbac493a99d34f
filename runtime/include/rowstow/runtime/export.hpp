#pragma once

// Weights for serving, as one safetensors file. docs/export.md describes its tensors.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "rowstow/spec/enums.hpp"
#include "rowstow/spec/units.hpp"

namespace rowstow {

/// A row of `kInt8` is a byte for each column, and then its scale and its bias as fp32.
enum class ExportType { kFp32, kFp16, kBf16, kInt8 };
constexpr auto names_of(ExportType) { return name_list("fp32", "fp16", "bf16", "int8"); }

struct ExportInfo {
  std::int64_t step = 0;
  /// Names the weights that a server holds once it has taken the file.
  std::string id;
  /// Of a delta: the id of the weights that it changes. Empty for a full export.
  std::string base;
  /// Of the whole file.
  std::int64_t tables = 0, rows = 0;
  Bytes bytes = 0;
};

struct ExportOptions {
  /// Each table's own if absent.
  std::optional<ExportType> data_type;
  /// Makes this export the base of the next delta. If false, deltas go on as they would have, and
  /// the runtime keeps no memory for them.
  bool deltas = true;
};

/// Is told the share that is done. If it returns false, the call throws Cancelled.
using ExportProgress = std::function<bool(double)>;

struct CheckpointExportOptions {
  /// Each table's own if absent.
  std::optional<ExportType> data_type;
  /// Qualified names; all of the checkpoint's if empty.
  std::vector<std::string> tables;
  /// For putting rows in order. With more of it, a very large table takes fewer writes.
  Bytes buffer_bytes = 64 * kMiB;
  ExportProgress progress;
};

// These need no runtime and no GPU. They replace `file` whole or not at all, and throw InputError
// for a damaged input or a value that the type cannot hold.

ExportInfo export_checkpoint(const std::filesystem::path& checkpoint,
                             const std::filesystem::path& file,
                             const CheckpointExportOptions& options = {});
/// Writes the full export that the deltas, in this order, make of the full export `base`.
ExportInfo apply_deltas(const std::filesystem::path& base,
                        const std::vector<std::filesystem::path>& deltas,
                        const std::filesystem::path& file, const ExportProgress& progress = {});

/// Reads the header alone. Throws InputError.
ExportInfo read_export_info(const std::filesystem::path& file);

}  // namespace rowstow
